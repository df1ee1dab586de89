// What the tests need besides the build: Chromium, a Vulkan driver, qemu and real models. Nothing here is optional.

import { createHash } from "node:crypto";
import { existsSync, mkdirSync, readdirSync, renameSync, writeFileSync } from "node:fs";
import { basename, delimiter, join } from "node:path";
import { output, run, target } from "./steps.mjs";

// Each with the SHA-256 of the weights that the golden files were made from, and its other files.
const MODELS = {
  "HuggingFaceTB/SmolLM2-135M-Instruct": [
    "5af571cbf074e6d21a03528d2330792e532ca608f24ac70a143f6b369968ab8c",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
  ],
  "kyutai/mimi": ["bac7e85083dcded655d24eaadde7e6eea34c0da1b35fa2d284e641bd2b942a5e"],
};

export const modelsFolder = process.env.HEXQUANT_TEST_MODELS ?? join(target, "models");
export const [modelFolder, codecFolder] = Object.keys(MODELS).map((id) =>
  join(modelsFolder, basename(id)),
);

function onPath(names) {
  return process.env.PATH.split(delimiter)
    .flatMap((folder) => names.map((name) => join(folder, name)))
    .find((path) => existsSync(path));
}

export function findChromium() {
  return process.env.CHROMIUM ?? onPath(["chromium", "chromium-browser", "google-chrome"]);
}

export function installSystemPackages() {
  const drivers = "/usr/share/vulkan/icd.d";
  const hasLavapipe =
    existsSync(drivers) && readdirSync(drivers).some((file) => file.startsWith("lvp"));
  const missing = [
    ...(findChromium() ? [] : ["chromium"]),
    ...(hasLavapipe || process.env.VK_DRIVER_FILES ? [] : ["mesa-vulkan-drivers", "libvulkan1"]),
    ...(onPath(["qemu-aarch64"]) ? [] : ["qemu-user"]),
    ...(onPath(["aarch64-linux-gnu-gcc"])
      ? []
      : ["gcc-aarch64-linux-gnu", "libc6-dev-arm64-cross"]),
  ];
  if (missing.length === 0) return;
  const asRoot = [
    ...(process.getuid?.() === 0 ? [] : ["sudo"]),
    "env",
    "DEBIAN_FRONTEND=noninteractive",
    "apt-get",
    "-qq",
  ];
  run(...asRoot, "update");
  run(...asRoot, "install", "--yes", "--no-install-recommends", ...missing);
}

export function installLinters() {
  const installed = output("rustup", "component", "list", "--installed");
  const missing = ["clippy", "rustfmt"].filter((component) => !installed.includes(component));
  if (missing.length > 0) run("rustup", "component", "add", ...missing);
}

export async function downloadModels() {
  for (const [id, [hash, ...files]] of Object.entries(MODELS)) {
    mkdirSync(join(modelsFolder, basename(id)), { recursive: true });
    for (const file of ["config.json", "model.safetensors", ...files]) {
      const path = join(modelsFolder, basename(id), file);
      if (existsSync(path)) continue;
      console.log(`Downloading ${id}/${file}`);
      const response = await fetch(
        `${process.env.HF_ENDPOINT ?? "https://huggingface.co"}/${id}/resolve/main/${file}`,
      );
      if (!response.ok)
        throw new Error(
          `${id}/${file}: status ${response.status}. Put a copy of the model in ${modelsFolder}.`,
        );
      const bytes = Buffer.from(await response.arrayBuffer());
      if (
        file === "model.safetensors" &&
        createHash("sha256").update(bytes).digest("hex") !== hash
      ) {
        throw new Error(`${id} is not the revision that the golden files were made from`);
      }
      writeFileSync(`${path}.part`, bytes);
      renameSync(`${path}.part`, path);
    }
  }
}
