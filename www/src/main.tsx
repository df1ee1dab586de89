// The page's four states: choosing a model, setting it up, working, and the result.

import { type Artifact, open, quantize, type Progress, type QuantizeOptions } from "hexquant";
import { render, type JSX } from "preact";
import { useEffect, useRef, useState } from "preact/hooks";
import { Choose } from "./choose.js";
import { type Chosen, filesOf, useDrop } from "./drop.js";
import { messageOf } from "./format.js";
import icon from "./icon.svg";
import { Alert } from "./parts.js";
import { Result } from "./result.js";
import { Setup } from "./setup.js";
import { type Timed, Working } from "./working.js";

type State =
  | { step: "choose" }
  | { step: "setup"; chosen: Chosen }
  | { step: "working"; chosen: Chosen; cancel: () => void }
  | { step: "result"; chosen: Chosen; artifact: Artifact; hasOriginal: boolean };

const ARTIFACT_EXTENSION = /\.hexq$/i;

/** A lone `.hexq` file goes straight to its report. Anything else is a model to set up. */
async function stateFor(chosen: Chosen): Promise<State> {
  const [file, ...others] = filesOf(chosen);
  const isArtifact = file && others.length === 0 && ARTIFACT_EXTENSION.test(file.name);
  if (!isArtifact) return { step: "setup", chosen };
  const artifact = await open(file);
  const name = file.name.replace(ARTIFACT_EXTENSION, "");
  return { step: "result", chosen: { ...chosen, name }, artifact, hasOriginal: false };
}

function App(): JSX.Element {
  const [state, setState] = useState<State>({ step: "choose" });
  const [error, setError] = useState("");
  const [progress, setProgress] = useState<Timed[]>([]);
  const main = useRef<HTMLElement>(null);
  const go = (next: State, message = ""): void => {
    setState(next);
    setError(message);
  };

  // A screen reader follows the focus to each new state's heading.
  useEffect(() => {
    if (state.step !== "choose") main.current?.querySelector("h2")?.focus();
  }, [state.step]);

  const choose = async (choosing: Chosen | Promise<Chosen>): Promise<void> => {
    try {
      const chosen = await choosing;
      go(await stateFor(chosen));
    } catch (failure) {
      go({ step: "choose" }, messageOf(failure));
    }
  };
  // A stray drop must not cost a run, or a result that has yet to be downloaded.
  const dragging = useDrop(state.step === "choose" ? choose : undefined);

  const start = async (model: Chosen, options: QuantizeOptions): Promise<void> => {
    const chosen = { ...model, options };
    const stop = new AbortController();
    const onProgress = (latest: Progress): void => {
      setProgress((earlier) => [...earlier, { ...latest, at: performance.now() }]);
    };
    setProgress([]);
    go({ step: "working", chosen, cancel: () => stop.abort() });
    try {
      const artifact = await quantize(chosen.source, {
        ...options,
        ...chosen.hub,
        name: chosen.name,
        signal: stop.signal,
        onProgress,
      });
      go({ step: "result", chosen, artifact, hasOriginal: true });
    } catch (failure) {
      const message = stop.signal.aborted ? "" : messageOf(failure);
      go({ step: "setup", chosen }, message);
    }
  };

  const back = (): void => go({ step: "choose" });
  return (
    <>
      <header>
        <h1>
          <img src={icon} alt="" width="28" height="28" />
          hexquant
        </h1>
        <p>Quantize a model for the Snapdragon NPU, on your own machine. Nothing is uploaded.</p>
      </header>
      <main ref={main}>
        <Alert message={error} />
        {state.step === "choose" && <Choose dragging={dragging} onChosen={choose} />}
        {state.step === "setup" && (
          <Setup
            chosen={state.chosen}
            onStart={(options) => start(state.chosen, options)}
            onBack={back}
          />
        )}
        {state.step === "working" && (
          <Working name={state.chosen.name} progress={progress} onCancel={state.cancel} />
        )}
        {state.step === "result" && <Result {...state} onBack={back} />}
      </main>
    </>
  );
}

render(<App />, document.body);
