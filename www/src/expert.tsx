// What an expert may change: the recipe itself, the calibration data and the device.

import type { Plan, QuantizeOptions } from "hexquant";
import type { JSX } from "preact";
import { useEffect, useRef, useState } from "preact/hooks";
import { type Chosen, filesOf, useDrop } from "./drop.js";
import { FormatMap } from "./format-map.js";
import { useWidget } from "./hooks.js";
import { Alert, Select } from "./parts.js";

const DEVICES = { auto: "The best available", gpu: "WebGPU", cpu: "The CPU" };
const BLENDS = { blend: "The built-in chat", only: "Nothing, as other tools do" };
export const AUDIO_EXTENSIONS = [".wav", ".flac", ".mp3", ".ogg"];
const TEXT_EXTENSIONS = [".txt", ".text", ".md", ".markdown", ".jsonl", ".ndjson", ".json"];
const HINT = `
# A rule gives some tensors another format. For example:
# [[rule]]
# path = "v_proj"
# type = "16a8w"
`;

interface Props {
  options: QuantizeOptions;
  plan: Plan | undefined;
  error: string | undefined;
  onChange(changes: QuantizeOptions): void;
}

export function isInRecipe(error: string): boolean {
  return error.startsWith("recipe:");
}

/** Whether a recipe has settings that the user wrote, rather than being a preset's name. */
export function isCustom(recipe: QuantizeOptions["recipe"]): boolean {
  return String(recipe).includes("=");
}

/** A preset is shown as a recipe that extends it. */
function recipeText({ recipe = "auto" }: QuantizeOptions): string {
  const text = String(recipe);
  if (isCustom(recipe) || text.includes("\n")) return text;
  return `extends = "${text}"\n${HINT}`;
}

function calibrationExtensions(plan: Plan | undefined): string[] {
  return plan?.codec ? AUDIO_EXTENSIONS : TEXT_EXTENSIONS;
}

function RecipeEditor({ options, error, onChange }: Props): JSX.Element {
  const onEdit = (edited: string): void => {
    // A line end keeps even an emptied file from passing for a preset's name.
    onChange({ recipe: edited.includes("\n") ? edited : `${edited}\n` });
  };
  const parent = useRef<HTMLDivElement>(null);
  const editor = useWidget(parent, async (element) => {
    const { createEditor } = await import("./editor.js");
    return createEditor(element, onEdit);
  });
  const text = recipeText(options);
  useEffect(() => editor?.show(text, error), [editor, text, error]);
  return <div class="editor" ref={parent} />;
}

function CalibrationFields({ options, plan, onChange }: Props): JSX.Element {
  const files = (options.calibration as File[] | undefined) ?? [];
  const names = files.map(({ name }) => name).join(", ");
  const pick = ({ currentTarget: input }: { currentTarget: HTMLInputElement }): void => {
    const calibration = input.files?.length ? [...input.files] : undefined;
    onChange({ calibration, calibrationOnly: false });
  };
  return (
    <>
      <label>
        <span>
          Your own calibration {plan?.codec ? "audio" : "text"}
          {names ? `: ${names}` : ", chosen or dropped"}
        </span>
        <input
          type="file"
          multiple
          accept={calibrationExtensions(plan).join(",")}
          onChange={pick}
        />
      </label>
      {names && !plan?.codec && (
        <Select
          label="Beside your text"
          value={options.calibrationOnly ? "only" : "blend"}
          options={BLENDS}
          onChange={(blend) => onChange({ calibrationOnly: blend === "only" })}
        />
      )}
    </>
  );
}

interface CountProps {
  label: string;
  placeholder: string;
  /** An empty field is undefined. */
  value: number | undefined;
  onChange(value: number | undefined): void;
}

function Count({ label, placeholder, value, onChange }: CountProps): JSX.Element {
  return (
    <label>
      {label}
      <input
        type="number"
        min={1}
        placeholder={placeholder}
        value={value ?? ""}
        onInput={(event) => onChange(event.currentTarget.valueAsNumber || undefined)}
      />
    </label>
  );
}

export function Expert(props: Props): JSX.Element {
  const { options, plan, error, onChange } = props;
  const [open, setOpen] = useState(isCustom(options.recipe));

  const isCalibrationData = ({ name }: File): boolean =>
    calibrationExtensions(plan).some((extension) => name.toLowerCase().endsWith(extension));
  const calibrateOn = (dropped: Chosen): void => {
    const files = filesOf(dropped);
    // All must be data, since a model's folder holds text files too, such as merges.txt.
    if (files.length === 0 || !files.every(isCalibrationData)) return;
    onChange({ calibration: files });
    setOpen(true);
  };
  useDrop((dropping) => dropping.then(calibrateOn, () => undefined));

  return (
    <details open={open} onToggle={(event) => setOpen(event.currentTarget.open)}>
      <summary>Recipe, calibration and device</summary>
      {open && <RecipeEditor {...props} />}
      {error && isInRecipe(error) && (
        <Alert message={error.replace(/^recipe:(\d+)/, "Line $1 of the recipe")} />
      )}
      {open && plan && <FormatMap tensors={plan.tensors} />}
      <div class="fields">
        <CalibrationFields {...props} />
        <Select
          label="Compute on"
          value={options.device ?? "auto"}
          options={DEVICES}
          onChange={(device) => onChange({ device })}
        />
        <Count
          label="Calibration windows"
          placeholder="By effort"
          value={options.windows}
          onChange={(windows) => onChange({ windows })}
        />
        <Count
          label="Window length"
          placeholder={plan?.codec ? "160 frames" : "512 tokens"}
          value={options.windowLength}
          onChange={(windowLength) => onChange({ windowLength })}
        />
        {!plan?.codec && (
          <label>
            A SpinQuant rotation
            <input
              type="file"
              accept=".bin"
              onChange={(event) => onChange({ rotation: event.currentTarget.files?.[0] })}
            />
          </label>
        )}
      </div>
    </details>
  );
}
