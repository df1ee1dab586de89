// The third state: progress, time left, and each block's error as it is finished.

import type { Progress } from "hexquant";
import type { JSX } from "preact";
import { useEffect, useRef } from "preact/hooks";
import { deviceName, duration, percent } from "./format.js";
import { useWidget } from "./hooks.js";

/** A report of progress, with the time at which it came, in milliseconds. */
export type Timed = Progress & { at: number };
type Block = NonNullable<Progress["block"]>;

const STAGES = {
  download: "Downloading the model",
  measure: "Finding where the bits matter",
  quantize: "Quantizing",
  report: "Scoring the result",
};

interface Props {
  name: string;
  progress: Timed[];
  onCancel(): void;
}

/** The result is undefined until the stage has moved on from its first report. */
function secondsLeftInStage(progress: Timed[], latest: Timed): number | undefined {
  const first = progress.find(({ stage }) => stage === latest.stage);
  if (!first || latest.fraction <= first.fraction) return undefined;
  const secondsSoFar = (latest.at - first.at) / 1000;
  const secondsForStage = secondsSoFar / (latest.fraction - first.fraction);
  return secondsForStage * (1 - latest.fraction);
}

function describePlace({ stage, fraction }: Progress, block: Block | undefined): string {
  if (stage === "quantize" && block) return `Block ${block.index + 1} of ${block.count}`;
  return `${Math.floor(100 * fraction)}%`;
}

/** A block that this run has not finished has null. */
function errorsOf(finished: Block[], count: number): (number | null)[] {
  return Array.from({ length: count }, (_, index) => {
    const block = finished.find((each) => each.index === index);
    return block?.error ?? null;
  });
}

/** Keeps the screen awake, and asks before the tab is closed. */
function useStayOpen(): void {
  useEffect(() => {
    let lock: Promise<WakeLockSentinel | undefined> | undefined;
    const stayAwake = (): void => {
      lock = document.hidden ? undefined : navigator.wakeLock?.request().catch(() => undefined);
    };
    stayAwake();
    const stop = new AbortController();
    // A browser drops the lock whenever the tab is hidden.
    document.addEventListener("visibilitychange", stayAwake, { signal: stop.signal });
    addEventListener("beforeunload", (event) => event.preventDefault(), { signal: stop.signal });
    return () => {
      stop.abort();
      void lock?.then((held) => held?.release());
    };
  }, []);
}

function ErrorChart({ errors }: { errors: (number | null)[] }): JSX.Element {
  const parent = useRef<HTMLDivElement>(null);
  const chart = useWidget(parent, async (element) => {
    const { createChart } = await import("./chart.js");
    return createChart(element);
  });
  // The array is new at each render, so its text is what says whether it has changed.
  useEffect(() => chart?.show(errors), [chart, String(errors)]);
  const largest = Math.max(0, ...errors.map((error) => error ?? 0));
  return (
    <figure class="card">
      <figcaption>Error that each block adds, as a share of the signal</figcaption>
      <div
        class="chart"
        ref={parent}
        role="img"
        aria-label={`The largest so far is ${percent(largest)}`}
      />
    </figure>
  );
}

export function Working({ name, progress, onCancel }: Props): JSX.Element {
  useStayOpen();
  const latest = progress.at(-1);
  const secondsLeft = latest && secondsLeftInStage(progress, latest);
  const blocks = progress.map(({ block }) => block).filter((block) => block !== null);
  const lastBlock = blocks.at(-1);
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
            {describePlace(latest, lastBlock)}, on {deviceName(latest.device)}
            {latest.resumed && ", going on from an earlier run"}
          </span>
          {secondsLeft !== undefined && (
            <span>about {duration(secondsLeft)} left in this stage</span>
          )}
        </p>
      )}
      {lastBlock && <ErrorChart errors={errorsOf(blocks, lastBlock.count)} />}
      <p>If you cancel or close this tab, the work so far is kept.</p>
    </section>
  );
}
