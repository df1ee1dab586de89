// The second state: what was recognized, how large to make it, and what that will take.

import {
  checkDevice,
  type DeviceCheck,
  type Plan,
  plan,
  type QuantizeOptions,
  storedRuns,
} from "hexquant";
import type { JSX } from "preact";
import { useEffect, useState } from "preact/hooks";
import type { Chosen } from "./drop.js";
import { Expert, isInRecipe } from "./expert.js";
import { deviceName, duration, size } from "./format.js";
import { Figures, Select, useTask } from "./parts.js";

const PRESETS = [
  ["auto", "Balanced", "About 4.5 bits a weight"],
  ["16a4w", "Smallest", "4 bits, with more error"],
  ["16a8w", "Most faithful", "8 bits, and larger"],
] as const;
const EFFORTS = { fast: "Fast", standard: "Standard", max: "Maximum" };
/** The share of a run that its matrix products take. */
const EFFICIENCY = 0.7;

interface Props {
  chosen: Chosen;
  onStart(options: QuantizeOptions): void;
  onBack(): void;
}

function describe({ model, tensors }: Plan): string {
  const millions = tensors.reduce(
    (total, { shape: [rows, columns] }) => total + (rows * columns) / 1e6,
    0,
  );
  const weights =
    millions < 1000
      ? `${millions.toFixed(millions < 10 ? 1 : 0)} million`
      : `${(millions / 1000).toFixed(1)} billion`;
  if (model.family === "mimi")
    return `The Mimi audio codec, with ${weights} weights and ${model["num_quantizers"]} codebooks.`;
  const family = String(model["architecture"]).replace(/^./, (first) => first.toUpperCase());
  return `A ${family} language model, with ${weights} weights in ${model["num_hidden_layers"]} layers.`;
}

function deviceNote({ device, adapter, failed }: DeviceCheck, chosen: string): string {
  if (failed.length > 0)
    return `This GPU computes wrongly (${failed.join(", ")}), so the work will be done on the CPU, with WebAssembly SIMD.`;
  if (device.backend === "gpu")
    return `The work will be done on ${deviceName(device)}. Its kernels agree with the CPU’s.`;
  const reason =
    chosen === "cpu"
      ? "As chosen,"
      : adapter
        ? "WebGPU has only a software adapter here, which is slow, so"
        : "This browser has no WebGPU, so";
  return `${reason} the work will be done on ${deviceName(device)}.`;
}

export function Setup({ chosen, onStart, onBack }: Props): JSX.Element {
  const [options, setOptions] = useState<QuantizeOptions>(chosen.options ?? {});
  const change = (changes: QuantizeOptions): void =>
    setOptions((earlier) => ({ ...earlier, ...changes }));
  const {
    recipe = "auto",
    budget,
    effort = "standard",
    windows,
    windowLength,
    rotation,
    device = "auto",
  } = options;
  const planned = (settings: QuantizeOptions, signal: AbortSignal): Promise<Plan> =>
    plan(chosen.source, { ...settings, ...chosen.hub, signal });

  const limits = useTask(
    (signal) =>
      Promise.all(["16a4w", "16a8w"].map((preset) => planned({ recipe: preset }, signal))),
    [chosen.source],
  );
  const forecast = useTask(
    (signal) => planned({ recipe, budget, effort, windows, windowLength, rotation }, signal),
    [chosen.source, recipe, budget, effort, windows, windowLength, rotation],
    200,
  );
  const check = useTask((signal) => checkDevice({ device, signal }), [device]);
  const unfinished = useTask(storedRuns, []).value?.find(
    (run) => run.model === chosen.name && !run.artifact,
  );
  useEffect(
    () => void (unfinished && !chosen.options && setOptions(unfinished.options)),
    [unfinished?.id],
  );

  const [smallest, largest] = limits.value ?? [];
  const heading = (
    <div class="row">
      <div class="grow">
        <h2 tabIndex={-1}>{chosen.name}</h2>
        {smallest ? (
          <p>{describe(smallest)}</p>
        ) : (
          !limits.error && <p role="status">Reading the model…</p>
        )}
      </div>
      <button class="button small" onClick={onBack}>
        Choose another
      </button>
    </div>
  );
  if (!smallest || !largest)
    return (
      <section>
        {heading}
        {limits.error && (
          <p role="alert" class="notice bad">
            {limits.error}
          </p>
        )}
      </section>
    );

  const current = forecast.value;
  const step = 10 ** Math.floor(Math.log10(largest.file_bytes) - 2.5);
  return (
    <section>
      {heading}
      <div class="card">
        <fieldset class="presets">
          <legend>Size</legend>
          {PRESETS.map(([name, title, note]) => (
            <label key={name}>
              <input
                type="radio"
                name="preset"
                checked={recipe === name && !budget}
                onChange={() => change({ recipe: name, budget: undefined })}
              />
              <span>
                <strong>{title}</strong>
                <small>{note}</small>
              </span>
            </label>
          ))}
        </fieldset>
        <div class="fields">
          <label>
            <span>
              Or at most {size(Number(budget ?? current?.file_bytes ?? smallest.file_bytes))}
            </span>
            <input
              type="range"
              min={step * Math.ceil((1.005 * smallest.file_bytes + 2000) / step)}
              max={largest.file_bytes}
              step={step}
              value={budget ?? current?.file_bytes}
              aria-valuetext={size(Number(budget ?? current?.file_bytes ?? 0))}
              onInput={(event) =>
                change({
                  budget: event.currentTarget.valueAsNumber,
                  recipe: String(recipe).includes("=") ? recipe : "auto",
                })
              }
            />
          </label>
          <Select
            label="Effort"
            value={effort}
            options={EFFORTS}
            onChange={(value) => change({ effort: value })}
          />
        </div>
        <Expert options={options} plan={current} error={forecast.error} onChange={change} />
      </div>
      {current && (
        <Figures
          figures={[
            [
              "File",
              size(current.file_bytes),
              `${current.budget ? "≤ " : ""}${current.bits_per_weight.toFixed(2)} bits a weight`,
            ],
            [
              "Time",
              check.value
                ? duration(current.quantize_flops / (check.value.gflops * 1e9 * EFFICIENCY))
                : "…",
              "roughly",
            ],
            ["Memory", size(current.quantize_memory_bytes), "while it works"],
            ["Storage", size(current.quantize_disk_bytes), "while it works"],
          ]}
        />
      )}
      {forecast.error && !isInRecipe(forecast.error) && (
        <p role="alert" class="notice bad">
          {forecast.error}
        </p>
      )}
      {check.error ? (
        <p role="alert" class="notice bad">
          {check.error}
        </p>
      ) : (
        <p role="status" class="notice">
          {check.value && !check.pending
            ? deviceNote(check.value, device)
            : "Checking this machine…"}
        </p>
      )}
      <div class="row">
        <button
          class="button primary"
          disabled={Boolean(forecast.pending || forecast.error || check.pending || check.error)}
          onClick={() =>
            onStart(check.value?.failed.length ? { ...options, device: "cpu" } : options)
          }
        >
          {unfinished ? "Resume" : "Quantize"}
        </button>
        {unfinished && (
          <span class="faint">
            With the same options and files, it goes on from where it stopped.
          </span>
        )}
      </div>
    </section>
  );
}
