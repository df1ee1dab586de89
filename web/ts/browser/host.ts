import type { Host } from "../platform.js";
import { deleteStoredRun, pin, storedRuns } from "./runs.js";

/** A browser does not say when it has begun a download, so the address is kept for this long. */
const DOWNLOAD_MILLISECONDS = 60_000;

function startWorker(url: string | undefined): Worker {
  if (url) return new Worker(url, { type: "module" });
  // Bundlers find the worker only when this is written just so.
  return new Worker(new URL("./worker.js", import.meta.url), { type: "module" });
}

export const host: Host = {
  spawn(url, onError) {
    const worker = startWorker(url);
    worker.addEventListener("error", (event) => onError(event.message || "it could not be loaded"));
    return {
      endpoint: worker,
      terminate: () => worker.terminate(),
      setBusy: () => undefined,
    };
  },

  filesAt: async () => undefined,
  send: async (content, name) => ({ name, content }),

  async blobOf(content) {
    if (content instanceof Blob) return content;
    return new Blob([content as Uint8Array<ArrayBuffer>]);
  },

  keep({ stored }) {
    if (stored) pin(stored);
  },

  async saveAs(blob, name) {
    const url = URL.createObjectURL(blob);
    const link = document.createElement("a");
    link.href = url;
    link.download = name;
    link.click();
    setTimeout(() => URL.revokeObjectURL(url), DOWNLOAD_MILLISECONDS);
  },

  storedRuns,
  deleteStoredRun,
};
