// The runs in the browser's private file system. Each has a folder, named after its job and a random suffix.
// Whoever works in a folder, or holds its file, holds a Web Lock of the folder's name.

import { DRAFT, KEPT_MILLISECONDS } from "../files.js";
import type { StoredRun } from "../types.js";

/** Holds the model's name. */
export const LABEL = "label";
/** Holds its options, as JSON. */
export const SETTINGS = "settings";
export const FINISHED = "finished";

/** Undefined where there is no such storage, as on a page that is not served securely. */
export async function runsFolder(): Promise<FileSystemDirectoryHandle | undefined> {
  const root = await navigator.storage?.getDirectory().catch(() => undefined);
  return root?.getDirectoryHandle("hexquant", { create: true });
}

export const lockName = (id: string): string => `hexquant/${id}`;

/** The runs that this site keeps, newest first: finished files, and progress that `quantize` would resume. */
export async function storedRuns(): Promise<StoredRun[]> {
  const runs: StoredRun[] = [];
  for await (const folder of (await runsFolder())?.values() ?? []) {
    if (!(folder instanceof FileSystemDirectoryHandle)) continue;
    // Another tab may delete it meanwhile.
    const run = await describe(folder).catch(() => undefined);
    if (run) runs.push(run);
  }
  return runs.toSorted((a, b) => b.modified - a.modified);
}

async function describe(folder: FileSystemDirectoryHandle): Promise<StoredRun> {
  const files = new Map<string, File>();
  for await (const entry of folder.values()) {
    if (entry instanceof FileSystemFileHandle) files.set(entry.name, await entry.getFile());
  }
  const all = [...files.values()];
  return {
    id: folder.name,
    model: (await files.get(LABEL)?.text()) ?? "",
    ...JSON.parse((await files.get(SETTINGS)?.text()) || '{"options":{},"fromHub":false}'),
    bytes: all.reduce((total, { size }) => total + size, 0),
    modified: Math.max(0, ...all.map(({ lastModified }) => lastModified)),
    artifact: (files.has(FINISHED) && files.get(DRAFT)) || null,
  };
}

/** Resolves to false, and deletes nothing, while the run is at work. An `Artifact` made by it loses its file. */
export async function deleteStoredRun(id: string): Promise<boolean> {
  return navigator.locks.request(lockName(id), { ifAvailable: true }, async (lock) => {
    if (lock) await (await runsFolder())?.removeEntry(id, { recursive: true });
    return lock !== null;
  });
}

/** Keeps a finished run from expiring for as long as this page, which has its file, is open. */
export function pin(id: string): void {
  void navigator.locks.request(
    lockName(`${id}/pinned`),
    { mode: "shared" },
    () => new Promise(() => undefined),
  );
}

export async function deleteExpiredRuns(): Promise<void> {
  const { held = [] } = await navigator.locks.query();
  for (const { id, modified } of await storedRuns()) {
    const pinned = held.some(({ name }) => name === lockName(`${id}/pinned`));
    if (!pinned && modified < Date.now() - KEPT_MILLISECONDS)
      await deleteStoredRun(id).catch(() => false);
  }
}
