// Hooks that several states share.

import type { RefObject } from "preact";
import { useEffect, useState } from "preact/hooks";
import { messageOf } from "./format.js";

export interface Task<T> {
  /** The last result, which stays while the next is being made. */
  value?: T | undefined;
  error?: string | undefined;
  pending: boolean;
}

/** How a task last ended, and for which keys. */
interface Outcome<T> {
  value?: T | undefined;
  error?: string;
  keys: unknown[];
}

/** Runs `work` whenever `keys` change, cancelling the run before. */
export function useTask<T>(
  work: (signal: AbortSignal) => Promise<T>,
  keys: unknown[],
  delayMilliseconds = 0,
): Task<T> {
  const [outcome, setOutcome] = useState<Outcome<T>>();
  useEffect(() => {
    const stop = new AbortController();
    const run = async (): Promise<void> => {
      try {
        const value = await work(stop.signal);
        if (!stop.signal.aborted) setOutcome({ value, keys });
      } catch (thrown) {
        const error = messageOf(thrown);
        if (!stop.signal.aborted) setOutcome((last) => ({ value: last?.value, error, keys }));
      }
    };
    const timer = setTimeout(run, delayMilliseconds);
    return () => {
      clearTimeout(timer);
      stop.abort();
    };
  }, keys);
  if (!outcome) return { pending: true };
  const isCurrent = keys.every((key, index) => key === outcome.keys[index]);
  return { value: outcome.value, error: outcome.error, pending: !isCurrent };
}

/** Puts a widget that loads late inside `parent`. The result is undefined until it has loaded. */
export function useWidget<T extends { destroy(): void }>(
  parent: RefObject<HTMLElement | null>,
  create: (element: HTMLElement) => Promise<T>,
): T | undefined {
  const [widget, setWidget] = useState<T>();
  useEffect(() => {
    if (!parent.current) return undefined;
    const creating = create(parent.current);
    void creating.then(setWidget);
    return () => {
      void creating.then((created) => created.destroy());
    };
  }, []);
  return widget;
}
