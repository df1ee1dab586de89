// The package's own files, as the worker loads them: the WebAssembly and the built-in data.

import { guest } from "#guest";
import { coded } from "./errors.js";
import { type LentFolder, MemoryFile } from "./files.js";

// Each address is written out, so that a bundler finds it.
const WASM = new URL("./hexquant.wasm", import.meta.url);
const DATA: Record<string, URL> = {
  "calibration.jsonl": new URL("./calibration.jsonl", import.meta.url),
  "held-out.jsonl": new URL("./held-out.jsonl", import.meta.url),
  "calibration.ogg": new URL("./calibration.ogg", import.meta.url),
  "held-out.ogg": new URL("./held-out.ogg", import.meta.url),
};

async function load(url: string): Promise<Response> {
  const unloadable = (cause: string): Error =>
    coded("io", `${url} can't be loaded (${cause}). Serve it, or give its address to configure().`);
  const response = await guest.load(url).catch((cause: Error) => {
    throw unloadable(cause.message);
  });
  if (!response.ok) throw unloadable(`status ${response.status}`);
  return response;
}

export async function loadWasm(url = String(WASM)): Promise<Response | ArrayBuffer> {
  const response = await load(url);
  // A browser compiles a response as it arrives only if the server names its type.
  const isTyped = response.headers.get("content-type") === "application/wasm";
  return isTyped ? response : response.arrayBuffer();
}

/** The built-in text and speech, each file of which is fetched when it is opened. */
export class BuiltInData implements LentFolder {
  readonly name = "the built-in data";
  /** The folder that `configure` named, if the data is not beside the module. */
  folderUrl: string | undefined;

  async open(name: string): Promise<MemoryFile> {
    const response = await load(this.#urlOf(name));
    return new MemoryFile(name, new Uint8Array(await response.arrayBuffer()));
  }

  #urlOf(name: string): string {
    if (!this.folderUrl) return String(DATA[name]);
    const separator = this.folderUrl.endsWith("/") ? "" : "/";
    return `${this.folderUrl}${separator}${name}`;
  }
}
