// Takes a model from a drop or from the pickers.

import { element } from "./dom.js";

export interface Chosen {
  files: File[];
  /** The folder's name, if a folder was given. */
  folder?: string | undefined;
}

export function onModelChosen(listener: (chosen: Promise<Chosen>) => void): void {
  for (const input of ["folder", "files"].map((id) => element(id, HTMLInputElement))) {
    input.addEventListener("change", () => {
      const files = [...(input.files ?? [])];
      // Cleared, so that choosing the same model again is still a change.
      input.value = "";
      if (files.length > 0) listener(Promise.resolve({ files, folder: files[0]?.webkitRelativePath.split("/")[0] }));
    });
  }
  // The whole window is the target, or a near miss would navigate away to the file.
  addEventListener("dragover", (event) => {
    event.preventDefault();
    document.body.classList.add("dragging");
  });
  addEventListener("dragleave", () => document.body.classList.remove("dragging"));
  addEventListener("drop", (event) => {
    event.preventDefault();
    document.body.classList.remove("dragging");
    if (event.dataTransfer?.files.length) listener(dropped(event.dataTransfer));
  });
}

async function dropped(transfer: DataTransfer): Promise<Chosen> {
  const entry = transfer.items.length === 1 ? transfer.items[0]?.webkitGetAsEntry() : null;
  if (!entry?.isDirectory) return { files: [...transfer.files] };
  const reader = (entry as FileSystemDirectoryEntry).createReader();
  const files: Promise<File>[] = [];
  for (;;) {
    const batch = await new Promise<FileSystemEntry[]>((resolve, reject) => reader.readEntries(resolve, reject));
    if (batch.length === 0) return { files: await Promise.all(files), folder: entry.name };
    for (const child of batch.filter(({ isFile }) => isFile)) {
      files.push(new Promise((resolve, reject) => (child as FileSystemFileEntry).file(resolve, reject)));
    }
  }
}
