// The steps that `npm start`, `npm run build` and `npm test` share. Each installs what it lacks.

import { spawnSync } from "node:child_process";
import { rmSync, statSync } from "node:fs";
import { join, resolve } from "node:path";

export const root = resolve(import.meta.dirname, "..");
export const target = resolve(root, process.env.CARGO_TARGET_DIR ?? "target");
export const WASM = "wasm32-unknown-unknown";
export const BOARD = "aarch64-unknown-linux-gnu";

/** Runs a command in the project's root, and ends this process if it fails. */
export function run(command, ...args) {
  console.log(`\n$ ${command} ${args.join(" ")}`);
  // On Windows, npm and npx are batch files.
  const shell = process.platform === "win32" && command.startsWith("np");
  const { status, error } = spawnSync(command, args, { cwd: root, stdio: "inherit", shell });
  if (error)
    console.error(
      `${command} could not be started (${error.message}). Install it; the README lists what is needed.`,
    );
  if (status !== 0) process.exit(status ?? 1);
}

export function output(command, ...args) {
  return spawnSync(command, args, { encoding: "utf8" }).stdout ?? "";
}

const modified = (file) => statSync(join(root, file), { throwIfNoEntry: false })?.mtimeMs ?? 0;

export function installTools() {
  if (modified("node_modules/.package-lock.json") < modified("package-lock.json"))
    run("npm", "ci", "--include=dev", "--ignore-scripts");
  addTargets(WASM);
}

export function addTargets(...names) {
  const installed = output("rustup", "target", "list", "--installed");
  if (!names.every((name) => installed.includes(name))) run("rustup", "target", "add", ...names);
}

/** For a Linux board. It needs `aarch64-linux-gnu-gcc`. */
export function buildDeviceRunner(profile, ...packages) {
  addTargets(BOARD);
  const chosen = ["hexquant", ...packages].flatMap((name) => ["--package", name]);
  run(
    "cargo",
    "build",
    "--locked",
    "--profile",
    profile,
    ...chosen,
    "--no-default-features",
    "--target",
    BOARD,
  );
}

export function buildCommand() {
  run("cargo", "build", "--locked", "--release");
}

/** `tsc` is strict, and writes the package's types. */
export function buildPackage() {
  run(
    "cargo",
    "build",
    "--locked",
    "--profile",
    "wasm",
    "--package",
    "hexquant-web",
    "--target",
    WASM,
  );
  run(
    "cargo",
    "run",
    "--locked",
    "--package",
    "hexquant-bindgen",
    join(target, WASM, "wasm/hexquant_web.wasm"),
    "web/wasm",
  );
  rmSync(join(root, "web/dist"), { recursive: true, force: true });
  run("npx", "tsc", "--project", "web");
  run(process.execPath, "scripts/package.mjs");
}

/** Builds the npm package, then the page from it. */
export function buildWeb() {
  buildPackage();
  run("npx", "tsc", "--project", "www");
  run("npx", "vite", "build", "www");
}
