// Turns what callers give into what a worker can be sent.

import { host } from "#host";
import type { FileReference } from "./files.js";
import { HexquantError } from "./session.js";
import type { Data, HubOptions, Source } from "./types.js";
import type { Input } from "./worker.js";

/** What can only be a path. The core judges the rest, as ids and addresses. */
const PATH = /^[./\\~]|^\w:/;

export const send = (blob: Blob, name = "the file"): Promise<FileReference> =>
  host.send(blob, blob instanceof File ? blob.name : name);

export async function inputOf(
  source: Source,
  { endpoint, token }: HubOptions,
  rotation?: File,
): Promise<Input> {
  const input = { endpoint, token, rotation: rotation && (await send(rotation)) };
  const files =
    typeof source === "string"
      ? await host.filesAt(source)
      : await Promise.all((await filesOf(source)).map((file) => send(file)));
  if (files?.length === 0)
    throw new HexquantError(
      "io",
      "config.json is missing, as is every other file. Choose the folder that holds it.",
    );
  if (!files && PATH.test(String(source)) && typeof window === "undefined") {
    throw new HexquantError(
      "io",
      `${String(source)} is not a folder. Give the model's folder, or its Hugging Face id.`,
    );
  }
  return {
    ...input,
    name: typeof source === "string" ? source : "the chosen files",
    files: files ?? [],
  };
}

export function nameOf(source: Source): string {
  if (typeof source === "string") return source;
  return "getFileHandle" in source
    ? source.name
    : ([...source][0]?.webkitRelativePath?.split("/")[0] ?? "");
}

/** The files at the top of the model's folder. Those in subfolders, such as `onnx/`, are other copies. */
async function filesOf(source: Exclude<Source, string>): Promise<File[]> {
  if ("getFileHandle" in source) {
    const files: File[] = [];
    for await (const entry of source.values()) {
      if (entry.kind === "file") files.push(await (entry as FileSystemFileHandle).getFile());
    }
    return files;
  }
  return [...source].filter((file) => (file.webkitRelativePath ?? "").split("/").length <= 2);
}

export async function dataOf(data: Data): Promise<FileReference[]> {
  if (typeof data === "string") return [await send(new File([data], "text.txt"))];
  if (data instanceof Blob) return [await send(data)];
  const all =
    "path" in data
      ? await host.filesAt(data.path, true)
      : await Promise.all([...data].map((file) => send(file)));
  const files = all?.filter(({ name }) => all.length === 1 || !name.startsWith("."));
  if (!files?.length)
    throw new HexquantError(
      "io",
      `${"path" in data ? data.path : "the data"} holds no text or audio file. Check it.`,
    );
  return files;
}

export async function oneFile(data: Blob | { path: string }): Promise<FileReference> {
  const [file, ...others] = await dataOf(data);
  if (!file || others.length > 0)
    throw new HexquantError("io", "one file is needed, not a folder of them");
  return file;
}

export function withoutUndefined(object: object): object {
  return Object.fromEntries(Object.entries(object).filter(([, value]) => value !== undefined));
}
