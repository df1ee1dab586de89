import type { Host } from "../platform.js";
import { deleteStoredRun, pin, storedRuns } from "./runs.js";

export const host: Host = {
  spawn(url, onError) {
    // Bundlers know the second form, and only when it is written just so.
    const worker = url
      ? new Worker(url, { type: "module" })
      : new Worker(new URL("./worker.js", import.meta.url), { type: "module" });
    worker.addEventListener("error", (event) => onError(event.message || "it could not be loaded"));
    return { endpoint: worker, terminate: () => worker.terminate(), hold: () => undefined };
  },
  filesAt: async () => undefined,
  send: async (content, name) => ({ name, content }),
  blobOf: async (content) =>
    content instanceof Blob ? content : new Blob([content as Uint8Array<ArrayBuffer>]),
  keep: ({ stored }) => void (stored && pin(stored)),
  async saveAs(blob, download) {
    const href = URL.createObjectURL(blob);
    Object.assign(document.createElement("a"), { href, download }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000);
  },
  storedRuns,
  deleteStoredRun,
};
