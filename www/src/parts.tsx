// Small components that several states share.

import type { JSX } from "preact";

export interface Figure {
  label: string;
  value: string;
  note: string;
}

export function Figures({ figures }: { figures: Figure[] }): JSX.Element {
  return (
    <dl class="figures">
      {figures.map(({ label, value, note }) => (
        <div key={label}>
          <dt>{label}</dt>
          <dd>
            {value}
            <small>{note}</small>
          </dd>
        </div>
      ))}
    </dl>
  );
}

/** Shows an error, if there is one. */
export function Alert({ message }: { message: string | undefined }): JSX.Element | null {
  if (!message) return null;
  return (
    <p role="alert" class="notice bad">
      {message}
    </p>
  );
}

interface SelectProps<T> {
  label: string;
  value: T;
  /** The text to show for each value. */
  options: Record<T & string, string>;
  onChange(value: NoInfer<T>): void;
}

export function Select<T extends string>(props: SelectProps<T>): JSX.Element {
  const { label, value, options, onChange } = props;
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
