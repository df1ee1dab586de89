// Real Chromium, on the built page or on the package.

import { join } from "node:path";
import { chromium } from "playwright-core";
import { root } from "../scripts/steps.mjs";
import { findChromium } from "../scripts/test-setup.mjs";

const fixtures = join(root, "core/tests/fixtures");
export const tinyModel = join(fixtures, "tied");
export const tinyCodec = join(fixtures, "mimi");
export const tone = join(fixtures, "tone.flac");

/** With `webgpu`, a machine that has no GPU gets SwiftShader, a software adapter. */
export function launch({ webgpu }) {
  return chromium.launch({
    executablePath: findChromium(),
    args: [webgpu ? "--enable-unsafe-webgpu" : "--disable-gpu", "--disable-quic"],
  });
}

/** Runs `code` first in each worker that the page starts, until `page.unrouteAll()`. */
export function patchWorkers(page, code) {
  return page.route(/worker[^/]*\.js/, async (route) => {
    const response = await route.fetch();
    await route.fulfill({ response, body: `${code}\n${await response.text()}` });
  });
}

/** Holds a run for ever, once it has reported its first block. */
export const HOLD_AFTER_A_BLOCK = `{
  const post = MessagePort.prototype.postMessage;
  MessagePort.prototype.postMessage = function (...all) {
    post.apply(this, all);
    if (all[0].argumentList?.[0]?.value?.block) for (;;);
  };
}`;
