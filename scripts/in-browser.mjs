// Quantizes a model with the package in Chromium, and prints the time and the peak memory. It reads
// /proc, so it works only on Linux.
// usage: node scripts/in-browser.mjs MODEL_DIR OUT.hexq '{"effort": "fast", "device": "cpu"}' [CHROMIUM_ARGUMENT...]

import { mkdtempSync, readFileSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { chromium } from "playwright-core";
import { createServer } from "vite";
import { root } from "./steps.mjs";
import { findChromium } from "./test-setup.mjs";

const SAMPLE_MILLISECONDS = 2000;

/** Sums a size that a file in /proc gives for each process. */
function gigabytes(processes, file, field) {
  const line = new RegExp(`^${field}:\\s*(\\d+)`, "m");
  let kibibytes = 0;
  for (const { id } of processes) {
    const match = line.exec(readFileSync(`/proc/${id}/${file}`, "utf8"));
    if (match) kibibytes += Number(match[1]);
  }
  return (1024 * kibibytes) / 1e9;
}

/** Follows the time and the memory of all of Chromium's processes. */
class Usage {
  cpuSeconds = 0;
  restingGigabytes = 0;
  /** Resident sizes count Chromium's own code once for each process, so only their growth is used. */
  growthGigabytes = 0;
  #firstPeakGigabytes = 0;
  #devtools;

  static async start(browser) {
    const usage = new Usage();
    usage.#devtools = await browser.newBrowserCDPSession();
    const processes = await usage.#processes();
    usage.restingGigabytes = gigabytes(processes, "smaps_rollup", "Pss");
    usage.#firstPeakGigabytes = gigabytes(processes, "status", "VmHWM");
    return usage;
  }

  async sample() {
    const processes = await this.#processes();
    this.cpuSeconds = processes.reduce((total, { cpuTime }) => total + cpuTime, 0);
    const growth = gigabytes(processes, "status", "VmHWM") - this.#firstPeakGigabytes;
    this.growthGigabytes = Math.max(this.growthGigabytes, growth);
  }

  async #processes() {
    const { processInfo } = await this.#devtools.send("SystemInfo.getProcessInfo");
    return processInfo;
  }
}

/** Opens a blank page on the server's origin, with the model's folder chosen in its one field. */
async function openPage(context, origin, model) {
  const page = await context.newPage();
  const address = `${origin}blank`;
  const blank = { contentType: "text/html", body: "<input type=file webkitdirectory>" };
  await page.route(address, (route) => route.fulfill(blank));
  await page.goto(address);
  await page.setInputFiles("input", model);
  return page;
}

/** This runs in the page. */
async function quantizeAndDownload(settings) {
  const { quantize } = await import("/web/dist/index.js");
  const artifact = await quantize(document.querySelector("input").files, settings);
  await artifact.save("a.hexq");
  return artifact.report;
}

const [model, output, options = "{}", ...args] = process.argv.slice(2);
const server = await createServer({
  root,
  optimizeDeps: { noDiscovery: true },
  server: { host: "127.0.0.1", port: 0, watch: null, hmr: false },
});
await server.listen();
// A private profile would keep its storage in memory.
const profile = mkdtempSync(join(tmpdir(), "hexquant-"));
const context = await chromium.launchPersistentContext(profile, {
  executablePath: findChromium(),
  args,
});
const page = await openPage(context, server.resolvedUrls.local[0], model);

const usage = await Usage.start(context.browser());
// A sample fails if a process ends while it is being read.
const sampler = setInterval(() => usage.sample().catch(() => undefined), SAMPLE_MILLISECONDS);
const [download, report] = await Promise.all([
  page.waitForEvent("download", { timeout: 0 }),
  page.evaluate(quantizeAndDownload, JSON.parse(options)),
]);
await download.saveAs(output);
clearInterval(sampler);
await usage.sample();

const seconds = usage.cpuSeconds.toFixed(0);
const peak = usage.growthGigabytes.toFixed(2);
const resting = usage.restingGigabytes.toFixed(2);
console.log(
  `${seconds} CPU s; ${peak} GB at the peak, above ${resting} GB at rest; KL ${report?.kl}`,
);
await Promise.all([context.close(), server.close()]);
rmSync(profile, { recursive: true });
