// Reproduces the table in docs/quality.md, on one thread, and fails if a row misses its target.
// usage: node scripts/quality.mjs MODEL CALIBRATION_TEXT EVALUATION_TEXT OUT_DIR [ROW...]

import { execFileSync } from "node:child_process";
import { mkdirSync } from "node:fs";
import { join } from "node:path";
import { target } from "./steps.mjs";

// Each `maxKl` is a target for SmolLM2-135M-Instruct with WikiText-2.
const ROWS = {
  budget: { maxKl: 0.043, options: "--budget 91.7MB" },
  max: { maxKl: 0.036, options: "--budget 91.7MB --effort max --windows 32" },
  fast: { maxKl: 0.075, options: "--budget 91.7MB --effort fast" },
  block: { maxKl: 0.058, options: "--recipe 16a4w-block" },
  channel: { maxKl: 0.09, options: "--recipe 16a4w" },
  int8: { maxKl: 0.003, options: "--recipe 16a8w --kv int16" },
};

const [model, calibration, evaluation, folder, ...chosenRows] = process.argv.slice(2);
const command = process.env.HEXQUANT ?? join(target, "release/hexquant");

function hexquant(...args) {
  const printed = execFileSync(command, [...args, "--device", "cpu", "--threads", "1", "--json"]);
  return JSON.parse(printed);
}

function measure(name) {
  const { maxKl, options } = ROWS[name];
  const file = join(folder, `${name}.hexq`);
  const flags = ["--calib", calibration, "--calib-only", "--no-report", ...options.split(" ")];
  const start = performance.now();
  const made = hexquant("quantize", model, "-o", file, ...flags);
  const seconds = (performance.now() - start) / 1000;
  const { kl, ppl, top1 } = hexquant("eval", file, "--reference", model, "--data", evaluation);

  const cells = [
    options,
    (made.file_bytes / 1e6).toFixed(1),
    kl.toFixed(4),
    ppl.toFixed(2),
    `${(100 * top1).toFixed(1)}%`,
    seconds.toFixed(0),
  ];
  const isMissed = kl > maxKl;
  const remark = isMissed ? ` misses ${maxKl}` : "";
  console.log(`| ${cells.join(" | ")} |${remark}`);
  if (isMissed) process.exitCode = 1;
}

mkdirSync(folder, { recursive: true });
const rows = chosenRows.length > 0 ? chosenRows : Object.keys(ROWS);
for (const name of rows) measure(name);
