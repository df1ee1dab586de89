// Times hexquant beside its peers in one run, prints the table of docs/performance.md, and fails if
// a target is missed.
// usage: node scripts/benchmark.mjs --model DIR --calib TEXT --data TEXT --budget SIZE --llama BIN_DIR --gguf BF16_FILE
//                                   --codec DIR --audio WAV_AT_24_KHZ --python PYTHON --out DIR [GROUP...]
// The groups are fast, standard, run, eval and mimi. `run` and `eval` use the files that `fast` left in --out.

import { spawnSync } from "node:child_process";
import { existsSync, mkdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { parseArgs } from "node:util";
import { root, target } from "./steps.mjs";

const HEXQUANT = process.env.HEXQUANT ?? join(target, "release/hexquant");
const MAX_OUTPUT_BYTES = 1 << 28;
const MEGABYTES_PER_KIBIBYTE = 1.024e-3;
/** This is enough text for the four windows of `fast`, and short enough for an argument. */
const BROWSER_TEXT_CHARACTERS = 30_000;
const PROMPT_TOKENS = 512;
const REPLY_TOKENS = 128;

const QUANTIZE_IN_NODE = `
  import { quantize } from "hexquant";
  const [model, path, budget] = process.argv.slice(1);
  const options = { calibration: { path }, calibrationOnly: true, budget, effort: "fast", report: false };
  const artifact = await quantize(model, options);
  artifact.dispose();`;

const { values: given, positionals: chosenGroups } = parseArgs({
  options: {
    model: { type: "string" },
    calib: { type: "string" },
    data: { type: "string" },
    budget: { type: "string" },
    llama: { type: "string" },
    gguf: { type: "string" },
    codec: { type: "string" },
    audio: { type: "string" },
    python: { type: "string" },
    out: { type: "string" },
  },
  allowPositionals: true,
});

function out(name) {
  return join(given.out, name);
}

/** Runs a program under GNU time. `wall` and `cpu` are in seconds. */
function timed(...command) {
  const figures = out("time");
  const args = ["-f", "%e %U %S %M", "-o", figures, ...command];
  const options = { encoding: "utf8", maxBuffer: MAX_OUTPUT_BYTES };
  const { status, stdout, stderr } = spawnSync("time", args, options);
  if (status !== 0) {
    throw new Error(`${command.join(" ")} failed, or GNU time is missing:\n${stderr}`);
  }
  const [wall, user, system, kibibytes] = readFileSync(figures, "utf8").split(" ").map(Number);
  const megabytes = kibibytes * MEGABYTES_PER_KIBIBYTE;
  return { wall, cpu: user + system, megabytes, stdout, stderr };
}

function hexquant(args, { threads = 1 } = {}) {
  return timed(HEXQUANT, ...args, "--device", "cpu", "--threads", threads);
}

function quantize(effort, options) {
  const files = [given.model, "-o", out(`${effort}.hexq`), "--calib", given.calib];
  const flags = ["--calib-only", "--budget", given.budget, "--effort", effort, "--no-report"];
  return hexquant(["quantize", ...files, ...flags], options);
}

function quantizeInNode() {
  const args = [given.model, given.calib, given.budget];
  return timed(process.execPath, "--input-type=module", "-e", QUANTIZE_IN_NODE, ...args);
}

/** Returns the CPU seconds of Chromium's own processes. */
function quantizeInBrowser() {
  const options = {
    calibration: readFileSync(given.calib, "utf8").slice(0, BROWSER_TEXT_CHARACTERS),
    calibrationOnly: true,
    budget: given.budget,
    effort: "fast",
    device: "cpu",
    report: false,
  };
  const script = join(root, "scripts/in-browser.mjs");
  const args = [given.model, out("browser.hexq"), JSON.stringify(options)];
  const { stdout } = timed(process.execPath, script, ...args);
  return numberIn(stdout, /(\d+) CPU s/);
}

/** Returns the line of timings that `hexquant run` ends with. */
function timeReply(prompt, tokens) {
  const flags = ["--raw", "--prompt", prompt, "--max-tokens", tokens];
  return hexquant(["run", out("fast.hexq"), ...flags]).stderr;
}

function llama(tool, ...args) {
  return timed(join(given.llama, `llama-${tool}`), ...args);
}

/** Runs one of the jobs of `peers.py`, whose last line is its result. */
function python(...args) {
  const { stdout } = timed(given.python, join(root, "scripts/peers.py"), ...args);
  const lines = stdout.trim().split("\n");
  return JSON.parse(lines.at(-1));
}

function numberIn(text, pattern) {
  return Number(pattern.exec(text)[1]);
}

/** Prints a row of the table. `maxRatio` is the target for our cost over the peer's. */
function row(what, { ours, peer, maxRatio }) {
  const ratio = ours / peer;
  const isMissed = ratio > maxRatio;
  const cells = [
    what,
    ours.toPrecision(3),
    peer.toPrecision(3),
    ratio.toFixed(2),
    maxRatio.toFixed(2) + (isMissed ? ", missed" : ""),
  ];
  console.log(`| ${cells.join(" | ")} |`);
  if (isMissed) process.exitCode = 1;
}

const GROUPS = {
  fast() {
    const imatrix = out("imatrix.gguf");
    const flags = "-c 512 -b 512 --chunks 32 -t 1 -tb 1 --no-ppl".split(" ");
    const measuring = llama(
      "imatrix",
      "-m",
      given.gguf,
      "-f",
      given.calib,
      "-o",
      imatrix,
      ...flags,
    );
    const rounding = llama(
      "quantize",
      "--imatrix",
      imatrix,
      given.gguf,
      out("iq4.gguf"),
      "IQ4_NL",
      1,
    );
    const peer = measuring.cpu + rounding.cpu;

    const oneThread = quantize("fast");
    row("`--effort fast`, against llama.cpp's imatrix and IQ4_NL, s", {
      ours: oneThread.cpu,
      peer,
      maxRatio: 0.5,
    });
    row("Its memory, against llama.cpp's, MB", {
      ours: oneThread.megabytes,
      peer: measuring.megabytes,
      maxRatio: 450 / 550,
    });
    row("On two threads, against one, s", {
      ours: quantize("fast", { threads: 2 }).wall,
      peer: oneThread.wall,
      maxRatio: 1 / 1.8,
    });
    row("In Node, against native llama.cpp, s", {
      ours: quantizeInNode().cpu,
      peer,
      maxRatio: 1.5,
    });
    row("In Chromium, s", { ours: quantizeInBrowser(), peer, maxRatio: 1.5 });
  },

  standard() {
    const oneThread = quantize("standard");
    row("`--effort standard` on two threads, against one, s", {
      ours: quantize("standard", { threads: 2 }).wall,
      peer: oneThread.wall,
      maxRatio: 0.56,
    });
    row("`--effort standard`, against llm-compressor's GPTQ, s", {
      ours: oneThread.cpu,
      peer: python("gptq", given.model, given.calib).seconds,
      maxRatio: 1,
    });
  },

  run() {
    llama("quantize", given.gguf, out("q4.gguf"), "Q4_0", 1);
    const flags = `-t 1 -p ${PROMPT_TOKENS} -n ${REPLY_TOKENS} -r 2 -o json`.split(" ");
    const bench = llama("bench", "-m", out("q4.gguf"), ...flags);
    const [prefill, decode] = JSON.parse(bench.stdout);

    // SmolLM2 has a token for each digit.
    const longPrompt = "".padEnd(PROMPT_TOKENS, "31415926");
    const prefillSeconds = numberIn(timeReply(longPrompt, 1), /first after ([\d.]+) s/);
    row("`run`, prefill, against llama.cpp's Q4_0, ms a token", {
      ours: (1000 * prefillSeconds) / PROMPT_TOKENS,
      peer: 1000 / prefill.avg_ts,
      maxRatio: 1,
    });
    const tokensPerSecond = numberIn(timeReply("1, 2, 3, 4,", REPLY_TOKENS), /([\d.]+) a second/);
    row("`run`, decode, ms a token", {
      ours: 1000 / tokensPerSecond,
      peer: 1000 / decode.avg_ts,
      maxRatio: 1,
    });
  },

  eval() {
    const flags = ["--reference", given.model, "--data", given.data, "--json"];
    const scoring = hexquant(["eval", out("fast.hexq"), ...flags]);
    const { kl } = JSON.parse(scoring.stdout);
    row(`\`eval\` (KL ${kl.toFixed(4)}), against \`transformers\`, s`, {
      ours: scoring.cpu,
      peer: python("score", given.model, given.data).seconds,
      maxRatio: 0.5,
    });
  },

  mimi() {
    const artifact = out("mimi.hexq");
    if (!existsSync(artifact)) {
      const flags = ["--recipe", "mimi-w4-conv8", "--effort", "fast", "--no-report"];
      hexquant(["quantize", given.codec, "-o", artifact, ...flags]);
    }
    // The peer names each of its timings after the command of ours that does the same.
    const peerSeconds = python("mimi", given.codec, given.audio);
    for (const [command, peer] of Object.entries(peerSeconds)) {
      const files = command.startsWith("encode")
        ? [given.audio, "-o", out("codes.npy")]
        : [out("codes.npy"), "-o", out("decoded.wav")];
      row(`Mimi \`${command}\`, against \`transformers\`, s`, {
        ours: hexquant([...command.split(" "), artifact, ...files]).cpu,
        peer,
        maxRatio: 0.5,
      });
    }
  },
};

mkdirSync(given.out, { recursive: true });
console.log("| What | Ours | Peer | Ratio | Target, at most |\n|---|---|---|---|---|");
const groups = chosenGroups.length > 0 ? chosenGroups : Object.keys(GROUPS);
for (const group of groups) GROUPS[group]();
