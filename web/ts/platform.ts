// What differs between a browser and Node. The build binds `#host` and `#guest` to one folder or the other.

import type { Endpoint } from "comlink";
import type { FileReference, Finished, Job, LentFile, RunFolder } from "./files.js";
import type { StoredRun } from "./types.js";

/** Which file a saved one may take the place of. */
export type Replaces = "any" | "artifact" | "none";

/** What Hugging Face's own tools go by. `src/hub.rs` reads it. */
export interface Account {
  home: string;
  variable(name: string): string | undefined;
  folder(path: string): { name: string; open(name: string): Promise<LentFile | undefined> };
}

/** The side that calls the package. */
export interface Host {
  spawn(
    url: string | undefined,
    onError: (cause: string) => void,
  ): { endpoint: Endpoint; terminate(): void; hold(busy: boolean): void };
  /** The file at a path, or those in the folder there and, if `deep`, below it. Undefined if there is nothing, as in a browser. */
  filesAt(path: string, deep?: boolean): Promise<FileReference[] | undefined>;
  send(blob: Blob, name: string): Promise<FileReference>;
  blobOf(content: FileReference["content"]): Promise<Blob>;
  /** Keeps a finished run's file for as long as it may be needed. */
  keep(finished: Finished<unknown>): void;
  saveAs(blob: Blob, name: string, replaces: Replaces): Promise<void>;
  storedRuns(): Promise<StoredRun[]>;
  deleteStoredRun(id: string): Promise<boolean>;
}

/** The worker's side. */
export interface Guest {
  endpoint: Endpoint;
  /** A browser has none. */
  account?: Account;
  lend(file: FileReference): LentFile;
  /** A `Response` lets a browser compile WebAssembly as it arrives. */
  load(url: string): Promise<Response>;
  /** Lends `work` the folder that this job left unfinished, or a new one. */
  inRunFolder<T>(job: Job, work: (folder: RunFolder) => Promise<T>): Promise<Finished<T>>;
}
