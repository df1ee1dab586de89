// Small pieces that several states share.

import type { JSX } from "preact";
import { useEffect, useState } from "preact/hooks";

export function Figures({
  figures,
}: {
  figures: [label: string, value: string, note?: string][];
}): JSX.Element {
  return (
    <dl class="figures">
      {figures.map(([label, value, note]) => (
        <div key={label}>
          <dt>{label}</dt>
          <dd>
            {value}
            {note && <small>{note}</small>}
          </dd>
        </div>
      ))}
    </dl>
  );
}

interface ChoiceProps<T> {
  label: string;
  value: T;
  options: Record<T & string, string>;
  onChange(value: NoInfer<T>): void;
}

export function Select<T extends string>({
  label,
  value,
  options,
  onChange,
}: ChoiceProps<T>): JSX.Element {
  return (
    <label>
      {label}
      <select value={value} onChange={(event) => onChange(event.currentTarget.value as T)}>
        {Object.entries<string>(options).map(([key, text]) => (
          <option key={key} value={key}>
            {text}
          </option>
        ))}
      </select>
    </label>
  );
}

export interface Task<T> {
  /** The last result, which stays while the next is being made. */
  value?: T | undefined;
  error?: string;
  pending: boolean;
}

/** Runs `work` whenever `keys` change, cancelling the run before. */
export function useTask<T>(
  work: (signal: AbortSignal) => Promise<T>,
  keys: unknown[],
  delay = 0,
): Task<T> {
  const [task, setTask] = useState<Task<T> & { keys?: unknown[] }>({ pending: true });
  useEffect(() => {
    const stop = new AbortController();
    const settle = (outcome: Partial<Task<T>>): void =>
      void (
        stop.signal.aborted || setTask(({ value }) => ({ value, pending: false, keys, ...outcome }))
      );
    const timer = setTimeout(
      () =>
        work(stop.signal).then(
          (value) => settle({ value }),
          (error: Error) => settle({ error: error.message }),
        ),
      delay,
    );
    return () => {
      clearTimeout(timer);
      stop.abort();
    };
  }, keys);
  return {
    ...task,
    pending: !keys.every((key, index) => key === task.keys?.[index]) || task.pending,
  };
}
