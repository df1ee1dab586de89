// The runs in the browser's private file system. Each has a folder, named after its job and a random
// suffix. Whoever works in a folder holds a Web Lock of the folder's name.

import { DRAFT, KEPT_MILLISECONDS } from "../storage.js";
import type { StoredRun } from "../types.js";

/** This file holds the model's name. */
export const LABEL = "label";
/** This file holds the run's options, as JSON. */
export const SETTINGS = "settings";
/** This empty file says that the draft is the finished artifact. */
export const FINISHED = "finished";

/** The result is undefined where there is no such storage, as on a page that is not served securely. */
export async function runsFolder(): Promise<FileSystemDirectoryHandle | undefined> {
  const root = await navigator.storage?.getDirectory().catch(() => undefined);
  return root?.getDirectoryHandle("hexquant", { create: true });
}

export function lockName(id: string): string {
  return `hexquant/${id}`;
}

function pinName(id: string): string {
  return lockName(`${id}/pinned`);
}

/** The runs that this site keeps, newest first: finished files, and progress that `quantize` would resume. */
export async function storedRuns(): Promise<StoredRun[]> {
  const parent = await runsFolder();
  if (!parent) return [];
  const runs: StoredRun[] = [];
  for await (const folder of parent.values()) {
    if (!(folder instanceof FileSystemDirectoryHandle)) continue;
    // Another tab may delete it meanwhile.
    const run = await describe(folder).catch(() => undefined);
    if (run) runs.push(run);
  }
  return runs.toSorted((a, b) => b.modified - a.modified);
}

async function describe(folder: FileSystemDirectoryHandle): Promise<StoredRun> {
  const files = new Map<string, File>();
  let bytes = 0;
  let modified = 0;
  for await (const entry of folder.values()) {
    if (!(entry instanceof FileSystemFileHandle)) continue;
    const file = await entry.getFile();
    files.set(entry.name, file);
    bytes += file.size;
    modified = Math.max(modified, file.lastModified);
  }
  const model = (await files.get(LABEL)?.text()) ?? "";
  const settings = await files.get(SETTINGS)?.text();
  const { options, fromHub } = settings ? JSON.parse(settings) : { options: {}, fromHub: false };
  const artifact = files.has(FINISHED) ? files.get(DRAFT) : undefined;
  return { id: folder.name, model, options, fromHub, bytes, modified, artifact: artifact ?? null };
}

/** Resolves to false, and deletes nothing, while the run is at work. An `Artifact` made by it loses its file. */
export async function deleteStoredRun(id: string): Promise<boolean> {
  return navigator.locks.request(lockName(id), { ifAvailable: true }, async (lock) => {
    if (!lock) return false;
    const parent = await runsFolder();
    await parent?.removeEntry(id, { recursive: true });
    return true;
  });
}

/** Keeps a finished run from expiring for as long as this page, which has its file, is open. */
export function pin(id: string): void {
  const forever = new Promise(() => undefined);
  void navigator.locks.request(pinName(id), { mode: "shared" }, () => forever);
}

export async function deleteExpiredRuns(): Promise<void> {
  const { held = [] } = await navigator.locks.query();
  for (const { id, modified } of await storedRuns()) {
    const isPinned = held.some((lock) => lock.name === pinName(id));
    const isExpired = modified < Date.now() - KEPT_MILLISECONDS;
    if (isExpired && !isPinned) await deleteStoredRun(id).catch(() => false);
  }
}
