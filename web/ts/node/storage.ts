// A run's folder in Node, under the user's cache.

import * as fs from "node:fs";
import { homedir } from "node:os";
import { join } from "node:path";
import { threadId, workerData } from "node:worker_threads";
import { DRAFT, KEPT_MILLISECONDS, type Published, type RunStorage } from "../storage.js";
import { DiskFile } from "./disk-file.js";

const CACHE = process.env["HEXQUANT_CACHE"] ?? join(homedir(), ".cache", "hexquant");
const RUNS = join(CACHE, "runs");
/** Node can't lock a file, so this file names the process and the thread that have the folder. */
const LOCK = "lock";
const OWNER_ONLY = 0o700;

/** Whether the thread that a lock file names is still running. */
function isAlive(owner: string): boolean {
  const [pid, thread] = owner.split(" ").map(Number);
  if (!pid) return false;
  if (pid === process.pid) {
    // The host gave this worker the ids of the others that were running.
    const otherThreads = workerData as unknown[];
    return otherThreads.includes(thread);
  }
  try {
    // Signal 0 only asks whether the process is there.
    return process.kill(pid, 0);
  } catch {
    return false;
  }
}

function deleteExpiredRuns(spared: string): void {
  for (const entry of fs.readdirSync(RUNS)) {
    const path = join(RUNS, entry);
    const modified = fs.statSync(path, { throwIfNoEntry: false })?.mtimeMs ?? 0;
    const isExpired = modified < Date.now() - KEPT_MILLISECONDS;
    if (isExpired && path !== spared) fs.rmSync(path, { recursive: true, force: true });
  }
}

export class DiskStorage implements RunStorage {
  /** The folder's path. */
  readonly name: string;
  published?: Published;
  #files: DiskFile[] = [];

  constructor(jobName: string) {
    this.name = join(RUNS, jobName);
  }

  async tryLock(): Promise<boolean> {
    fs.mkdirSync(this.name, { recursive: true, mode: OWNER_ONLY });
    deleteExpiredRuns(this.name);
    const lock = join(this.name, LOCK);
    const isStale = fs.existsSync(lock) && !isAlive(fs.readFileSync(lock, "utf8"));
    if (isStale) fs.rmSync(lock, { force: true });
    try {
      fs.writeFileSync(lock, `${process.pid} ${threadId}`, { flag: "wx" });
      return true;
    } catch (error) {
      if ((error as NodeJS.ErrnoException).code === "EEXIST") return false;
      throw error;
    }
  }

  async open(name: string): Promise<DiskFile> {
    const path = join(this.name, name);
    const file = new DiskFile(path, path, fs.constants.O_RDWR | fs.constants.O_CREAT);
    this.#files.push(file);
    return file;
  }

  async bytesHeld(): Promise<number> {
    let total = 0;
    for (const name of fs.readdirSync(this.name)) {
      if (name !== LOCK) total += fs.statSync(join(this.name, name)).size;
    }
    return total;
  }

  async canGrowBy(bytes: number): Promise<boolean> {
    const { bavail: freeBlocks, bsize: blockBytes } = fs.statfsSync(this.name);
    return bytes <= freeBlocks * blockBytes;
  }

  /** The draft moves out of the folder, to a file that the host deletes when the process ends. */
  async publish(): Promise<void> {
    this.#closeFiles();
    const path = join(RUNS, `${crypto.randomUUID()}.hexq`);
    fs.renameSync(join(this.name, DRAFT), path);
    this.published = { artifact: { path } };
  }

  async unlock(): Promise<void> {
    this.#closeFiles();
    fs.rmSync(join(this.name, LOCK), { force: true });
  }

  async remove(): Promise<void> {
    this.#closeFiles();
    fs.rmSync(this.name, { recursive: true });
  }

  #closeFiles(): void {
    for (const file of this.#files) file.close();
    this.#files = [];
  }
}
