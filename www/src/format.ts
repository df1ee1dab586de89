// Figures and names, as people read them.

import type { DeviceInfo } from "hexquant";

const MINUTE = 60;
const HOUR = 60 * MINUTE;
/** Every duration is an estimate, so a short one is rounded to this many seconds. */
const SECONDS_STEP = 5;

export function size(bytes: number): string {
  if (bytes < 1e6) return `${(bytes / 1e3).toFixed(0)} kB`;
  if (bytes < 1e9) return `${(bytes / 1e6).toFixed(1)} MB`;
  return `${(bytes / 1e9).toFixed(2)} GB`;
}

export function duration(seconds: number): string {
  if (seconds < 1.5 * MINUTE) {
    const steps = Math.max(1, Math.round(seconds / SECONDS_STEP));
    return `${steps * SECONDS_STEP} s`;
  }
  if (seconds < 1.5 * HOUR) return `${Math.round(seconds / MINUTE)} min`;
  return `${(seconds / HOUR).toFixed(1)} h`;
}

export function percent(share: number): string {
  return `${(100 * share).toFixed(1)}%`;
}

export function deviceName({ backend, software, name }: DeviceInfo): string {
  if (backend === "cpu") return "the CPU, with WebAssembly SIMD";
  if (software) return "WebGPU, with a software adapter";
  // An adapter that does not say what it is gets the name "WebGPU".
  return name === "WebGPU" ? name : `WebGPU (${name})`;
}

/** The name goes into a shell command, so it keeps only characters that mean nothing there. */
export function fileName(model: string): string {
  // A Hub address may go on after the model's id, as with `/tree/main`.
  const upToId = model.replace(/(\.co\/[^/]+\/[^/?#]+).*/, "$1");
  const lastPart = upToId.replace(/^.*\//, "");
  const plain = lastPart.replace(/[^\w.-]+/g, "_");
  // A leading dot would hide the file, and a leading dash would make it an option.
  const stem = plain.replace(/^[.-]+/, "");
  return `${stem || "model"}.hexq`;
}

export function messageOf(thrown: unknown): string {
  return (thrown as Error).message;
}
