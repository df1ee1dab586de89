// A run's folder in the browser's private file system, as the worker uses it.

import {
  BUSY,
  coded,
  DRAFT,
  type Finished,
  type Job,
  jobName,
  MemoryFile,
  type RunFolder,
  type WritableFile,
} from "../files.js";
import {
  deleteExpiredRuns,
  FINISHED,
  LABEL,
  lockName,
  runsFolder,
  SETTINGS,
  storedRuns,
} from "./runs.js";

/** A worker that was just cancelled takes a moment to let go. */
const PATIENCE_MILLISECONDS = 4000;
const NAME = "the browser's storage";

/** The part of `FileSystemSyncAccessHandle` that is used. Only workers have it. */
interface Access {
  getSize(): number;
  read(bytes: Uint8Array, options: { at: number }): number;
  write(bytes: Uint8Array, options: { at: number }): number;
  truncate(size: number): void;
  flush(): void;
  close(): void;
}

class RunFile implements WritableFile {
  readonly name = NAME;
  readonly access: Access;

  constructor(access: Access) {
    this.access = access;
  }

  size(): number {
    return this.access.getSize();
  }

  read(at: number, bytes: Uint8Array): void {
    if (this.access.read(bytes, { at }) !== bytes.length) throw new Error("a file ended early");
  }

  write(at: number, bytes: Uint8Array): void {
    // A private window that is out of room returns a nonsense count instead of throwing.
    if (this.access.write(bytes, { at }) !== bytes.length) throw new Error("it is full");
  }

  truncate(size: number): void {
    this.access.truncate(size);
  }
}

class StoredFolder implements RunFolder {
  readonly name = NAME;
  readonly #folder: FileSystemDirectoryHandle;
  readonly #files = new Map<string, RunFile>();

  constructor(folder: FileSystemDirectoryHandle) {
    this.#folder = folder;
  }

  async open(name: string): Promise<RunFile> {
    const file = this.#files.get(name) ?? new RunFile(await this.#access(name));
    this.#files.set(name, file);
    return file;
  }

  /** Asks for the room and gives it back, because the quota that browsers report predicts nothing. */
  async hasRoom(bytes: number): Promise<boolean> {
    const held = (await storedRuns()).find(({ id }) => id === this.#folder.name)?.bytes ?? 0;
    const [probe, wanted] = [
      await this.open("probe").catch(() => undefined),
      Math.max(0, bytes - held),
    ];
    try {
      probe?.truncate(wanted);
      return probe?.size() === wanted;
    } catch {
      return false;
    } finally {
      probe?.truncate(0);
    }
  }

  async label({ model, settings, fromHub }: Job): Promise<void> {
    for (const [name, text] of Object.entries({
      [LABEL]: model,
      [SETTINGS]: JSON.stringify({ options: settings, fromHub }),
    })) {
      const file = await this.open(name);
      file.truncate(0);
      file.write(0, new TextEncoder().encode(text));
    }
    this.close();
  }

  /** Drops all but the artifact, and returns that. */
  async finish(): Promise<File> {
    this.#files.get(DRAFT)?.access.flush();
    this.close();
    for (const name of await this.#names()) {
      if (![DRAFT, LABEL, SETTINGS].includes(name)) await this.#folder.removeEntry(name);
    }
    await this.#folder.getFileHandle(FINISHED, { create: true });
    return (await this.#folder.getFileHandle(DRAFT)).getFile();
  }

  /** Whether it holds anything that another try could use. */
  async hasProgress(): Promise<boolean> {
    return (await this.#names()).some((name) => ![LABEL, SETTINGS, "probe"].includes(name));
  }

  close(): void {
    for (const { access } of this.#files.values()) access.close();
    this.#files.clear();
  }

  async #names(): Promise<string[]> {
    const names = [];
    for await (const name of this.#folder.keys()) names.push(name);
    return names;
  }

  async #access(name: string): Promise<Access> {
    const handle = await this.#folder.getFileHandle(name, { create: true });
    return (
      handle as unknown as { createSyncAccessHandle(): Promise<Access> }
    ).createSyncAccessHandle();
  }
}

/** For a page that is not served securely, and so has no storage. */
async function inMemory<T>(work: (folder: RunFolder) => Promise<T>): Promise<Finished<T>> {
  const files = new Map<string, MemoryFile>();
  const open = async (name: string): Promise<MemoryFile> => {
    const file = files.get(name) ?? new MemoryFile("memory");
    files.set(name, file);
    return file;
  };
  return {
    result: await work({ name: "memory", open, hasRoom: async () => true }),
    artifact: new Blob([(await open(DRAFT)).bytes]),
  };
}

export async function inRunFolder<T>(
  job: Job,
  work: (folder: RunFolder) => Promise<T>,
): Promise<Finished<T>> {
  const runs = await runsFolder();
  if (!runs) return inMemory(work);
  const [name, signal] = [await jobName(job), AbortSignal.timeout(PATIENCE_MILLISECONDS)];
  const alone = async (): Promise<Finished<T>> => {
    await deleteExpiredRuns();
    const unfinished = (await storedRuns()).find(
      ({ id, artifact }) => id.startsWith(`${name}-`) && !artifact,
    );
    const id = unfinished?.id ?? `${name}-${crypto.randomUUID()}`;
    return navigator.locks.request(lockName(id), async () => {
      const folder = new StoredFolder(await runs.getDirectoryHandle(id, { create: true }));
      try {
        await folder.label(job);
        return { result: await work(folder), artifact: await folder.finish(), stored: id };
      } finally {
        folder.close();
        if (!(await folder.hasProgress())) await runs.removeEntry(id, { recursive: true });
      }
    });
  };
  return navigator.locks.request(lockName(name), { signal }, alone).catch((error: unknown) => {
    if (error === signal.reason) throw coded("busy", BUSY);
    throw error instanceof DOMException
      ? coded("io", `${NAME} failed: ${error.message} Free some disk space.`)
      : error;
  });
}
