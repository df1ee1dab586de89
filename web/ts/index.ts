// The npm package. All the work is done by Rust, in a worker.

import { proxy } from "comlink";
import { Artifact } from "./artifact.js";
import { HexquantError, withSession } from "./session.js";
import type { Plan, PlanOptions, Progress, QuantizeOptions, Source } from "./types.js";

export { type ErrorCode, HexquantError } from "./session.js";
export type * from "./types.js";
export type { Artifact };

/** Calibrates and quantizes a model, on WebGPU if there is a hardware GPU. Nothing leaves the browser. */
export async function quantize(source: Source, options: QuantizeOptions = {}): Promise<Artifact> {
  const { calibration, signal, onProgress, ...settings } = options;
  const files = await filesOf(source);
  const text = typeof calibration === "string" ? new File([calibration], "calibration.txt") : calibration;
  const listener = proxy((progress: Progress) => void onProgress?.(progress));
  const { blob, run } = await withSession((api) => api.quantize(files, settings, text, listener), signal);
  return Artifact.open(blob, "the artifact", run);
}

/** Says what `quantize` would make, from the files' headers alone. */
export async function plan(source: Source, options: PlanOptions = {}): Promise<Plan> {
  const files = await filesOf(source);
  return withSession((api) => api.plan(files, options));
}

/** Opens a saved `.hexq` file, or the one at a URL. */
export async function open(source: Blob | URL | string): Promise<Artifact> {
  if (source instanceof Blob) return Artifact.open(source, source instanceof File ? source.name : "the artifact", null);
  const blob = await fetch(source)
    .then((response) => (response.ok ? response.blob() : Promise.reject(new Error(`status ${response.status}`))))
    .catch((cause: Error) => {
      throw new HexquantError("io", `${source} can't be fetched (${cause.message}). Check the address.`);
    });
  return Artifact.open(blob, String(source), null);
}

/** The files at the top of the model's folder. Those in subfolders, such as `onnx/`, are other copies. */
async function filesOf(source: Source): Promise<File[]> {
  if (typeof source === "string") {
    throw new HexquantError("unsupported", `${JSON.stringify(source)} is a name. Give the model's files or its folder.`);
  }
  if ("getFileHandle" in source) {
    const files: File[] = [];
    for await (const entry of source.values()) {
      if (entry instanceof FileSystemFileHandle) files.push(await entry.getFile());
    }
    return files;
  }
  return [...source].filter((file) => file.webkitRelativePath.split("/").length <= 2);
}
