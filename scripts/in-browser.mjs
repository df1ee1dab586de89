// Quantizes a model with the package in Chromium, and prints the time and the peak memory. Linux only.
// usage: node scripts/in-browser.mjs MODEL_DIR OUT.hexq '{"effort": "fast", "device": "cpu"}' [CHROMIUM_ARGUMENT...]

import { mkdtempSync, readFileSync, rmSync } from "node:fs";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { chromium } from "playwright-core";
import { createServer } from "vite";
import { root } from "./steps.mjs";
import { findChromium } from "./test-setup.mjs";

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
const [page, blank] = [await context.newPage(), `${server.resolvedUrls.local[0]}blank`];
await page.route(blank, (route) =>
  route.fulfill({ contentType: "text/html", body: "<input type=file webkitdirectory>" }),
);
await page.goto(blank);
await page.setInputFiles("input", model);

const devtools = await context.browser().newBrowserCDPSession();
let [growth, cpuSeconds] = [0, 0];
async function gigabytes(file, field) {
  const { processInfo } = await devtools.send("SystemInfo.getProcessInfo");
  cpuSeconds = processInfo.reduce((total, { cpuTime }) => total + cpuTime, 0);
  const each = processInfo.map(({ id }) =>
    new RegExp(`^${field}:\\s*(\\d+)`, "m").exec(readFileSync(`/proc/${id}/${file}`, "utf8")),
  );
  return each.reduce((total, match) => total + 1024 * Number(match?.[1] ?? 0), 0) / 1e9;
}
// Resident sizes count Chromium's own code once for each process, so only their growth is taken from them.
const [idle, start] = [await gigabytes("smaps_rollup", "Pss"), await gigabytes("status", "VmHWM")];
const sample = async () =>
  (growth = Math.max(growth, (await gigabytes("status", "VmHWM")) - start));
const sampler = setInterval(() => sample().catch(() => undefined), 2000);

const [download, report] = await Promise.all([
  page.waitForEvent("download", { timeout: 0 }),
  page.evaluate(async (settings) => {
    const { quantize } = await import("/web/dist/index.js");
    const artifact = await quantize(document.querySelector("input").files, settings);
    Object.assign(document.createElement("a"), {
      href: URL.createObjectURL(artifact.blob),
      download: "a.hexq",
    }).click();
    return artifact.report;
  }, JSON.parse(options)),
]);
await download.saveAs(output);
clearInterval(sampler);
await sample();
console.log(
  `${cpuSeconds.toFixed(0)} CPU s; ${growth.toFixed(2)} GB at the peak, above ${idle.toFixed(2)} GB at rest; KL ${report?.kl}`,
);
await Promise.all([context.close(), server.close()]);
rmSync(profile, { recursive: true });
