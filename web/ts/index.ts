// The npm package. All the work is done by Rust, in a worker.

import { proxy } from "comlink";
import { host } from "#host";
import { Artifact } from "./artifact.js";
import { dataOf, inputOf, nameOf, oneFile, send } from "./inputs.js";
import { Model } from "./model.js";
import { HexquantError, Session, withSession } from "./session.js";
import type * as types from "./types.js";

export { configure, type ErrorCode, HexquantError } from "./session.js";
export type * from "./types.js";
export type { Artifact, Model };

/** Calibrates and quantizes a model, on WebGPU if there is a hardware GPU. Nothing is uploaded. */
export async function quantize(
  given: types.Source,
  options: types.QuantizeOptions = {},
): Promise<Artifact> {
  const { calibration, rotation, name, signal, onProgress, endpoint, token, ...settings } = options;
  const source = typeof given === "string" || "getFileHandle" in given ? given : [...given];
  const [input, data] = [
    await inputOf(source, { endpoint, token }, rotation),
    calibration === undefined ? [] : await dataOf(calibration),
  ];
  const listener = proxy((progress: types.Progress) => void onProgress?.(progress));
  const finished = await withSession(
    (api) => api.quantize(input, name ?? nameOf(source), settings, data, listener),
    signal,
  );
  host.keep(finished);
  return Artifact.open({ name: "the artifact", content: finished.artifact }, finished.result);
}

/** Says what `quantize` would make, from the files' headers alone. */
export async function plan(
  source: types.Source,
  options: types.PlanOptions = {},
): Promise<types.Plan> {
  const { rotation, signal, endpoint, token, ...settings } = options;
  const input = await inputOf(source, { endpoint, token }, rotation);
  return withSession((api) => api.plan(input, settings), signal);
}

/** Opens a saved `.hexq` file: a blob, a URL or, in Node, a path. */
export async function open(
  source: Blob | URL | string,
  { signal }: types.Cancellable = {},
): Promise<Artifact> {
  if (source instanceof Blob)
    return Artifact.open(await send(source, "the artifact"), null, signal);
  if (typeof source === "string" && (await host.filesAt(source)))
    return Artifact.open(await oneFile({ path: source }), null, signal);
  const blob = await fetch(source, { signal })
    .then((response) =>
      response.ok ? response.blob() : Promise.reject(new Error(`status ${response.status}`)),
    )
    .catch((cause: Error) => {
      signal?.throwIfAborted();
      throw new HexquantError(
        "io",
        `${source} can't be fetched (${cause.message}). Check the address.`,
      );
    });
  return Artifact.open(await send(blob, String(source)), null, signal);
}

/** Opens a model as it was trained, in float, to compare with. It may take at most 2 GB so. */
export async function openOriginal(
  source: types.Source,
  options: types.HubOptions & types.Cancellable = {},
): Promise<Model> {
  const [input, session] = [await inputOf(source, options), new Session()];
  return new Model(session, (await session.guard((api) => api.open(input), options.signal)).model);
}

/** The same as `artifact.evaluate`. */
export function evaluate(
  artifact: Artifact,
  reference: types.Source,
  data: types.Data,
  options?: types.EvaluateOptions,
): ReturnType<Artifact["evaluate"]> {
  return artifact.evaluate(reference, data, options);
}

/** Says which device would be used, checks a GPU's kernels against their CPU twins, and times it. */
export function checkDevice({
  device = "auto",
  signal,
}: { device?: types.Device } & types.Cancellable = {}): Promise<types.DeviceCheck> {
  return withSession((api) => api.checkDevice(device), signal);
}

/** The runs that a browser keeps, newest first: finished files, and progress that `quantize` would resume. */
export const storedRuns = (): Promise<types.StoredRun[]> => host.storedRuns();

/** Resolves to false, and deletes nothing, while the run is at work. An `Artifact` made by it loses its file. */
export const deleteStoredRun = (id: string): Promise<boolean> => host.deleteStoredRun(id);
