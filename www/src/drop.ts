// Takes a model from a drop.

import type { HubOptions, QuantizeOptions } from "hexquant";
import { useEffect, useState } from "preact/hooks";

export interface Chosen {
  /** Its files, or its Hugging Face id. */
  source: File[] | string;
  name: string;
  hub?: HubOptions;
  /** Those of an earlier try. */
  options?: QuantizeOptions;
}

export function fromFiles(files: File[], folder?: string): Chosen {
  return { source: files, name: folder || files[0]?.webkitRelativePath.split("/")[0] || "model" };
}

async function dropped(transfer: DataTransfer): Promise<Chosen> {
  const entry = transfer.items.length === 1 ? transfer.items[0]?.webkitGetAsEntry() : null;
  if (!entry?.isDirectory) return fromFiles([...transfer.files]);
  const reader = (entry as FileSystemDirectoryEntry).createReader();
  const files: Promise<File>[] = [];
  for (;;) {
    const batch = await new Promise<FileSystemEntry[]>((resolve, reject) =>
      reader.readEntries(resolve, reject),
    );
    if (batch.length === 0) return fromFiles(await Promise.all(files), entry.name);
    for (const child of batch.filter(({ isFile }) => isFile)) {
      files.push(
        new Promise((resolve, reject) => (child as FileSystemFileEntry).file(resolve, reject)),
      );
    }
  }
}

/** The whole window is the target, or a near miss would navigate away to the file. Returns whether one hovers. */
export function useDrop(listener: ((chosen: Promise<Chosen>) => void) | undefined): boolean {
  const [dragging, setDragging] = useState(false);
  useEffect(() => {
    const stop = new AbortController();
    for (const type of ["dragover", "dragleave", "drop"] as const) {
      const handle = (event: DragEvent): void => {
        // A file field takes its own drops.
        if (event.target instanceof HTMLInputElement && event.target.type === "file") return;
        event.preventDefault();
        setDragging(type === "dragover");
        if (type === "drop" && event.dataTransfer?.files.length)
          listener?.(dropped(event.dataTransfer));
      };
      addEventListener(type, handle, { signal: stop.signal });
    }
    return () => stop.abort();
  }, [listener]);
  return dragging;
}
