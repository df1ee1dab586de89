import { MemoryFile } from "../files.js";
import { DRAFT, type Published, type RunStorage } from "../storage.js";

/** A run's folder for a page that is not served securely, and so has no private file system. */
export class MemoryStorage implements RunStorage {
  readonly name = "memory";
  published?: Published;
  readonly #files = new Map<string, MemoryFile>();

  async tryLock(): Promise<boolean> {
    return true;
  }

  async open(name: string): Promise<MemoryFile> {
    const file = this.#files.get(name) ?? new MemoryFile(this.name);
    this.#files.set(name, file);
    return file;
  }

  /** A later run has another worker, and so would find nothing. */
  async bytesHeld(): Promise<number> {
    return 0;
  }

  async canGrowBy(): Promise<boolean> {
    return true;
  }

  async publish(): Promise<void> {
    const draft = await this.open(DRAFT);
    this.published = { artifact: new Blob([draft.bytes]) };
  }

  async unlock(): Promise<void> {}

  async remove(): Promise<void> {
    this.#files.clear();
  }
}
