// The first state: a model from a drop, a picker or the Hub, and the runs that this browser keeps.

import { deleteStoredRun, type StoredRun, storedRuns } from "hexquant";
import type { JSX } from "preact";
import { useState } from "preact/hooks";
import { type Chosen, fromFiles } from "./drop.js";
import { fileName, size } from "./format.js";
import { useTask } from "./parts.js";

const EXAMPLES = { "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M-Instruct", Mimi: "kyutai/mimi" };

interface Props {
  onChosen(chosen: Chosen): void;
}

export function Choose({ dragging, onChosen }: Props & { dragging: boolean }): JSX.Element {
  const pick = ({ currentTarget: input }: { currentTarget: HTMLInputElement }): void => {
    if (input.files?.length) onChosen(fromFiles([...input.files]));
    // Cleared, so that choosing the same model again is still a change.
    input.value = "";
  };
  const fetchModel = (event: SubmitEvent): void => {
    event.preventDefault();
    const field = (name: string): string =>
      String(new FormData(event.currentTarget as HTMLFormElement).get(name)).trim();
    onChosen({
      source: field("id"),
      name: field("id"),
      hub: { token: field("token") || undefined, endpoint: field("endpoint") || undefined },
    });
  };
  return (
    <>
      <section class={`drop ${dragging ? "dragging" : ""}`}>
        <h2>Drop a model’s folder here</h2>
        <p>
          Llama, Mistral, Qwen or the Mimi codec. A <code>.hexq</code> file opens its report.
        </p>
        <div class="row centred">
          <label class="button primary">
            Choose a folder
            <input
              type="file"
              ref={(input) => void input?.setAttribute("webkitdirectory", "")}
              onChange={pick}
            />
          </label>
          <label class="button">
            Choose files
            <input type="file" multiple onChange={pick} />
          </label>
        </div>
      </section>
      <form class="card" onSubmit={fetchModel}>
        <div class="row end">
          <label class="grow">
            Or a Hugging Face id
            <input
              name="id"
              required
              placeholder="owner/name, or its address"
              spellcheck={false}
              autocapitalize="off"
            />
          </label>
          <button class="button">Look it up</button>
        </div>
        <div class="row">
          <span class="faint">Nothing at hand?</span>
          {Object.entries(EXAMPLES).map(([label, id]) => (
            <button
              key={id}
              type="button"
              class="button small"
              onClick={() => onChosen({ source: id, name: id })}
            >
              Try {label}
            </button>
          ))}
        </div>
        <details>
          <summary>Gated models and mirrors</summary>
          <div class="fields">
            <label>
              Token, sent only to the Hub
              <input name="token" type="password" autocomplete="off" />
            </label>
            <label>
              Mirror
              <input name="endpoint" type="url" placeholder="https://huggingface.co" />
            </label>
          </div>
        </details>
      </form>
      <StoredRuns onChosen={onChosen} />
    </>
  );
}

function StoredRuns({ onChosen }: Props): JSX.Element | null {
  const [deletions, setDeletions] = useState(0);
  const runs = useTask(storedRuns, [deletions]).value ?? [];
  const row = ({ id, model, bytes, artifact, fromHub, options }: StoredRun): JSX.Element => (
    <li key={id} class="row">
      <div class="grow">
        <strong>{model || "A model"}</strong>
        <small>
          {size(bytes)}
          {artifact
            ? ""
            : fromHub
              ? ", unfinished"
              : ", unfinished. Choose its folder again to go on."}
        </small>
      </div>
      {artifact && (
        <button
          class="button small"
          onClick={() => onChosen(fromFiles([new File([artifact], fileName(model))]))}
        >
          Open
        </button>
      )}
      {!artifact && fromHub && (
        <button
          class="button small"
          onClick={() => onChosen({ source: model, name: model, options })}
        >
          Go on
        </button>
      )}
      <button
        class="button small"
        aria-label={`Delete ${model}`}
        onClick={() => void deleteStoredRun(id).finally(() => setDeletions(deletions + 1))}
      >
        Delete
      </button>
    </li>
  );
  return runs.length === 0 ? null : (
    <section class="card">
      <h3>Kept in this browser for a week</h3>
      <ul class="runs">{runs.map(row)}</ul>
    </section>
  );
}
