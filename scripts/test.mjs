// Every check and test. Each lane is a process of its own, so that no core waits for a download or a lone compiler.

import { spawn } from "node:child_process";
import { once } from "node:events";
import { readdirSync } from "node:fs";
import { join } from "node:path";
import {
  addTargets,
  BOARD,
  buildDeviceRunner,
  buildWeb,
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

const DEVICES = ["aarch64-linux-android", "aarch64-pc-windows-msvc"];
const HOSTS = ["aarch64-apple-darwin", "x86_64-pc-windows-msvc"];
const targets = (names) => names.flatMap((name) => ["--target", name]);
const clippy = (...args) => run("cargo", "clippy", "--locked", ...args, "--", "--deny", "warnings");
const cargoTest = (...args) => run("cargo", "test", "--locked", "--profile", "checks", ...args);
const isEndToEnd = (file) => file.startsWith("end-to-end");
function nodeTests(wanted) {
  const files = readdirSync(join(root, "tests")).filter(
    (file) => file.endsWith(".test.mjs") && wanted(file),
  );
  run(
    process.execPath,
    "--test",
    "--test-concurrency=1",
    "--test-reporter=spec",
    ...files.map((file) => join("tests", file)),
  );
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
  web: buildWeb,
  lint() {
    run("cargo", "run", "--locked", "--package", "hexquant-header");
    clippy("--workspace", "--exclude", "hexquant-web", "--all-targets");
    clippy("--package", "hexquant-web", "--target", WASM);
    clippy(
      "--package",
      "hexquant",
      "--package",
      "hexquant-c",
      "--no-default-features",
      ...targets(DEVICES),
    );
    clippy("--package", "hexquant", ...targets(HOSTS));
  },
  tests() {
    cargoTest();
    buildDeviceRunner("dev");
    nodeTests((file) => !isEndToEnd(file));
  },
  "end-to-end": () => nodeTests(isEndToEnd),
};

async function together(...lanes) {
  const passed = await Promise.all(
    lanes.map(async (lane) => {
      const [status] = await once(
        spawn(process.execPath, [import.meta.filename, lane], { stdio: "inherit" }),
        "exit",
      );
      console.log(
        `\n${lane}: ${status === 0 ? "passed" : "FAILED"}, ${process.uptime().toFixed(0)} s from the start`,
      );
      return status === 0;
    }),
  );
  if (passed.includes(false)) {
    console.error(`\nFailed: ${lanes.filter((_, index) => !passed[index]).join(", ")}`);
    process.exit(1);
  }
}

if (process.argv[2]) {
  await LANES[process.argv[2]]();
} else {
  installTools();
  addTargets(BOARD, ...DEVICES, ...HOSTS);
  installLinters();
  process.env.HEXQUANT_TEST_MODELS = modelsFolder;
  // Mesa's GPU chooser prints errors when there is no desktop session.
  process.env.NODEVICE_SELECT = "1";
  run("cargo", "fmt", "--all", "--check");
  run("npx", "oxfmt", "--check");
  run("npx", "oxlint", "--deny-warnings");
  await together("downloads", "native", "web");
  await together("lint", "tests", "end-to-end");
}
