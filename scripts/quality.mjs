// Reproduces the table in docs/quality.md, on one thread, and fails if a row misses its target.
// usage: node scripts/quality.mjs MODEL CALIBRATION_TEXT EVALUATION_TEXT OUT_DIR [ROW...]

import { execFileSync } from "node:child_process";
import { mkdirSync } from "node:fs";
import { join } from "node:path";
import { target } from "./steps.mjs";

// The most KL that each may have on SmolLM2-135M-Instruct with WikiText-2.
const ROWS = {
  budget: [0.043, "--budget 91.7MB"],
  max: [0.036, "--budget 91.7MB --effort max --windows 32"],
  fast: [0.075, "--budget 91.7MB --effort fast"],
  block: [0.058, "--recipe 16a4w-block"],
  channel: [0.09, "--recipe 16a4w"],
  int8: [0.003, "--recipe 16a8w --kv int16"],
};

const [model, calibration, evaluation, folder, ...chosen] = process.argv.slice(2);
const command = process.env.HEXQUANT ?? join(target, "release/hexquant");
const hexquant = (...args) =>
  JSON.parse(execFileSync(command, [...args, "--device", "cpu", "--threads", "1", "--json"]));

mkdirSync(folder, { recursive: true });
for (const row of chosen.length > 0 ? chosen : Object.keys(ROWS)) {
  const [[limit, options], file, start] = [
    ROWS[row],
    join(folder, `${row}.hexq`),
    performance.now(),
  ];
  const made = hexquant(
    "quantize",
    model,
    "-o",
    file,
    "--calib",
    calibration,
    "--calib-only",
    "--no-report",
    ...options.split(" "),
  );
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
  console.log(`| ${cells.join(" | ")} |${kl > limit ? ` misses ${limit}` : ""}`);
  if (kl > limit) process.exitCode = 1;
}
