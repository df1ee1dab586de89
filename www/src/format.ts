// Figures and names, as people read them.

import type { DeviceInfo } from "hexquant";

export function size(bytes: number): string {
  if (bytes < 1e6) return `${(bytes / 1e3).toFixed(0)} kB`;
  return bytes < 1e9 ? `${(bytes / 1e6).toFixed(1)} MB` : `${(bytes / 1e9).toFixed(2)} GB`;
}

export function duration(seconds: number): string {
  if (seconds < 90) return `${Math.max(5, 5 * Math.round(seconds / 5))} s`;
  return seconds < 5400 ? `${Math.round(seconds / 60)} min` : `${(seconds / 3600).toFixed(1)} h`;
}

export const percent = (share: number): string => `${(100 * share).toFixed(1)}%`;

export function deviceName({ backend, software, name }: DeviceInfo): string {
  if (backend === "cpu") return "the CPU, with WebAssembly SIMD";
  return `WebGPU${software ? ", with a software adapter" : name === "WebGPU" ? "" : ` (${name})`}`;
}

/** The name goes into a shell command, so it keeps only characters that mean nothing there. */
export function fileName(model: string): string {
  const withoutPage = model.replace(/(\.co\/[^/]+\/[^/?#]+).*/, "$1");
  return `${
    withoutPage
      .replace(/^.*\//, "")
      .replace(/[^\w.-]+/g, "_")
      .replace(/^[.-]+/, "") || "model"
  }.hexq`;
}
