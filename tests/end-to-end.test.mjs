import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { join } from "node:path";
import { test } from "node:test";
import { target } from "../scripts/steps.mjs";
import { modelFolder } from "../scripts/test-setup.mjs";
import { configure, download, drop, finish, openPage, scratch, writeRecipe } from "./page.mjs";

const hexquant = (...args) =>
  execFileSync(join(target, "checks/hexquant"), args, { encoding: "utf8" });

test("SmolLM2-135M, quantized on WebGPU in the page, answers on the HTP emulator", async (t) => {
  const { page, elsewhere } = await openPage(t, { webgpu: true });
  await drop(page, modelFolder);
  await configure(page, {
    "Compute on": "gpu",
    Effort: "fast",
    "Calibration windows": 1,
    "Window length": 128,
  });
  await writeRecipe(page, 'extends = "16a4w-block"');
  await finish(page);
  const dispatches = /on WebGPU.* in ([\d,]+) shader dispatches/.exec(
    await page.textContent("main"),
  )[1];
  assert.ok(Number(dispatches.replaceAll(",", "")) > 10_000, dispatches);
  assert.deepEqual(elsewhere, []);

  const file = await download(page, "smollm2.hexq");
  const { provenance, report } = JSON.parse(hexquant("inspect", file, "--json"));
  t.diagnostic(`KL ${report.kl} after ${dispatches} dispatches`);
  assert.equal(provenance.device.backend, "gpu");
  // It scores 0.098 at these settings, and may be 15% worse.
  assert.ok(report.kl < 0.113, `KL ${report.kl}`);
  assert.ok((await page.textContent(".figures")).includes(report.kl.toFixed(3)));

  hexquant(
    "compile",
    file,
    "--soc",
    "SM8650",
    "--emulator",
    "--context",
    "64",
    "-o",
    join(scratch, "compiled"),
  );
  assert.match(
    hexquant(
      "run",
      join(scratch, "compiled"),
      "--max-tokens",
      "10",
      "--prompt",
      "What is the capital of France?",
    ),
    /Paris/,
  );
});
