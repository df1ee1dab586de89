// Real Chromium, on the built page or on the package.

import { join } from "node:path";
import { chromium } from "playwright-core";
import { root } from "../scripts/steps.mjs";
import { findChromium } from "../scripts/test-setup.mjs";

export const tinyModel = join(root, "core/tests/fixtures/tied");

/** With `webgpu`, a machine that has no GPU gets SwiftShader, a software adapter. */
export function launch({ webgpu }) {
  return chromium.launch({
    executablePath: findChromium(),
    args: [webgpu ? "--enable-unsafe-webgpu" : "--disable-gpu", "--disable-quic"],
  });
}
