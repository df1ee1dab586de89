// What the worker lends to WebAssembly. `src/files.rs` calls these methods.

/** A file, in a form that can be sent to a worker. Only Node has paths, and only a browser sends blobs. */
export interface FileReference {
  name: string;
  content: Blob | Uint8Array<ArrayBuffer> | { path: string };
}

export interface LentFile {
  readonly name: string;
  size(): number;
  read(at: number, bytes: Uint8Array): void;
  /** If a file has this method, it is awaited before each read. */
  prepare?(at: number, length: number): Promise<void>;
}

export interface WritableFile extends LentFile {
  write(at: number, bytes: Uint8Array): void;
  truncate(size: number): void;
}

export interface LentFolder {
  readonly name: string;
  /** Resolves to undefined if there is no such file. */
  open(name: string): Promise<LentFile | undefined>;
}

/** A file in memory grows by this factor. Doubling would waste too much beside a large model. */
const GROWTH = 1.3;

export class MemoryFile implements WritableFile {
  readonly name: string;
  #bytes: Uint8Array<ArrayBuffer>;
  #size: number;

  constructor(name: string, bytes = new Uint8Array()) {
    this.name = name;
    this.#bytes = bytes;
    this.#size = bytes.length;
  }

  get bytes(): Uint8Array<ArrayBuffer> {
    return this.#bytes.subarray(0, this.#size);
  }

  size(): number {
    return this.#size;
  }

  read(at: number, bytes: Uint8Array): void {
    bytes.set(this.#bytes.subarray(at, at + bytes.length));
  }

  write(at: number, bytes: Uint8Array): void {
    const end = at + bytes.length;
    if (end > this.#bytes.length) {
      const larger = new Uint8Array(Math.ceil(GROWTH * end));
      larger.set(this.bytes);
      this.#bytes = larger;
    }
    this.#bytes.set(bytes, at);
    this.#size = end;
  }

  truncate(size: number): void {
    this.#size = size;
  }
}
