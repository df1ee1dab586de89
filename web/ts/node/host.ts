import { createWriteStream, openAsBlob, rmSync } from "node:fs";
import { readdir, realpath, rename, rm, stat } from "node:fs/promises";
import { basename, join, sep } from "node:path";
import { pipeline } from "node:stream/promises";
import { Worker } from "node:worker_threads";
import { coded } from "../files.js";
import type { Host, Replaces } from "../platform.js";
import { endpointOf } from "./endpoint.js";

const workers = new Set<Worker>();
const temporary = new Set<string>();
/** How an artifact's header starts, after the eight bytes of its length. */
const SIGNATURE = '{"__metadata__":{"hexquant":';

async function pathsIn(folder: string, recursive: boolean): Promise<string[]> {
  const names = await readdir(folder, { recursive });
  const shown = names.filter((name) => !name.split(sep).some((part) => part.startsWith(".")));
  return shown.toSorted().map((name) => join(folder, name));
}

async function requireReplaceable(path: string, replaces: Replaces): Promise<void> {
  const old = await stat(path).catch(() => undefined);
  if (old && !old.isFile())
    throw coded("io", `${path} exists, and is not a file. Choose another name.`);
  if (!old?.size || replaces === "any") return;
  const isOurs =
    (await (await openAsBlob(path)).slice(8, 8 + SIGNATURE.length).text()) === SIGNATURE;
  if (isOurs && replaces === "artifact") return;
  const cause = isOurs ? "this model is ruined" : "hexquant did not make it";
  throw coded(
    "io",
    `${path} exists, and ${cause}. Choose another name, or replace it with { force: true }.`,
  );
}

export const host: Host = {
  spawn(url, onError) {
    // The others' ids tell it which of this process's locks are still held.
    const workerData = [...workers].map(({ threadId }) => threadId);
    const worker = new Worker(new URL(url ?? "./node-worker.js", import.meta.url), {
      workerData,
      execArgv: [],
    });
    workers.add(worker.on("error", (error: Error) => onError(error.message)));
    return {
      endpoint: endpointOf(worker),
      terminate: () => void (workers.delete(worker) && worker.terminate()),
      // An artifact that is merely open must not keep the process alive.
      hold: (busy) => (busy ? worker.ref() : worker.unref()),
    };
  },

  async filesAt(path, deep = false) {
    const found = await stat(path).catch(() => undefined);
    if (!found) return undefined;
    const paths = found.isDirectory() ? await pathsIn(path, deep) : [path];
    const kinds = await Promise.all(paths.map((each) => stat(each).catch(() => undefined)));
    return paths
      .filter((_, index) => kinds[index]?.isFile())
      .map((each) => ({ name: basename(each), content: { path: each } }));
  },

  // A worker can't read a blob without waiting, and one that stands for a file can't be sent at all.
  send: async (blob, name) => ({ name, content: new Uint8Array(await blob.arrayBuffer()) }),
  blobOf: async (content) =>
    "path" in content ? ((await openAsBlob(content.path)) as Blob) : new Blob([content]),

  keep({ artifact }) {
    if (temporary.size === 0)
      process.once("exit", () => temporary.forEach((path) => rmSync(path, { force: true })));
    if ("path" in artifact) temporary.add(artifact.path);
  },

  async saveAs(blob, given, replaces) {
    // A link is followed, so that it still leads to the result.
    const path = await realpath(given).catch(() => given);
    await requireReplaceable(path, replaces);
    const draft = `${path}.${crypto.randomUUID()}.partial`;
    try {
      await pipeline(blob.stream(), createWriteStream(draft));
      await rename(draft, path);
    } catch (error) {
      await rm(draft, { force: true });
      throw coded(
        "io",
        `${path} can't be written: ${(error as Error).message}. Check that its folder exists and has room.`,
      );
    }
  },

  storedRuns: async () => [],
  deleteStoredRun: async () => false,
};
