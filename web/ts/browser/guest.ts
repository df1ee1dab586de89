import type { Endpoint } from "comlink";
import { type LentFile, MemoryFile } from "../files.js";
import type { Guest } from "../platform.js";
import { MemoryStorage } from "./memory-storage.js";
import { runsFolder } from "./runs.js";
import { BrowserStorage } from "./storage.js";

/** Only workers have this, so the DOM's types lack it. */
declare const FileReaderSync: new () => { readAsArrayBuffer(blob: Blob): ArrayBuffer };

/** Each read of a blob is a trip to another process, so small reads are served from a larger one. */
const READ_AHEAD_BYTES = 65_536;

class BlobFile implements LentFile {
  readonly name: string;
  readonly #blob: Blob;
  readonly #reader = new FileReaderSync();
  /** The bytes that were last read from the blob. */
  #held = new Uint8Array();
  #heldAt = 0;

  constructor(name: string, blob: Blob) {
    this.name = name;
    this.#blob = blob;
  }

  size(): number {
    return this.#blob.size;
  }

  /** Each large read leaves a buffer behind, and Chromium frees those only while the worker waits. */
  async prepare(at: number, length: number): Promise<void> {
    if (length <= READ_AHEAD_BYTES) return;
    const slice = this.#blob.slice(at, at + length);
    this.#hold(at, await slice.arrayBuffer());
  }

  read(at: number, bytes: Uint8Array): void {
    if (!this.#holds(at, bytes.length)) {
      const slice = this.#blob.slice(at, at + Math.max(bytes.length, READ_AHEAD_BYTES));
      this.#hold(at, this.#reader.readAsArrayBuffer(slice));
    }
    if (!this.#holds(at, bytes.length)) throw new Error("it ended early");
    const start = at - this.#heldAt;
    bytes.set(this.#held.subarray(start, start + bytes.length));
    if (this.#held.length > READ_AHEAD_BYTES) this.#held = new Uint8Array();
  }

  #hold(at: number, buffer: ArrayBuffer): void {
    this.#heldAt = at;
    this.#held = new Uint8Array(buffer);
  }

  #holds(at: number, length: number): boolean {
    return at >= this.#heldAt && at + length <= this.#heldAt + this.#held.length;
  }
}

export const guest: Guest = {
  endpoint: globalThis as Endpoint,

  lend({ name, content }) {
    if (content instanceof Blob) return new BlobFile(name, content);
    return new MemoryFile(name, content as Uint8Array<ArrayBuffer>);
  },

  load: (url) => fetch(url),

  async storageFor(job) {
    const runs = await runsFolder();
    return runs ? new BrowserStorage(runs, job) : new MemoryStorage();
  },
};

// A trap in async WebAssembly leaves its promise pending. As an error event, it reaches the caller.
addEventListener("unhandledrejection", (event) => reportError(event.reason));
