import * as fs from "node:fs";
import { homedir } from "node:os";
import { join, resolve } from "node:path";
import { type MessagePort, parentPort, threadId, workerData } from "node:worker_threads";
import {
  BUSY,
  coded,
  DRAFT,
  jobName,
  KEPT_MILLISECONDS,
  MemoryFile,
  type WritableFile,
} from "../files.js";
import type { Guest } from "../platform.js";
import { endpointOf } from "./endpoint.js";

const RUNS = join(process.env["HEXQUANT_CACHE"] ?? join(homedir(), ".cache", "hexquant"), "runs");
/** The most that one call to the system moves. */
const STEP = 1 << 30;

function transfer(move: (done: number, length: number) => number, total: number): void {
  for (let done = 0, moved = 0; done < total; done += moved) {
    moved = move(done, Math.min(STEP, total - done));
    if (moved === 0) throw new Error("it ended early");
  }
}

function diskFile(name: string, descriptor: number): WritableFile {
  return {
    name,
    size: () => fs.fstatSync(descriptor).size,
    read: (at, bytes) =>
      transfer(
        (done, length) => fs.readSync(descriptor, bytes, done, length, at + done),
        bytes.length,
      ),
    write: (at, bytes) =>
      transfer(
        (done, length) => fs.writeSync(descriptor, bytes, done, length, at + done),
        bytes.length,
      ),
    truncate: (size) => fs.ftruncateSync(descriptor, size),
  };
}

function isAlive(owner: string): boolean {
  const [pid, thread] = owner.split(" ").map(Number);
  if (pid === process.pid) return (workerData as unknown[]).includes(thread);
  try {
    return Boolean(pid) && process.kill(pid ?? 0, 0);
  } catch {
    return false;
  }
}

function lock(folder: string): void {
  const path = join(folder, "lock");
  if (fs.existsSync(path) && !isAlive(fs.readFileSync(path, "utf8")))
    fs.rmSync(path, { force: true });
  try {
    fs.writeFileSync(path, `${process.pid} ${threadId}`, { flag: "wx" });
  } catch (error) {
    throw (error as NodeJS.ErrnoException).code === "EEXIST" ? coded("busy", BUSY) : error;
  }
}

const bytesIn = (folder: string): number =>
  fs.readdirSync(folder).reduce((total, name) => total + fs.statSync(join(folder, name)).size, 0);

export const guest: Guest = {
  endpoint: endpointOf(parentPort as MessagePort),
  account: {
    home: homedir(),
    variable: (name) => process.env[name],
    folder: (folder) => ({
      name: folder,
      async open(name) {
        const path = resolve(folder, name);
        return fs.existsSync(path) ? diskFile(path, fs.openSync(path, "r")) : undefined;
      },
    }),
  },
  lend: ({ name, content }) =>
    "path" in content
      ? diskFile(name, fs.openSync(content.path, "r"))
      : new MemoryFile(name, content as Uint8Array<ArrayBuffer>),
  load: async (url) =>
    url.startsWith("file:") ? new Response(fs.readFileSync(new URL(url))) : fetch(url),

  async inRunFolder(job, work) {
    const [name, descriptors] = [join(RUNS, await jobName(job)), [] as number[]];
    fs.mkdirSync(name, { recursive: true, mode: 0o700 });
    for (const old of fs.readdirSync(RUNS).map((entry) => join(RUNS, entry))) {
      const modified = fs.statSync(old, { throwIfNoEntry: false })?.mtimeMs ?? 0;
      if (old !== name && modified < Date.now() - KEPT_MILLISECONDS)
        fs.rmSync(old, { recursive: true, force: true });
    }
    lock(name);
    const open = async (file: string): Promise<WritableFile> => {
      const descriptor = fs.openSync(join(name, file), fs.constants.O_RDWR | fs.constants.O_CREAT);
      descriptors.push(descriptor);
      return diskFile(join(name, file), descriptor);
    };
    const hasRoom = async (bytes: number): Promise<boolean> =>
      bytes <= fs.statfsSync(name).bavail * fs.statfsSync(name).bsize + bytesIn(name);
    try {
      const result = await work({ name, open, hasRoom }).finally(() =>
        descriptors.forEach((descriptor) => fs.closeSync(descriptor)),
      );
      const path = join(RUNS, `${crypto.randomUUID()}.hexq`);
      fs.renameSync(join(name, DRAFT), path);
      fs.rmSync(name, { recursive: true });
      return { result, artifact: { path } };
    } finally {
      fs.rmSync(join(name, "lock"), { force: true });
    }
  },
};
