// What the tests need besides the build: Chromium, a Vulkan driver and a real model. Nothing here is optional.

import { createHash } from "node:crypto";
import { existsSync, mkdirSync, readdirSync, renameSync, writeFileSync } from "node:fs";
import { delimiter, join } from "node:path";
import { output, run, target } from "./steps.mjs";

const MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct";
const WEIGHTS_SHA256 = "5af571cbf074e6d21a03528d2330792e532ca608f24ac70a143f6b369968ab8c";

export const modelFolder = process.env.HEXQUANT_TEST_MODEL ?? join(target, "models", MODEL.split("/")[1]);

export function findChromium() {
  const names = ["chromium", "chromium-browser", "google-chrome"];
  const paths = process.env.PATH.split(delimiter).flatMap((folder) => names.map((name) => join(folder, name)));
  return process.env.CHROMIUM ?? paths.find((path) => existsSync(path));
}

export function installSystemPackages() {
  const drivers = "/usr/share/vulkan/icd.d";
  const hasLavapipe = existsSync(drivers) && readdirSync(drivers).some((file) => file.startsWith("lvp"));
  const missing = [
    ...(findChromium() ? [] : ["chromium"]),
    ...(hasLavapipe || process.env.VK_DRIVER_FILES ? [] : ["mesa-vulkan-drivers", "libvulkan1"]),
  ];
  if (missing.length === 0) return;
  const asRoot = [...(process.getuid?.() === 0 ? [] : ["sudo"]), "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", "-qq"];
  run(...asRoot, "update");
  run(...asRoot, "install", "--yes", "--no-install-recommends", ...missing);
}

export function installLinters() {
  const installed = output("rustup", "component", "list", "--installed");
  const missing = ["clippy", "rustfmt"].filter((component) => !installed.includes(component));
  if (missing.length > 0) run("rustup", "component", "add", ...missing);
}

export async function downloadModel() {
  mkdirSync(modelFolder, { recursive: true });
  for (const file of ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]) {
    const path = join(modelFolder, file);
    if (existsSync(path)) continue;
    console.log(`Downloading ${MODEL}/${file}`);
    const response = await fetch(`${process.env.HF_ENDPOINT ?? "https://huggingface.co"}/${MODEL}/resolve/main/${file}`);
    if (!response.ok) throw new Error(`${file}: status ${response.status}. Set HEXQUANT_TEST_MODEL to a copy of ${MODEL}.`);
    const bytes = Buffer.from(await response.arrayBuffer());
    if (file === "model.safetensors" && createHash("sha256").update(bytes).digest("hex") !== WEIGHTS_SHA256) {
      throw new Error(`${MODEL} is not the revision that the golden logits were made from`);
    }
    writeFileSync(`${path}.part`, bytes);
    renameSync(`${path}.part`, path);
  }
}
