import { existsSync, readFileSync } from "node:fs";
import { homedir } from "node:os";
import { resolve } from "node:path";
import { type MessagePort, parentPort } from "node:worker_threads";
import { type LentFolder, MemoryFile } from "../files.js";
import type { Guest } from "../platform.js";
import { jobName } from "../storage.js";
import { DiskFile } from "./disk-file.js";
import { endpointOf } from "./endpoint.js";
import { DiskStorage } from "./storage.js";

function lendFolder(folder: string): LentFolder {
  return {
    name: folder,
    async open(name) {
      const path = resolve(folder, name);
      return existsSync(path) ? new DiskFile(path, path) : undefined;
    },
  };
}

export const guest: Guest = {
  endpoint: endpointOf(parentPort as MessagePort),

  account: {
    home: homedir(),
    variable: (name) => process.env[name],
    folder: lendFolder,
  },

  lend({ name, content }) {
    if ("path" in content) return new DiskFile(name, content.path);
    return new MemoryFile(name, content as Uint8Array<ArrayBuffer>);
  },

  async load(url) {
    // Node's `fetch` does not read files.
    if (url.startsWith("file:")) return new Response(readFileSync(new URL(url)));
    return fetch(url);
  },

  async storageFor(job) {
    return new DiskStorage(await jobName(job));
  },
};
