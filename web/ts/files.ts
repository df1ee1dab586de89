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
  /** If it is there, it is awaited before each read. */
  prepare?(at: number, length: number): Promise<void>;
}

export interface WritableFile extends LentFile {
  write(at: number, bytes: Uint8Array): void;
  truncate(size: number): void;
}

export interface RunFolder {
  readonly name: string;
  open(name: string): Promise<WritableFile>;
  hasRoom(bytes: number): Promise<boolean>;
}

/** What tells one run from another, and what a stored one is listed with. */
export interface Job {
  model: string;
  files: LentFile[];
  settings: object;
  fromHub: boolean;
}

export interface Finished<T> {
  result: T;
  artifact: FileReference["content"];
  /** The stored run that holds the artifact. */
  stored?: string;
}

/** The core's name for the file that becomes the artifact. */
export const DRAFT = "draft";
export const KEPT_MILLISECONDS = 7 * 24 * 3600 * 1000;
export const BUSY =
  "this model is being quantized with these options already, perhaps in another tab or process. Wait for that, or cancel it.";
const SAMPLE_BYTES = 65_536;

/** An error whose name is its code, since a name survives the trip out of a worker. */
export function coded(code: string, message: string): Error {
  return Object.assign(new Error(message), { name: code });
}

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
    if (at + bytes.length > this.#bytes.length) {
      const larger = new Uint8Array(Math.ceil(1.3 * (at + bytes.length)));
      larger.set(this.bytes);
      this.#bytes = larger;
    }
    this.#bytes.set(bytes, at);
    this.#size = at + bytes.length;
  }

  truncate(size: number): void {
    this.#size = size;
  }
}

/** Tells jobs apart cheaply. Whether a folder's progress really is this job's, the core checks. */
export async function jobName({ model, files, settings, fromHub }: Job): Promise<string> {
  const samples = files
    .toSorted((a, b) => a.name.localeCompare(b.name))
    .flatMap((file) => {
      const ends = [0, Math.max(0, file.size() - SAMPLE_BYTES)].map((at) => {
        const bytes = new Uint8Array(Math.min(SAMPLE_BYTES, file.size()));
        file.read(at, bytes);
        return bytes;
      });
      return [file.name, ...ends];
    });
  const given = Object.entries(settings).filter(
    ([key, value]) => value !== undefined && key !== "report",
  );
  const description = new Blob([...samples, JSON.stringify([fromHub && model, given.toSorted()])]);
  return String(
    new BigUint64Array(await crypto.subtle.digest("SHA-256", await description.arrayBuffer()))[0],
  );
}
