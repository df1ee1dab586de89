import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { cpSync, mkdtempSync, rmSync, truncateSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { after, test } from "node:test";
import { preview } from "vite";
import { root, target } from "../scripts/steps.mjs";
import { modelFolder } from "../scripts/test-setup.mjs";
import { launch, tinyModel } from "./browser.mjs";

const scratch = mkdtempSync(join(tmpdir(), "hexquant-"));
const server = await preview({ root: join(root, "www"), preview: { host: "127.0.0.1", port: 0 } });
const address = server.resolvedUrls.local[0];
after(async () => {
  await server.close();
  rmSync(scratch, { recursive: true });
});

const hexquant = (...args) => execFileSync(join(target, "release/hexquant"), args, { encoding: "utf8" });

async function openPage(t, { webgpu, ...fields }) {
  const browser = await launch({ webgpu });
  t.after(() => browser.close());
  const page = await browser.newPage();
  await page.goto(address);
  await page.getByText("More options").click();
  for (const [name, value] of Object.entries(fields)) {
    const field = page.locator(`[name=${name}]`);
    await (typeof value === "number" ? field.fill(String(value)) : field.selectOption(value));
  }
  return page;
}

/** Drags a folder from the desktop onto the page. */
async function drop(page, folder) {
  const input = await page.context().newCDPSession(page);
  for (const type of ["dragEnter", "dragOver", "drop"]) {
    await input.send("Input.dispatchDragEvent", { type, x: 400, y: 300, data: { items: [], files: [folder], dragOperationsMask: 1 } });
  }
}

async function finish(page) {
  await page.locator("#result:visible, #error:visible").waitFor({ timeout: 900_000 });
  assert.equal(await page.textContent("#error"), "");
}

test("SmolLM2-135M, quantized on WebGPU in the page, answers on the HTP emulator", async (t) => {
  const page = await openPage(t, { webgpu: true, device: "gpu", recipe: "16a4w-block", effort: "fast", windows: 1, windowLength: 128 });
  const elsewhere = [];
  page.context().on("request", (request) => /^(blob:|data:)/.test(request.url()) || request.url().startsWith(address) || elsewhere.push(request.url()));
  await drop(page, modelFolder);
  await finish(page);
  const dispatches = /on WebGPU.* in ([\d,]+) shader dispatches/.exec(await page.textContent("#method"))[1];
  assert.ok(Number(dispatches.replaceAll(",", "")) > 10_000, dispatches);
  assert.deepEqual(elsewhere, []);

  const file = join(scratch, "smollm2.hexq");
  const [download] = await Promise.all([page.waitForEvent("download"), page.click("#download")]);
  await download.saveAs(file);
  const { provenance, report } = JSON.parse(hexquant("inspect", file, "--json"));
  t.diagnostic(`KL ${report.kl} after ${dispatches} dispatches`);
  assert.equal(provenance.device.backend, "gpu");
  assert.ok(report.kl < 0.25, `KL ${report.kl}`);
  assert.ok((await page.textContent("#figures")).includes(report.kl.toFixed(3)));

  hexquant("setup");
  assert.match(hexquant("run", file, "--device", "htp", "--max-tokens", "10", "--prompt", "What is the capital of France?"), /Paris/);
});

test("without WebGPU, the page explains a bad file and then quantizes on the CPU", async (t) => {
  const page = await openPage(t, { webgpu: false, windows: 4, windowLength: 64 });
  const folder = join(scratch, "<b>tiny; rm");
  cpSync(tinyModel, folder, { recursive: true });
  truncateSync(join(folder, "model.safetensors"), 100_000);
  await page.setInputFiles("#folder", folder);
  assert.match(await page.locator("#error:visible").textContent(), /model\.safetensors.*truncated/);
  assert.ok(await page.isHidden("#download"));

  cpSync(tinyModel, folder, { recursive: true });
  await page.setInputFiles("#folder", folder);
  await page.locator("#error").waitFor({ state: "hidden" });
  await finish(page);
  assert.match(await page.textContent("#method"), /on the CPU/);
  assert.match(await page.textContent("#commands"), /hexquant run _b_tiny_rm\.hexq /);
});

test("a software adapter is passed over, and a run can be cancelled", async (t) => {
  const page = await openPage(t, { webgpu: true });
  const software = await page.evaluate(async () => (await navigator.gpu.requestAdapter()).info.isFallbackAdapter);
  await drop(page, modelFolder);
  await page.locator("#device", { hasText: software ? "on the CPU" : "on WebGPU" }).waitFor({ timeout: 120_000 });
  await page.click("#cancel");
  await page.locator("#setup").waitFor();
  assert.ok(await page.isHidden("#error"));
});
