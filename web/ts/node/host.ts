import { openAsBlob, rmSync } from "node:fs";
import { readdir, stat } from "node:fs/promises";
import { basename, join, sep } from "node:path";
import { Worker } from "node:worker_threads";
import type { FileReference } from "../files.js";
import type { Host } from "../platform.js";
import { endpointOf } from "./endpoint.js";
import { saveAs } from "./save.js";

const workers = new Set<Worker>();
/** The files of finished runs, which are deleted when the process ends. */
const temporaryFiles = new Set<string>();

function deleteTemporaryFiles(): void {
  for (const path of temporaryFiles) rmSync(path, { force: true });
}

function isHidden(relativePath: string): boolean {
  return relativePath.split(sep).some((part) => part.startsWith("."));
}

async function pathsIn(folder: string, recursive: boolean): Promise<string[]> {
  const names = await readdir(folder, { recursive });
  const shown = names.filter((name) => !isHidden(name));
  return shown.toSorted().map((name) => join(folder, name));
}

async function referenceTo(path: string): Promise<FileReference | undefined> {
  const found = await stat(path).catch(() => undefined);
  return found?.isFile() ? { name: basename(path), content: { path } } : undefined;
}

export const host: Host = {
  spawn(url, onError) {
    // The other workers' ids tell the new one which of this process's locks are still held.
    const workerData = [...workers].map(({ threadId }) => threadId);
    const script = new URL(url ?? "./node-worker.js", import.meta.url);
    const worker = new Worker(script, { workerData, execArgv: [] });
    worker.on("error", (error: Error) => onError(error.message));
    workers.add(worker);
    return {
      endpoint: endpointOf(worker),
      terminate() {
        const wasRunning = workers.delete(worker);
        if (wasRunning) void worker.terminate();
      },
      // An artifact that is merely open must not keep the process alive.
      setBusy(isBusy) {
        if (isBusy) worker.ref();
        else worker.unref();
      },
    };
  },

  async filesAt(path, deep = false) {
    const found = await stat(path).catch(() => undefined);
    if (!found) return undefined;
    const paths = found.isDirectory() ? await pathsIn(path, deep) : [path];
    const references = await Promise.all(paths.map(referenceTo));
    return references.filter((reference) => reference !== undefined);
  },

  // A worker can't read a blob without waiting, and a blob that stands for a file can't be sent at all.
  async send(blob, name) {
    return { name, content: new Uint8Array(await blob.arrayBuffer()) };
  },

  async blobOf(content) {
    if ("path" in content) return (await openAsBlob(content.path)) as Blob;
    return new Blob([content]);
  },

  keep({ artifact }) {
    if (temporaryFiles.size === 0) process.once("exit", deleteTemporaryFiles);
    if ("path" in artifact) temporaryFiles.add(artifact.path);
  },

  saveAs,
  storedRuns: async () => [],
  deleteStoredRun: async () => false,
};
