// What differs between a browser and Node. The build binds `#host` and `#guest` to one folder or the other.

import type { Endpoint } from "comlink";
import type { FileReference, LentFile, LentFolder } from "./files.js";
import type { Job, Published, RunStorage } from "./storage.js";
import type { StoredRun } from "./types.js";

/** Which file a saved one may take the place of. */
export type Replaces = "any" | "artifact" | "none";

/** The settings and files that Hugging Face's own tools go by. `src/hub.rs` reads them. */
export interface Account {
  home: string;
  variable(name: string): string | undefined;
  folder(path: string): LentFolder;
}

export interface SpawnedWorker {
  endpoint: Endpoint;
  terminate(): void;
  /** Says whether a call is under way. Only then does a worker keep Node from exiting. */
  setBusy(isBusy: boolean): void;
}

/** The side that calls the package. */
export interface Host {
  spawn(url: string | undefined, onError: (cause: string) => void): SpawnedWorker;
  /**
   * Finds the file at a path, or those in the folder there and, if `deep`, below it.
   * The result is undefined if nothing is there, as is always so in a browser.
   */
  filesAt(path: string, deep?: boolean): Promise<FileReference[] | undefined>;
  /** Puts a blob in a form that a worker can be sent. */
  send(blob: Blob, name: string): Promise<FileReference>;
  blobOf(content: FileReference["content"]): Promise<Blob>;
  /** Keeps a finished run's file for as long as it may be needed. */
  keep(published: Published): void;
  saveAs(blob: Blob, name: string, replaces: Replaces): Promise<void>;
  storedRuns(): Promise<StoredRun[]>;
  deleteStoredRun(id: string): Promise<boolean>;
}

/** The worker's side. */
export interface Guest {
  endpoint: Endpoint;
  /** A browser has no account. */
  account?: Account;
  lend(file: FileReference): LentFile;
  /** A `Response` lets a browser compile WebAssembly as it arrives. */
  load(url: string): Promise<Response>;
  /** The place for this job's folder, which has yet to be locked. */
  storageFor(job: Job): Promise<RunStorage>;
}
