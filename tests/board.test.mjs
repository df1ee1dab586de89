// The device build, as aarch64 Linux under qemu-user.

import assert from "node:assert/strict";
import { execFileSync, spawnSync } from "node:child_process";
import { mkdirSync, mkdtempSync, rmSync, symlinkSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { dirname, join } from "node:path";
import { test } from "node:test";
import { BOARD, target } from "../scripts/steps.mjs";
import { tinyModel } from "./browser.mjs";

test("a bundle's runner checks its install, reads an artifact and answers as the host does", (t) => {
  const cwd = mkdtempSync(join(tmpdir(), "hexquant-"));
  t.after(() => rmSync(cwd, { recursive: true }));
  const host = (...args) =>
    execFileSync(join(target, "checks/hexquant"), args, { cwd, encoding: "utf8", stdio: "pipe" });
  // This folder plays a board's driver and chip. qemu opens each absolute path under it first.
  const root = join(cwd, "root");
  const put = (name, contents = "") => {
    mkdirSync(dirname(join(root, name)), { recursive: true });
    writeFileSync(join(root, name), contents);
  };
  put("usr/local/lib/libcdsprpc.so");
  symlinkSync("/usr/aarch64-linux-gnu/lib", join(root, "lib"));
  const board = (...args) =>
    spawnSync("qemu-aarch64", ["-L", root, "bundle/hexquant", ...args], { cwd, encoding: "utf8" });
  host("quantize", tinyModel, "-o", "a.hexq", "--windows", "4", "--device", "cpu");
  host("setup");
  host("setup", "--target", "linux-arm64");
  host(
    "bundle",
    "a.hexq",
    "--target",
    "linux-arm64",
    "--soc",
    "QCS9100",
    "--runner",
    join(target, BOARD, "debug/hexquant"),
    "-o",
    "bundle",
  );

  assert.match(
    board("doctor", "--soc", "QCS9100", "--root", root).stdout,
    /FAIL.*no \/dev\/fastrpc-cdsp/,
  );
  for (const name of ["dev/fastrpc-cdsp", "dsp/libc++.so.1", "dsp/libc++abi.so.1"]) put(name);
  const healthy = board("doctor", "--soc", "QCS9100", "--root", root);
  assert.equal(healthy.status, 0, healthy.stdout + healthy.stderr);
  assert.match(board("doctor", "--soc", "SM8750").stdout, /FAIL.*libQnnHtpV79Stub\.so is missing/);
  assert.match(board("doctor").stdout, /FAIL.*no Snapdragon/);
  assert.equal(board("inspect", "a.hexq", "--json").stdout, host("inspect", "a.hexq", "--json"));
  const ask = [
    "run",
    "a.hexq",
    "--device",
    "cpu",
    "--raw",
    "--prompt",
    "The river",
    "--max-tokens",
    "4",
  ];
  assert.equal(board(...ask).stdout, host(...ask));
  assert.match(
    board("run", "--prompt", "Hello", "--device", "cpu").stderr,
    /bundle\/model is compiled for the HTP/,
  );

  const unasked = ask.filter((word) => !["--device", "cpu"].includes(word));
  assert.doesNotMatch(board(...unasked).stderr, /NPU/);
  for (const [chip, reason] of [
    ["SM9999", /SM9999\) is not one that hexquant knows/],
    ["SM8450", /has HTP v69/],
  ]) {
    put("sys/devices/soc0/machine", chip);
    assert.match(
      board(...unasked).stderr,
      new RegExp(`on the CPU, not on the NPU: .*${reason.source}`),
    );
  }
});
