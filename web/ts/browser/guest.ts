import type { Endpoint } from "comlink";
import { type LentFile, MemoryFile } from "../files.js";
import type { Guest } from "../platform.js";
import { inRunFolder } from "./workspace.js";

/** Only workers have it. */
declare const FileReaderSync: new () => { readAsArrayBuffer(blob: Blob): ArrayBuffer };

/** Each read of a blob is a trip to another process, so small ones are served from a larger one. */
const READ_AHEAD = 1 << 16;

function lendBlob(name: string, blob: Blob): LentFile {
  const reader = new FileReaderSync();
  let [start, held] = [0, new Uint8Array()];
  return {
    name,
    size: () => blob.size,
    // Each large read leaves a buffer behind, and Chromium frees those only while the worker waits.
    async prepare(at, length) {
      if (length > READ_AHEAD)
        [start, held] = [at, new Uint8Array(await blob.slice(at, at + length).arrayBuffer())];
    },
    read(at, bytes) {
      if (at < start || at + bytes.length > start + held.length) {
        [start, held] = [
          at,
          new Uint8Array(
            reader.readAsArrayBuffer(blob.slice(at, at + Math.max(bytes.length, READ_AHEAD))),
          ),
        ];
      }
      if (at + bytes.length > start + held.length) throw new Error("it ended early");
      bytes.set(held.subarray(at - start, at - start + bytes.length));
      if (held.length > READ_AHEAD) held = new Uint8Array();
    },
  };
}

export const guest: Guest = {
  endpoint: globalThis as Endpoint,
  lend: ({ name, content }) =>
    content instanceof Blob
      ? lendBlob(name, content)
      : new MemoryFile(name, content as Uint8Array<ArrayBuffer>),
  load: (url) => fetch(url),
  inRunFolder,
};

// A trap in async WebAssembly leaves its promise pending. As an error event, it reaches the caller.
addEventListener("unhandledrejection", (event) => reportError(event.reason));
