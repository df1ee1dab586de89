import * as fs from "node:fs";
import type { WritableFile } from "../files.js";

/** The most that one call to the system is asked to move. */
const STEP_BYTES = 1 << 30;

type Move = (
  descriptor: number,
  bytes: Uint8Array,
  offset: number,
  length: number,
  position: number,
) => number;

export class DiskFile implements WritableFile {
  readonly name: string;
  readonly #descriptor: number;

  /** `name` is what error messages call the file. */
  constructor(name: string, path: string, flags: fs.OpenMode = "r") {
    this.name = name;
    this.#descriptor = fs.openSync(path, flags);
  }

  size(): number {
    return fs.fstatSync(this.#descriptor).size;
  }

  read(at: number, bytes: Uint8Array): void {
    this.#transfer(fs.readSync, at, bytes);
  }

  write(at: number, bytes: Uint8Array): void {
    this.#transfer(fs.writeSync, at, bytes);
  }

  truncate(size: number): void {
    fs.ftruncateSync(this.#descriptor, size);
  }

  close(): void {
    fs.closeSync(this.#descriptor);
  }

  /** The system may move fewer bytes than it was asked to, so this goes on until all are moved. */
  #transfer(move: Move, at: number, bytes: Uint8Array): void {
    let done = 0;
    while (done < bytes.length) {
      const length = Math.min(STEP_BYTES, bytes.length - done);
      const moved = move(this.#descriptor, bytes, done, length, at + done);
      if (moved === 0) throw new Error("it ended early");
      done += moved;
    }
  }
}
