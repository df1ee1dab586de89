// Runs every check and test. They are split into lanes, each a process of its own, so that no core
// waits for a download or for a lone compiler.
// usage: node scripts/test.mjs [LANE]

import { spawn } from "node:child_process";
import { once } from "node:events";
import { readdirSync } from "node:fs";
import { join } from "node:path";
import {
  addTargets,
  BOARD,
  buildDeviceRunner,
  buildWeb,
  cargo,
  installTools,
  root,
  run,
  target,
  WASM,
} from "./steps.mjs";
import {
  downloadModels,
  installLinters,
  installSystemPackages,
  modelsFolder,
} from "./test-setup.mjs";

// The tests can't run on these platforms, so their code is only linted. Windows on ARM has no code of
// its own: Android covers the ARM code, and Windows on x64 covers the Windows code.
const DEVICES = ["aarch64-linux-android", "x86_64-pc-windows-msvc"];
const HOSTS = ["aarch64-apple-darwin", "x86_64-pc-windows-msvc"];

function targetFlags(names) {
  return names.flatMap((name) => ["--target", name]);
}

function clippy(...args) {
  cargo("clippy", ...args, "--", "--deny", "warnings");
}

function cargoTest(...args) {
  cargo("test", "--profile", "checks", ...args);
}

function isEndToEnd(file) {
  return file.startsWith("end-to-end");
}

function nodeTests(isWanted) {
  const paths = readdirSync(join(root, "tests"))
    .filter((file) => file.endsWith(".test.mjs") && isWanted(file))
    .map((file) => join("tests", file));
  run(process.execPath, "--test", "--test-concurrency=1", "--test-reporter=spec", ...paths);
}

const LANES = {
  async downloads() {
    installSystemPackages();
    await downloadModels();
  },

  native() {
    cargoTest("--no-run");
    run(join(target, "checks/hexquant"), "setup");
  },

  web() {
    buildWeb();
  },

  lint() {
    cargo("run", "--package", "hexquant-header");
    clippy("--workspace", "--exclude", "hexquant-web", "--all-targets");
    clippy("--package", "hexquant-web", "--target", WASM);
    const runner = ["--package", "hexquant", "--package", "hexquant-c", "--no-default-features"];
    clippy(...runner, ...targetFlags(DEVICES));
    clippy("--package", "hexquant", ...targetFlags(HOSTS));
  },

  tests() {
    cargoTest();
    buildDeviceRunner("dev");
    nodeTests((file) => !isEndToEnd(file));
  },

  "end-to-end"() {
    nodeTests(isEndToEnd);
  },
};

/** Runs a lane in a process of its own, and resolves to whether it passed. */
async function runLane(lane) {
  const child = spawn(process.execPath, [import.meta.filename, lane], { stdio: "inherit" });
  const [status] = await once(child, "exit");
  const hasPassed = status === 0;
  const seconds = process.uptime().toFixed(0);
  console.log(`\n${lane}: ${hasPassed ? "passed" : "FAILED"}, ${seconds} s from the start`);
  return hasPassed;
}

/** Runs lanes at the same time. Once all have ended, it ends this process if any failed. */
async function runTogether(...lanes) {
  const passed = await Promise.all(lanes.map(runLane));
  const failed = lanes.filter((_, index) => !passed[index]);
  if (failed.length > 0) {
    console.error(`\nFailed: ${failed.join(", ")}`);
    process.exit(1);
  }
}

async function runEverything() {
  installTools();
  addTargets(BOARD, ...DEVICES, ...HOSTS);
  installLinters();
  process.env.HEXQUANT_TEST_MODELS = modelsFolder;
  // Mesa's GPU chooser prints errors when there is no desktop session.
  process.env.NODEVICE_SELECT = "1";
  run("cargo", "fmt", "--all", "--check");
  run("npx", "oxfmt", "--check");
  run("npx", "oxlint", "--deny-warnings");
  await runTogether("downloads", "native", "web");
  await runTogether("lint", "tests", "end-to-end");
}

const chosenLane = process.argv[2];
if (chosenLane) {
  await LANES[chosenLane]();
} else {
  await runEverything();
}
