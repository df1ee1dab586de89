// The page's four states: choosing a model, setting it up, working, and the result.

import { type Artifact, open, quantize, type Progress, type QuantizeOptions } from "hexquant";
import { render, type JSX } from "preact";
import { useEffect, useRef, useState } from "preact/hooks";
import { Choose } from "./choose.js";
import { type Chosen, useDrop } from "./drop.js";
import icon from "./icon.svg";
import { Result } from "./result.js";
import { Setup } from "./setup.js";
import { type Timed, Working } from "./working.js";

type State =
  | { step: "choose" }
  | { step: "setup"; chosen: Chosen }
  | { step: "working"; chosen: Chosen; cancel: () => void }
  | { step: "result"; chosen: Chosen; artifact: Artifact; hasOriginal: boolean };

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
  useEffect(
    () => void (state.step !== "choose" && main.current?.querySelector("h2")?.focus()),
    [state.step],
  );

  const choose = async (pending: Chosen | Promise<Chosen>): Promise<void> => {
    try {
      const chosen = await pending;
      const file =
        typeof chosen.source === "string"
          ? undefined
          : chosen.source.find(({ name }) => /\.hexq$/i.test(name));
      if (!file || chosen.source.length > 1) return go({ step: "setup", chosen });
      go({
        step: "result",
        chosen: { ...chosen, name: file.name.slice(0, -5) },
        artifact: await open(file),
        hasOriginal: false,
      });
    } catch (failure) {
      go({ step: "choose" }, (failure as Error).message);
    }
  };
  // A stray drop must not cost a run, or a result that has yet to be downloaded.
  const dragging = useDrop(state.step === "choose" ? (chosen) => void choose(chosen) : undefined);

  const start = async (model: Chosen, options: QuantizeOptions): Promise<void> => {
    const [stop, chosen] = [new AbortController(), { ...model, options }];
    const onProgress = (latest: Progress): void =>
      setProgress((all) => [...all, { ...latest, at: performance.now() }]);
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
      go({ step: "setup", chosen }, stop.signal.aborted ? "" : (failure as Error).message);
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
        {error && (
          <p role="alert" class="notice bad">
            {error}
          </p>
        )}
        {state.step === "choose" && (
          <Choose dragging={dragging} onChosen={(chosen) => void choose(chosen)} />
        )}
        {state.step === "setup" && (
          <Setup
            chosen={state.chosen}
            onStart={(options) => void start(state.chosen, options)}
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
