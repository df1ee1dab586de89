// What an expert may change: the recipe itself, the calibration data and the device.

import type { Plan, QuantizeOptions } from "hexquant";
import type { JSX } from "preact";
import { useEffect, useRef, useState } from "preact/hooks";
import { type Chosen, useDrop } from "./drop.js";
import type { Editor } from "./editor.js";
import { FormatMap } from "./format-map.js";
import { Select } from "./parts.js";

const DEVICES = { auto: "The best available", gpu: "WebGPU", cpu: "The CPU" };
const BLENDS = { blend: "The built-in chat", only: "Nothing, as other tools do" };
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

export const isInRecipe = (error: string): boolean => error.startsWith("recipe:");

function RecipeEditor({ options, error, onChange }: Omit<Props, "plan">): JSX.Element {
  const recipe = String(options.recipe ?? "auto");
  const text =
    recipe.includes("=") || recipe.includes("\n") ? recipe : `extends = "${recipe}"\n${HINT}`;
  const [parent, [editor, setEditor]] = [useRef<HTMLDivElement>(null), useState<Editor>()];
  useEffect(() => {
    // A line end keeps even an emptied file from passing for a preset's name.
    const edited = (changed: string): void =>
      onChange({ recipe: changed.includes("\n") ? changed : `${changed}\n` });
    const made = import("./editor.js").then(({ createEditor }) =>
      createEditor(parent.current, edited),
    );
    void made.then(setEditor);
    return () => void made.then((own) => own.destroy());
  }, []);
  useEffect(() => editor?.show(text, error), [editor, text, error]);
  return <div class="editor" ref={parent} />;
}

export function Expert(props: Props): JSX.Element {
  const { options, plan, error, onChange } = props;
  const [open, setOpen] = useState(String(options.recipe).includes("="));
  const kinds = plan?.codec
    ? [".wav", ".flac", ".mp3", ".ogg"]
    : [".txt", ".text", ".md", ".markdown", ".jsonl", ".ndjson", ".json"];
  const calibrateOn = ({ source }: Chosen): void => {
    const files =
      typeof source === "string"
        ? []
        : source.filter(({ name }) => kinds.some((kind) => name.toLowerCase().endsWith(kind)));
    // A model's folder holds text files too, such as merges.txt.
    if (files.length === 0 || files.length < source.length) return;
    onChange({ calibration: files });
    setOpen(true);
  };
  useDrop((dropped) => void dropped.then(calibrateOn, () => undefined));
  const count = (
    label: string,
    key: "windows" | "windowLength",
    placeholder: string,
  ): JSX.Element => (
    <label>
      {label}
      <input
        type="number"
        min={1}
        placeholder={placeholder}
        value={options[key] ?? ""}
        onInput={(event) => onChange({ [key]: event.currentTarget.valueAsNumber || undefined })}
      />
    </label>
  );
  const given = [...((options.calibration as File[] | undefined) ?? [])]
    .map(({ name }) => name)
    .join(", ");
  return (
    <details open={open} onToggle={(event) => setOpen(event.currentTarget.open)}>
      <summary>Recipe, calibration and device</summary>
      {open && <RecipeEditor {...props} />}
      {error && isInRecipe(error) && (
        <p role="alert" class="notice bad">
          {error.replace(/^recipe:(\d+)/, "Line $1 of the recipe")}
        </p>
      )}
      {open && plan && <FormatMap tensors={plan.tensors} />}
      <div class="fields">
        <label>
          <span>
            Your own calibration {plan?.codec ? "audio" : "text"}
            {given ? `: ${given}` : ", chosen or dropped"}
          </span>
          <input
            type="file"
            multiple
            accept={kinds.join(",")}
            onChange={({ currentTarget: { files } }) =>
              onChange({
                calibration: files?.length ? [...files] : undefined,
                calibrationOnly: false,
              })
            }
          />
        </label>
        {given && !plan?.codec && (
          <Select
            label="Beside your text"
            value={options.calibrationOnly ? "only" : "blend"}
            options={BLENDS}
            onChange={(blend) => onChange({ calibrationOnly: blend === "only" })}
          />
        )}
        <Select
          label="Compute on"
          value={options.device ?? "auto"}
          options={DEVICES}
          onChange={(device) => onChange({ device })}
        />
        {count("Calibration windows", "windows", "By effort")}
        {count("Window length", "windowLength", plan?.codec ? "160 frames" : "512 tokens")}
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
