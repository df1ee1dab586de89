// A run's folder in the browser's private file system, as the worker uses it.

import { DRAFT, type Job, jobName, type Published, type RunStorage } from "../storage.js";
import { deleteExpiredRuns, FINISHED, LABEL, lockName, SETTINGS, storedRuns } from "./runs.js";
import { STORAGE_NAME, StoredFile } from "./stored-file.js";

/** A worker that was just cancelled takes a moment to let go of its lock. */
const PATIENCE_MILLISECONDS = 4000;
/** These files describe a run to `storedRuns`, and are no part of its progress. */
const RECORDS = [LABEL, SETTINGS, FINISHED];
/** This file is grown and shrunk again, to find out whether there is room. */
const ROOM_TRIAL = "probe";

type Release = () => Promise<void>;

/** Takes a Web Lock, and holds it until the function that it resolves to is called. */
function acquire(name: string, signal?: AbortSignal): Promise<Release> {
  const acquired = Promise.withResolvers<Release>();
  // The browser holds the lock for as long as this promise is pending.
  const held = Promise.withResolvers<void>();
  const hold = (): Promise<void> => {
    acquired.resolve(() => {
      held.resolve();
      return released;
    });
    return held.promise;
  };
  const released: Promise<void> = navigator.locks
    .request(name, { signal }, hold)
    .then(undefined, acquired.reject);
  return acquired.promise;
}

function namesIn(folder: FileSystemDirectoryHandle): Promise<string[]> {
  return Array.fromAsync(folder.keys());
}

async function writeText(
  folder: FileSystemDirectoryHandle,
  name: string,
  text: string,
): Promise<void> {
  const file = await StoredFile.open(folder, name);
  try {
    file.truncate(0);
    file.write(0, new TextEncoder().encode(text));
  } finally {
    file.close();
  }
}

export class BrowserStorage implements RunStorage {
  readonly name = STORAGE_NAME;
  published?: Published;
  readonly #runs: FileSystemDirectoryHandle;
  readonly #job: Job;
  readonly #files = new Map<string, StoredFile>();
  readonly #locks: Release[] = [];
  #folder: FileSystemDirectoryHandle | undefined;
  #isLabelled = false;

  constructor(runs: FileSystemDirectoryHandle, job: Job) {
    this.#runs = runs;
    this.#job = job;
  }

  /** The job's lock keeps out the same job, and the folder's lock keeps out `deleteStoredRun`. */
  async tryLock(): Promise<boolean> {
    const name = await jobName(this.#job);
    const patience = AbortSignal.timeout(PATIENCE_MILLISECONDS);
    try {
      this.#locks.push(await acquire(lockName(name), patience));
    } catch (error) {
      if (error === patience.reason) return false;
      throw error;
    }
    await deleteExpiredRuns();
    const runs = await storedRuns();
    const unfinished = runs.find((run) => run.id.startsWith(`${name}-`) && !run.artifact);
    const id = unfinished?.id ?? `${name}-${crypto.randomUUID()}`;
    this.#locks.push(await acquire(lockName(id)));
    this.#folder = await this.#runs.getDirectoryHandle(id, { create: true });
    // Storage that is too full for a label fails again in `open`, where the core can tidy up.
    await this.#label().catch(() => undefined);
    return true;
  }

  async open(name: string): Promise<StoredFile> {
    await this.#label();
    const file = this.#files.get(name) ?? (await StoredFile.open(this.#locked(), name));
    this.#files.set(name, file);
    return file;
  }

  async bytesHeld(): Promise<number> {
    let total = 0;
    for (const name of await namesIn(this.#locked())) {
      if (!RECORDS.includes(name) && name !== ROOM_TRIAL) total += await this.#sizeOf(name);
    }
    return total;
  }

  /** Asks for the room and gives it back, because the quota that browsers report predicts nothing. */
  async canGrowBy(bytes: number): Promise<boolean> {
    const trial = await this.open(ROOM_TRIAL);
    try {
      trial.truncate(bytes);
      return trial.size() === bytes;
    } finally {
      trial.truncate(0);
    }
  }

  /** The draft stays where it is, and the folder is marked as finished. */
  async publish(): Promise<void> {
    const folder = this.#locked();
    this.#files.get(DRAFT)?.flush();
    this.#closeFiles();
    await folder.getFileHandle(FINISHED, { create: true });
    const draft = await folder.getFileHandle(DRAFT);
    this.published = { artifact: await draft.getFile(), stored: folder.name };
  }

  async unlock(): Promise<void> {
    this.#closeFiles();
    for (const release of this.#locks.toReversed()) await release();
  }

  async remove(): Promise<void> {
    const folder = this.#locked();
    this.#closeFiles();
    try {
      if (this.published) {
        for (const name of await namesIn(folder)) {
          if (name !== DRAFT && !RECORDS.includes(name)) await folder.removeEntry(name);
        }
      } else {
        await this.#runs.removeEntry(folder.name, { recursive: true });
      }
    } finally {
      await this.unlock();
    }
  }

  #locked(): FileSystemDirectoryHandle {
    if (!this.#folder) throw new Error("the run's folder is not locked");
    return this.#folder;
  }

  /** Writes, once, what `storedRuns` lists the run with. */
  async #label(): Promise<void> {
    if (this.#isLabelled) return;
    const { model, settings, fromHub } = this.#job;
    await writeText(this.#locked(), LABEL, model);
    await writeText(this.#locked(), SETTINGS, JSON.stringify({ options: settings, fromHub }));
    this.#isLabelled = true;
  }

  async #sizeOf(name: string): Promise<number> {
    const opened = this.#files.get(name);
    if (opened) return opened.size();
    const handle = await this.#locked().getFileHandle(name);
    const file = await handle.getFile();
    return file.size;
  }

  #closeFiles(): void {
    for (const file of this.#files.values()) file.close();
    this.#files.clear();
  }
}
