import assert from "node:assert/strict";
import { after, test } from "node:test";
import { createServer } from "vite";
import { root } from "../scripts/steps.mjs";
import { launch, tinyModel } from "./browser.mjs";

const server = await createServer({
  root,
  optimizeDeps: { noDiscovery: true },
  server: { host: "127.0.0.1", port: 0, watch: null, hmr: false },
});
await server.listen();
const browser = await launch({ webgpu: true });
after(() => Promise.all([browser.close(), server.close()]));

// A blank page that has the package as `hexquant`, and the tiny model as `files`.
const page = await browser.newPage();
const blank = `${server.resolvedUrls.local[0]}blank`;
await page.route(blank, (route) => route.fulfill({ contentType: "text/html", body: "<input type=file webkitdirectory>" }));
await page.goto(blank);
await page.setInputFiles("input", tinyModel);
await page.evaluate(async () => {
  globalThis.hexquant = await import("/web/dist/index.js");
  globalThis.files = document.querySelector("input").files;
  globalThis.quick = { windows: 4, windowLength: 64 };
});

test("quantize, save, open and generate", async () => {
  const result = await page.evaluate(async () => {
    const stages = new Set();
    const recipe = { extends: "auto", rule: [{ path: "v_proj", type: "16a16w" }] };
    const options = { ...quick, recipe, budget: "240kB", kv: "int8-per-token" };
    const plan = await hexquant.plan(files, options);
    const made = await hexquant.quantize(files, { ...options, device: "gpu", onProgress: ({ stage }) => stages.add(stage) });
    const handle = await (await navigator.storage.getDirectory()).getFileHandle("a.hexq", { create: true });
    await made.save(handle);
    made.dispose();

    const opened = await hexquant.open(URL.createObjectURL(await handle.getFile()));
    const replies = await Promise.all(
      ["cpu", "gpu"].map(async (device) => {
        const reply = opened.generate("The", { raw: true, maxTokens: 4, device });
        let [text, next] = ["", await reply.next()];
        for (; !next.done; next = await reply.next()) text += next.value;
        return [text, next.value];
      }),
    );
    const chat = await opened.generate([{ role: "user", content: "Hello" }]).next();
    const disposed = await made.generate("Hello").next().catch((error) => error.code);
    return { plan, stages: [...stages], run: made.run, reports: [made.report, opened.report], summary: opened.summary, replies, chat, disposed };
  });
  assert.deepEqual(result.stages, ["measure", "quantize", "report"]);
  assert.ok(result.run.dispatches > 100 && result.run.device.backend === "gpu");
  assert.deepEqual(result.reports[0], result.reports[1]);
  assert.ok(result.reports[0].kl < 0.03 && result.reports[0].file_bytes <= 240_000);
  assert.equal(result.plan.file_bytes, 240_000);
  assert.deepEqual(result.summary.kv_formats, ["int8-per-token"]);
  assert.equal(result.summary.tensors.find(({ name }) => name.endsWith("v_proj")).format, "int16 per channel");
  assert.deepEqual(result.replies[0], result.replies[1]);
  assert.ok(result.replies[0][0].length >= 4 && result.replies[0][1] === "max-tokens");
  assert.equal(result.chat.done, false);
  assert.equal(result.disposed, "disposed");
});

test("failures have stable codes and name their cause", async () => {
  const failures = await page.evaluate(async () => {
    const stop = new AbortController();
    const attempts = [
      () => hexquant.quantize([...files].filter(({ name }) => name !== "config.json")),
      () => hexquant.quantize(files, { recipe: "extends = 'auto'\nbudgt = 1" }),
      () => hexquant.quantize(files, { efort: "fast" }),
      () => hexquant.quantize(files, { calibration: "Too short." }),
      () => hexquant.open(new File(["not an artifact"], "notes.hexq")),
      () => hexquant.quantize(files, { signal: stop.signal, onProgress: () => stop.abort() }),
    ];
    const messages = [];
    for (const attempt of attempts) messages.push(await attempt().catch((error) => `${error.name} ${error.code}: ${error.message}`));
    return messages;
  });
  const expected = [/io: .*config\.json is missing/, /bad-recipe: recipe:2.*budgt/, /bad-input: .*efort/, /bad-input: .*window/, /bad-artifact: notes\.hexq/, /^AbortError/];
  expected.forEach((pattern, index) => assert.match(failures[index], pattern));
});
