// The runs that this browser keeps, to open, resume or delete.

import { deleteStoredRun, type StoredRun, storedRuns } from "hexquant";
import type { JSX } from "preact";
import { useState } from "preact/hooks";
import { type Chosen, fromFiles } from "./drop.js";
import { fileName, size } from "./format.js";
import { useTask } from "./hooks.js";

interface Props {
  onChosen(chosen: Chosen): void;
}

export function StoredRuns({ onChosen }: Props): JSX.Element | null {
  // The list is read again after each deletion.
  const [deletions, setDeletions] = useState(0);
  const runs = useTask(storedRuns, [deletions]).value ?? [];
  const remove = async ({ id }: StoredRun): Promise<void> => {
    try {
      await deleteStoredRun(id);
    } finally {
      setDeletions((count) => count + 1);
    }
  };
  if (runs.length === 0) return null;
  return (
    <section class="card">
      <h3>Kept in this browser for a week</h3>
      <ul class="runs">
        {runs.map((run) => (
          <Row key={run.id} run={run} onChosen={onChosen} onDelete={() => remove(run)} />
        ))}
      </ul>
    </section>
  );
}

function describe({ bytes, artifact, fromHub }: StoredRun): string {
  if (artifact) return size(bytes);
  if (fromHub) return `${size(bytes)}, unfinished`;
  return `${size(bytes)}, unfinished. Choose its folder again to go on.`;
}

interface RowProps extends Props {
  run: StoredRun;
  onDelete(): void;
}

function Row({ run, onChosen, onDelete }: RowProps): JSX.Element {
  const { model, artifact, fromHub, options } = run;
  const open = (blob: Blob): void => onChosen(fromFiles([new File([blob], fileName(model))]));
  const resume = (): void => onChosen({ source: model, name: model, options });
  return (
    <li class="row">
      <div class="grow">
        <strong>{model || "A model"}</strong>
        <small>{describe(run)}</small>
      </div>
      {artifact && (
        <button class="button small" onClick={() => open(artifact)}>
          Open
        </button>
      )}
      {!artifact && fromHub && (
        <button class="button small" onClick={resume}>
          Go on
        </button>
      )}
      <button class="button small" aria-label={`Delete ${model}`} onClick={onDelete}>
        Delete
      </button>
    </li>
  );
}
