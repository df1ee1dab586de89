// A file in the browser's private file system, as only a worker can open it.

import type { WritableFile } from "../files.js";

/** The part of `FileSystemSyncAccessHandle` that is used. The DOM's types lack it. */
interface Access {
  getSize(): number;
  read(bytes: Uint8Array, options: { at: number }): number;
  write(bytes: Uint8Array, options: { at: number }): number;
  truncate(size: number): void;
  flush(): void;
  close(): void;
}

interface WorkerFileHandle extends FileSystemFileHandle {
  createSyncAccessHandle(): Promise<Access>;
}

export const STORAGE_NAME = "the browser's storage";

export class StoredFile implements WritableFile {
  readonly name = STORAGE_NAME;
  readonly #access: Access;

  private constructor(access: Access) {
    this.#access = access;
  }

  /** Opens a file, or makes it. */
  static async open(folder: FileSystemDirectoryHandle, name: string): Promise<StoredFile> {
    const handle = (await folder.getFileHandle(name, { create: true })) as WorkerFileHandle;
    return new StoredFile(await handle.createSyncAccessHandle());
  }

  size(): number {
    return this.#access.getSize();
  }

  read(at: number, bytes: Uint8Array): void {
    const count = this.#access.read(bytes, { at });
    if (count !== bytes.length) throw new Error("a file ended early");
  }

  write(at: number, bytes: Uint8Array): void {
    const count = this.#access.write(bytes, { at });
    // A private window that is out of room returns a nonsense count instead of throwing.
    if (count !== bytes.length) throw new Error("it is full");
  }

  truncate(size: number): void {
    this.#access.truncate(size);
  }

  flush(): void {
    this.#access.flush();
  }

  close(): void {
    this.#access.close();
  }
}
