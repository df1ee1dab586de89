// The two ways to choose a file's size: a preset, or a budget.

import type { QuantizeOptions } from "hexquant";
import type { JSX } from "preact";
import { isCustom } from "./expert.js";
import { size } from "./format.js";

const SMALLEST_PRESET = "16a4w";
/** A budget can go below the smallest preset, down to four bits for the embedding and the head too. */
export const SMALLEST_RECIPE = 'default.type = "16a4w"';
export const LARGEST_PRESET = "16a8w";
const PRESETS = [
  { name: "auto", title: "Balanced", note: "About 4.5 bits a weight" },
  { name: SMALLEST_PRESET, title: "Smallest", note: "4 bits, with more error" },
  { name: LARGEST_PRESET, title: "Most faithful", note: "8 bits, and larger" },
];
// The slider starts a little above the smallest recipe, so that each budget on it can be met.
const MARGIN_FACTOR = 1.005;
const MARGIN_BYTES = 2000;
/** The slider's step is the power of ten that lies at least this many digits below its top. */
const STEP_DIGITS = 2.5;

interface Props {
  options: QuantizeOptions;
  onChange(changes: QuantizeOptions): void;
}

export function Presets({ options, onChange }: Props): JSX.Element {
  const { recipe = "auto", budget } = options;
  return (
    <fieldset class="presets">
      <legend>Size</legend>
      {PRESETS.map(({ name, title, note }) => (
        <label key={name}>
          <input
            type="radio"
            name="preset"
            checked={recipe === name && !budget}
            onChange={() => onChange({ recipe: name, budget: undefined })}
          />
          <span>
            <strong>{title}</strong>
            <small>{note}</small>
          </span>
        </label>
      ))}
    </fieldset>
  );
}

interface BudgetProps extends Props {
  smallestBytes: number;
  largestBytes: number;
  /** The size that the options would give, once it is known. */
  plannedBytes: number | undefined;
}

export function BudgetSlider(props: BudgetProps): JSX.Element {
  const { options, smallestBytes, largestBytes, plannedBytes, onChange } = props;
  const step = 10 ** Math.floor(Math.log10(largestBytes) - STEP_DIGITS);
  const lowest = MARGIN_FACTOR * smallestBytes + MARGIN_BYTES;
  const value = options.budget ?? plannedBytes;
  const slide = (budget: number): void => {
    // A budget takes the place of a preset, but applies on top of the user's own recipe.
    const recipe = isCustom(options.recipe) ? options.recipe : "auto";
    onChange({ budget, recipe });
  };
  return (
    <label>
      <span>Or at most {size(Number(value ?? smallestBytes))}</span>
      <input
        type="range"
        min={step * Math.ceil(lowest / step)}
        max={largestBytes}
        step={step}
        value={value}
        aria-valuetext={size(Number(value ?? 0))}
        onInput={(event) => slide(event.currentTarget.valueAsNumber)}
      />
    </label>
  );
}
