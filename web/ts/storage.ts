// What a platform supplies for a run's folder. `src/storage.rs` calls these methods, and the core's
// `run_folder.rs` decides when.

import type { FileReference, LentFile, WritableFile } from "./files.js";

/** The core's name for the file that becomes the artifact. */
export const DRAFT = "draft";
/** A run that has not been touched for a week is deleted. */
export const KEPT_MILLISECONDS = 7 * 24 * 3600 * 1000;
/** How much of each end of a file goes into a job's name. */
const SAMPLE_BYTES = 65_536;

/** One job's folder. Nothing else is called before `tryLock` has succeeded. */
export interface RunStorage {
  /** What error messages call the folder. */
  readonly name: string;
  /** Takes the folder that this job left unfinished, or a new one. False means another run has it. */
  tryLock(): Promise<boolean>;
  /** Opens a file as an earlier run left it, or else a new and empty one. */
  open(name: string): Promise<WritableFile>;
  /** The size of the files that a later run would find, without the platform's own records. */
  bytesHeld(): Promise<number>;
  /** A rejection counts as false. */
  canGrowBy(bytes: number): Promise<boolean>;
  /** Makes the finished draft the artifact, and sets `published`. */
  publish(): Promise<void>;
  published?: Published;
  /** Lets go of the folder, and leaves its files for a later run. */
  unlock(): Promise<void>;
  /** Deletes all but a published artifact, and lets go of the folder. */
  remove(): Promise<void>;
}

/** Where a finished run's file is. */
export interface Published {
  artifact: FileReference["content"];
  /** The id of the stored run that holds the artifact, in a browser. */
  stored?: string;
}

/** What tells one run from another, and what a stored run is listed with. */
export interface Job {
  model: string;
  files: LentFile[];
  settings: object;
  fromHub: boolean;
}

function sample(file: LentFile, at: number): Uint8Array<ArrayBuffer> {
  const bytes = new Uint8Array(Math.min(SAMPLE_BYTES, file.size()));
  file.read(at, bytes);
  return bytes;
}

/** Tells jobs apart cheaply. The core checks whether a folder's progress really is this job's. */
export async function jobName({ model, files, settings, fromHub }: Job): Promise<string> {
  const parts: BlobPart[] = [];
  for (const file of files.toSorted((a, b) => a.name.localeCompare(b.name))) {
    const tail = Math.max(0, file.size() - SAMPLE_BYTES);
    parts.push(file.name, sample(file, 0), sample(file, tail));
  }
  // The report comes after the weights, so asking for one does not make it another job.
  const given = Object.entries(settings).filter(
    ([key, value]) => value !== undefined && key !== "report",
  );
  parts.push(JSON.stringify([fromHub && model, given.toSorted()]));

  const description = await new Blob(parts).arrayBuffer();
  const digest = await crypto.subtle.digest("SHA-256", description);
  return String(new BigUint64Array(digest)[0]);
}
