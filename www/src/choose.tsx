// The first state: a model from a drop, a picker or the Hub, and the runs that this browser keeps.

import type { JSX } from "preact";
import { type Chosen, fromFiles } from "./drop.js";
import { StoredRuns } from "./stored-runs.js";

const EXAMPLES = { "SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M-Instruct", Mimi: "kyutai/mimi" };

interface Props {
  dragging: boolean;
  onChosen(chosen: Chosen): void;
}

export function Choose({ dragging, onChosen }: Props): JSX.Element {
  return (
    <>
      <DropZone dragging={dragging} onChosen={onChosen} />
      <HubForm onChosen={onChosen} />
      <StoredRuns onChosen={onChosen} />
    </>
  );
}

function pickFolders(input: HTMLInputElement | null): void {
  input?.setAttribute("webkitdirectory", "");
}

function DropZone({ dragging, onChosen }: Props): JSX.Element {
  const pick = ({ currentTarget: input }: { currentTarget: HTMLInputElement }): void => {
    if (input.files?.length) onChosen(fromFiles([...input.files]));
    // The field is cleared, so that choosing the same model again is still a change.
    input.value = "";
  };
  return (
    <section class={`drop ${dragging ? "dragging" : ""}`}>
      <h2>Drop a model’s folder here</h2>
      <p>
        Llama, Gemma, Qwen, Phi, Mistral, Granite, GLM, LFM2, SmolLM, a LoRA adapter or the Mimi
        codec. A <code>.hexq</code> file opens its report.
      </p>
      <div class="row centred">
        <label class="button primary">
          Choose a folder
          <input type="file" ref={pickFolders} onChange={pick} />
        </label>
        <label class="button">
          Choose files
          <input type="file" multiple onChange={pick} />
        </label>
      </div>
    </section>
  );
}

function HubForm({ onChosen }: Pick<Props, "onChosen">): JSX.Element {
  const submit = (event: SubmitEvent): void => {
    event.preventDefault();
    const form = new FormData(event.currentTarget as HTMLFormElement);
    const field = (name: string): string => String(form.get(name)).trim();
    const id = field("id");
    const token = field("token") || undefined;
    const endpoint = field("endpoint") || undefined;
    onChosen({ source: id, name: id, hub: { token, endpoint } });
  };
  return (
    <form class="card" onSubmit={submit}>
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
  );
}
