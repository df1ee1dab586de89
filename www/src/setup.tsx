// The second state: what was recognized, how large to make it, and what that will take.

import {
  checkDevice,
  type Device,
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
import { type Task, useTask } from "./hooks.js";
import { Alert, type Figure, Figures, Select } from "./parts.js";
import { BudgetSlider, LARGEST_PRESET, Presets, SMALLEST_RECIPE } from "./size.js";

const EFFORTS = { fast: "Fast", standard: "Standard", max: "Maximum" };
/** The share of a run that its matrix products take. */
const EFFICIENCY = 0.7;
/** A plan waits this long after a change, so that typing or sliding does not start many. */
const PLAN_DELAY_MILLISECONDS = 200;

interface Props {
  chosen: Chosen;
  onStart(options: QuantizeOptions): void;
  onBack(): void;
}

/** The plans at the two ends of the range of sizes. */
interface Limits {
  smallest: Plan;
  largest: Plan;
}

async function planLimits({ source, hub }: Chosen, signal: AbortSignal): Promise<Limits> {
  const [smallest, largest] = await Promise.all([
    plan(source, { recipe: SMALLEST_RECIPE, ...hub, signal }),
    plan(source, { recipe: LARGEST_PRESET, ...hub, signal }),
  ]);
  return { smallest, largest };
}

/** Plans again whenever an option that bears on the plan changes. */
function useForecast({ source, hub }: Chosen, options: QuantizeOptions): Task<Plan> {
  const { recipe = "auto", effort = "standard", budget, windows, windowLength, rotation } = options;
  const settings = { recipe, budget, effort, windows, windowLength, rotation };
  return useTask(
    (signal) => plan(source, { ...settings, ...hub, signal }),
    [source, ...Object.values(settings)],
    PLAN_DELAY_MILLISECONDS,
  );
}

function countWeights({ tensors }: Plan): string {
  let weights = 0;
  for (const { shape } of tensors) {
    const [rows, columns] = shape;
    weights += rows * columns;
  }
  if (weights < 1e7) return `${(weights / 1e6).toFixed(1)} million`;
  if (weights < 1e9) return `${(weights / 1e6).toFixed(0)} million`;
  return `${(weights / 1e9).toFixed(1)} billion`;
}

function describeModel(planned: Plan): string {
  const { model } = planned;
  const weights = countWeights(planned);
  if (model.family === "mimi") {
    return `The Mimi audio codec, with ${weights} weights and ${model["num_quantizers"]} codebooks.`;
  }
  // Two families have more than their name in their `model_type`.
  const name = String(model["architecture"]).replace(/_text$|moehybrid$/, "");
  const family = name.replace(/^./, (first) => first.toUpperCase());
  return `A ${family} language model, with ${weights} weights in ${model["num_hidden_layers"]} layers.`;
}

function describeDevice({ device, adapter, failed }: DeviceCheck, choice: Device): string {
  if (failed.length > 0) {
    return `This GPU computes wrongly (${failed.join(", ")}), so the work will be done on the CPU, with WebAssembly SIMD.`;
  }
  const where = `work will be done on ${deviceName(device)}.`;
  if (device.backend === "gpu") return `The ${where} Its kernels agree with the CPU’s.`;
  if (choice === "cpu") return `As chosen, the ${where}`;
  if (adapter) return `WebGPU has only a software adapter here, which is slow, so the ${where}`;
  return `This browser has no WebGPU, so the ${where}`;
}

function expectedTime(planned: Plan, check: DeviceCheck | undefined): string {
  if (!check) return "…";
  const flopsPerSecond = check.gflops * 1e9 * EFFICIENCY;
  return duration(planned.quantize_flops / flopsPerSecond);
}

/** A codec makes no tokens, and so has no such figure. */
function speedOf({ estimated_step_ms: stepMs }: Plan): Figure[] {
  if (stepMs === null) return [];
  const value = `${(1000 / stepMs).toFixed(0)} tokens/s`;
  return [{ label: "Speed", value, note: "a rough estimate, for a QCS9100" }];
}

function costsOf(planned: Plan, check: DeviceCheck | undefined): Figure[] {
  const atMost = planned.budget ? "≤ " : "";
  const bits = planned.bits_per_weight.toFixed(2);
  return [
    { label: "File", value: size(planned.file_bytes), note: `${atMost}${bits} bits a weight` },
    ...speedOf(planned),
    { label: "Time", value: expectedTime(planned, check), note: "roughly" },
    { label: "Memory", value: size(planned.quantize_memory_bytes), note: "while it works" },
    { label: "Storage", value: size(planned.quantize_disk_bytes), note: "while it works" },
  ];
}

interface HeadingProps {
  name: string;
  limits: Task<Limits>;
  onBack(): void;
}

function Heading({ name, limits, onBack }: HeadingProps): JSX.Element {
  const isReading = !limits.value && !limits.error;
  return (
    <div class="row">
      <div class="grow">
        <h2 tabIndex={-1}>{name}</h2>
        {isReading && <p role="status">Reading the model…</p>}
        {limits.value && <p>{describeModel(limits.value.smallest)}</p>}
      </div>
      <button class="button small" onClick={onBack}>
        Choose another
      </button>
    </div>
  );
}

function DeviceNote({ check, choice }: { check: Task<DeviceCheck>; choice: Device }): JSX.Element {
  if (check.error) return <Alert message={check.error} />;
  const current = check.pending ? undefined : check.value;
  return (
    <p role="status" class="notice">
      {current ? describeDevice(current, choice) : "Checking this machine…"}
    </p>
  );
}

export function Setup({ chosen, onStart, onBack }: Props): JSX.Element {
  const [options, setOptions] = useState<QuantizeOptions>(chosen.options ?? {});
  const change = (changes: QuantizeOptions): void => {
    setOptions((earlier) => ({ ...earlier, ...changes }));
  };
  const { effort = "standard", device = "auto" } = options;

  const limits = useTask((signal) => planLimits(chosen, signal), [chosen.source]);
  const forecast = useForecast(chosen, options);
  const check = useTask((signal) => checkDevice({ device, signal }), [device]);

  // A run resumes only with the options that it had, so the form starts from those.
  const runs = useTask(storedRuns, []).value ?? [];
  const unfinished = runs.find((run) => run.model === chosen.name && !run.artifact);
  useEffect(() => {
    if (unfinished && !chosen.options) setOptions(unfinished.options);
  }, [unfinished?.id]);

  const heading = <Heading name={chosen.name} limits={limits} onBack={onBack} />;
  if (!limits.value) {
    return (
      <section>
        {heading}
        <Alert message={limits.error} />
      </section>
    );
  }

  const canStart = [forecast, check].every((task) => !task.pending && !task.error);
  const start = (): void => {
    const isGpuFaulty = Boolean(check.value?.failed.length);
    onStart(isGpuFaulty ? { ...options, device: "cpu" } : options);
  };
  return (
    <section>
      {heading}
      <div class="card">
        <Presets options={options} onChange={change} />
        <div class="fields">
          <BudgetSlider
            options={options}
            smallestBytes={limits.value.smallest.file_bytes}
            largestBytes={limits.value.largest.file_bytes}
            plannedBytes={forecast.value?.file_bytes}
            onChange={change}
          />
          <Select
            label="Effort"
            value={effort}
            options={EFFORTS}
            onChange={(value) => change({ effort: value })}
          />
        </div>
        <Expert options={options} plan={forecast.value} error={forecast.error} onChange={change} />
      </div>
      {forecast.value && <Figures figures={costsOf(forecast.value, check.value)} />}
      {forecast.error && !isInRecipe(forecast.error) && <Alert message={forecast.error} />}
      <DeviceNote check={check} choice={device} />
      <div class="row">
        <button class="button primary" disabled={!canStart} onClick={start}>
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
