// Takes a model from a drop.

import type { HubOptions, QuantizeOptions } from "hexquant";
import { useEffect, useState } from "preact/hooks";

export interface Chosen {
  /** The model's files, or its Hugging Face id. */
  source: File[] | string;
  name: string;
  hub?: HubOptions;
  /** The options of an earlier try. */
  options?: QuantizeOptions;
}

export function fromFiles(files: File[], droppedFolder?: string): Chosen {
  const pickedFolder = files[0]?.webkitRelativePath.split("/")[0];
  return { source: files, name: droppedFolder || pickedFolder || "model" };
}

/** The files of a choice. A model on the Hub has none. */
export function filesOf({ source }: Chosen): File[] {
  return typeof source === "string" ? [] : source;
}

function nextEntries(reader: FileSystemDirectoryReader): Promise<FileSystemEntry[]> {
  return new Promise((resolve, reject) => reader.readEntries(resolve, reject));
}

function fileOf(entry: FileSystemEntry): Promise<File> {
  return new Promise((resolve, reject) => (entry as FileSystemFileEntry).file(resolve, reject));
}

async function filesIn(folder: FileSystemDirectoryEntry): Promise<File[]> {
  const reader = folder.createReader();
  const entries: FileSystemEntry[] = [];
  // A reader gives a folder's entries a batch at a time, and then an empty batch.
  let batch = await nextEntries(reader);
  while (batch.length > 0) {
    entries.push(...batch);
    batch = await nextEntries(reader);
  }
  return Promise.all(entries.filter((entry) => entry.isFile).map(fileOf));
}

async function readDrop(transfer: DataTransfer): Promise<Chosen> {
  const onlyEntry = transfer.items.length === 1 ? transfer.items[0]?.webkitGetAsEntry() : null;
  if (!onlyEntry?.isDirectory) return fromFiles([...transfer.files]);
  const files = await filesIn(onlyEntry as FileSystemDirectoryEntry);
  return fromFiles(files, onlyEntry.name);
}

/**
 * Listens for drops, and returns whether something is being dragged over the page.
 * The whole window is the target, since a near miss would navigate away to the file.
 */
export function useDrop(listener: ((chosen: Promise<Chosen>) => void) | undefined): boolean {
  const [dragging, setDragging] = useState(false);
  useEffect(() => {
    const handle = (event: DragEvent): void => {
      // A file field takes its own drops.
      if (event.target instanceof HTMLInputElement && event.target.type === "file") return;
      event.preventDefault();
      setDragging(event.type === "dragover");
      if (event.type === "drop" && event.dataTransfer?.files.length) {
        listener?.(readDrop(event.dataTransfer));
      }
    };
    const stop = new AbortController();
    for (const type of ["dragover", "dragleave", "drop"] as const) {
      addEventListener(type, handle, { signal: stop.signal });
    }
    return () => stop.abort();
  }, [listener]);
  return dragging;
}
