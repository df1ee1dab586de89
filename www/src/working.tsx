// The third state: progress, time left, and each block's error as it is finished.

import type { Progress } from "hexquant";
import type { JSX } from "preact";
import { useEffect, useRef, useState } from "preact/hooks";
import type { Chart } from "./chart.js";
import { deviceName, duration } from "./format.js";

/** With when it came, in milliseconds. */
export type Timed = Progress & { at: number };

const STAGES = {
  download: "Downloading the model",
  measure: "Finding where the bits matter",
  quantize: "Quantizing",
  report: "Scoring the result",
};

function secondsLeft(stage: Timed[]): number | undefined {
  const [first, last] = [stage[0], stage.at(-1)];
  if (!first || !last || last.fraction <= first.fraction) return undefined;
  return ((last.at - first.at) / 1000 / (last.fraction - first.fraction)) * (1 - last.fraction);
}

/** Keeps the screen awake, and asks before the tab is closed. */
function useVigil(): void {
  useEffect(() => {
    const stop = new AbortController();
    let lock: Promise<WakeLockSentinel | undefined> | undefined;
    // A browser drops the lock whenever the tab is hidden.
    const stayAwake = (): void =>
      void (lock = document.hidden
        ? undefined
        : navigator.wakeLock?.request().catch(() => undefined));
    stayAwake();
    document.addEventListener("visibilitychange", stayAwake, { signal: stop.signal });
    addEventListener("beforeunload", (event) => event.preventDefault(), { signal: stop.signal });
    return () => {
      stop.abort();
      void lock?.then((held) => held?.release());
    };
  }, []);
}

function ErrorChart({ errors }: { errors: (number | null)[] }): JSX.Element {
  const [parent, [chart, setChart]] = [useRef<HTMLDivElement>(null), useState<Chart>()];
  useEffect(() => {
    const made = import("./chart.js").then(
      ({ createChart }) => parent.current && createChart(parent.current),
    );
    void made.then((own) => setChart(own ?? undefined));
    return () => void made.then((own) => own?.destroy());
  }, []);
  useEffect(() => chart?.show(errors), [chart, String(errors)]);
  return (
    <figure class="card">
      <figcaption>Error that each block adds, as a share of the signal</figcaption>
      <div
        class="chart"
        ref={parent}
        role="img"
        aria-label={`The largest so far is ${(100 * Math.max(0, ...errors.map(Number))).toFixed(1)}%`}
      />
    </figure>
  );
}

export function Working({
  name,
  progress,
  onCancel,
}: {
  name: string;
  progress: Timed[];
  onCancel(): void;
}): JSX.Element {
  useVigil();
  const latest = progress.at(-1);
  const blocks = progress.flatMap(({ block }) => block ?? []);
  const [last, left] = [
    blocks.at(-1),
    secondsLeft(progress.filter(({ stage }) => stage === latest?.stage)),
  ];
  const place =
    latest?.stage === "quantize" && last
      ? `Block ${last.index + 1} of ${last.count}`
      : `${Math.floor(100 * (latest?.fraction ?? 0))}%`;
  return (
    <section>
      <div class="row">
        <div class="grow">
          <h2 tabIndex={-1}>{name}</h2>
          <p id="stage" role="status">
            {latest ? STAGES[latest.stage] : "Reading the model"}
          </p>
        </div>
        <button class="button small" onClick={onCancel}>
          Cancel
        </button>
      </div>
      {latest ? (
        <progress max={1} value={latest.fraction} aria-labelledby="stage" />
      ) : (
        <progress aria-labelledby="stage" />
      )}
      {latest && (
        <p class="row apart">
          <span>
            {place}, on {deviceName(latest.device)}
            {latest.resumed && ", going on from an earlier run"}
          </span>
          {left !== undefined && <span>about {duration(left)} left in this stage</span>}
        </p>
      )}
      {last && (
        <ErrorChart
          errors={Array.from(
            { length: last.count },
            (_, index) => blocks.find((block) => block.index === index)?.error ?? null,
          )}
        />
      )}
      <p>If you cancel or close this tab, the work so far is kept.</p>
    </section>
  );
}
