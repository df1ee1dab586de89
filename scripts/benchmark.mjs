// Times hexquant beside its peers in one run, prints the table of docs/performance.md, and fails if a target is missed.
// usage: node scripts/benchmark.mjs --model DIR --calib TEXT --data TEXT --budget SIZE --llama BIN_DIR --gguf BF16_FILE
//                                   --codec DIR --audio WAV_AT_24_KHZ --python PYTHON --out DIR [GROUP...]
// The groups are fast, standard, run, eval and mimi. `run` and `eval` use the files that `fast` left in --out.

import { spawnSync } from "node:child_process";
import { existsSync, mkdirSync, readFileSync } from "node:fs";
import { join } from "node:path";
import { parseArgs } from "node:util";
import { root, target } from "./steps.mjs";

const names = [
  "model",
  "calib",
  "data",
  "budget",
  "llama",
  "gguf",
  "codec",
  "audio",
  "python",
  "out",
];
const { values: given, positionals } = parseArgs({
  options: Object.fromEntries(names.map((name) => [name, { type: "string" }])),
  allowPositionals: true,
});
const out = (name) => join(given.out, name);

/** Runs a program under GNU time. */
function timed(...command) {
  const { status, stdout, stderr } = spawnSync(
    "time",
    ["-f", "%e %U %S %M", "-o", out("time"), ...command],
    { encoding: "utf8", maxBuffer: 1 << 28 },
  );
  if (status !== 0)
    throw new Error(`${command.join(" ")} failed, or GNU time is missing:\n${stderr}`);
  const [wall, user, system, kibibytes] = readFileSync(out("time"), "utf8").split(" ").map(Number);
  return { wall, cpu: user + system, megabytes: kibibytes * 1.024e-3, stdout, stderr };
}

const hexquant = (threads, ...args) =>
  timed(
    process.env.HEXQUANT ?? join(target, "release/hexquant"),
    ...args,
    "--device",
    "cpu",
    "--threads",
    threads,
  );
const quantize = (threads, effort) =>
  hexquant(
    threads,
    "quantize",
    given.model,
    "-o",
    out(`${effort}.hexq`),
    "--calib",
    given.calib,
    "--calib-only",
    "--budget",
    given.budget,
    "--effort",
    effort,
    "--no-report",
  );
const llama = (tool, ...args) => timed(join(given.llama, `llama-${tool}`), ...args);
const python = (...args) =>
  JSON.parse(
    timed(given.python, join(root, "scripts/peers.py"), ...args)
      .stdout.trim()
      .split("\n")
      .at(-1),
  );

/** `most` is the target for the ratio of our cost to the peer's. */
function row(what, ours, peer, most) {
  console.log(
    `| ${what} | ${ours.toPrecision(3)} | ${peer.toPrecision(3)} | ${(ours / peer).toFixed(2)} | ${most.toFixed(2)}${ours / peer > most ? ", missed" : ""} |`,
  );
  if (ours / peer > most) process.exitCode = 1;
}

const GROUPS = {
  fast() {
    const matrix = llama(
      "imatrix",
      "-m",
      given.gguf,
      "-f",
      given.calib,
      "-o",
      out("imatrix.gguf"),
      ..."-c 512 -b 512 --chunks 32 -t 1 -tb 1 --no-ppl".split(" "),
    );
    const peer =
      matrix.cpu +
      llama("quantize", "--imatrix", out("imatrix.gguf"), given.gguf, out("iq4.gguf"), "IQ4_NL", 1)
        .cpu;
    const one = quantize(1, "fast");
    row("`--effort fast`, against llama.cpp's imatrix and IQ4_NL, s", one.cpu, peer, 0.5);
    row("Its memory, against llama.cpp's, MB", one.megabytes, matrix.megabytes, 450 / 550);
    row("On two threads, against one, s", quantize(2, "fast").wall, one.wall, 1 / 1.8);
    const script = `import { quantize } from "hexquant"; const [model, path, budget] = process.argv.slice(1);
      (await quantize(model, { calibration: { path }, calibrationOnly: true, budget, effort: "fast", report: false })).dispose();`;
    row(
      "In Node, against native llama.cpp, s",
      timed(
        process.execPath,
        "--input-type=module",
        "-e",
        script,
        given.model,
        given.calib,
        given.budget,
      ).cpu,
      peer,
      1.5,
    );
    // Enough for its four windows, and short enough for an argument.
    const options = {
      calibration: readFileSync(given.calib, "utf8").slice(0, 30_000),
      calibrationOnly: true,
      budget: given.budget,
      effort: "fast",
      device: "cpu",
      report: false,
    };
    const browser = timed(
      process.execPath,
      join(root, "scripts/in-browser.mjs"),
      given.model,
      out("browser.hexq"),
      JSON.stringify(options),
    );
    row("In Chromium, s", Number(/(\d+) CPU s/.exec(browser.stdout)[1]), peer, 1.5);
  },
  standard: () =>
    row(
      "`--effort standard`, against llm-compressor's GPTQ, s",
      quantize(1, "standard").cpu,
      python("gptq", given.model, given.calib).seconds,
      1,
    ),
  run() {
    llama("quantize", given.gguf, out("q4.gguf"), "Q4_0", 1);
    const [prefill, decode] = JSON.parse(
      llama("bench", "-m", out("q4.gguf"), ..."-t 1 -p 512 -n 128 -r 2 -o json".split(" ")).stdout,
    );
    const reply = (prompt, tokens) =>
      hexquant(1, "run", out("fast.hexq"), "--raw", "--prompt", prompt, "--max-tokens", tokens)
        .stderr;
    // SmolLM2 has a token for each digit.
    const seconds = /first after ([\d.]+) s/.exec(reply("31415926".repeat(64), 1))[1];
    row(
      "`run`, prefill, against llama.cpp's Q4_0, ms a token",
      (1e3 * seconds) / 512,
      1e3 / prefill.avg_ts,
      1,
    );
    row(
      "`run`, decode, ms a token",
      1e3 / /([\d.]+) a second/.exec(reply("1, 2, 3, 4,", 128))[1],
      1e3 / decode.avg_ts,
      1,
    );
  },
  eval() {
    const ours = hexquant(
      1,
      "eval",
      out("fast.hexq"),
      "--reference",
      given.model,
      "--data",
      given.data,
      "--json",
    );
    row(
      `\`eval\` (KL ${JSON.parse(ours.stdout).kl.toFixed(4)}), against \`transformers\`, s`,
      ours.cpu,
      python("score", given.model, given.data).seconds,
      0.5,
    );
  },
  mimi() {
    if (!existsSync(out("mimi.hexq")))
      hexquant(
        1,
        "quantize",
        given.codec,
        "-o",
        out("mimi.hexq"),
        "--recipe",
        "mimi-w4-conv8",
        "--effort",
        "fast",
        "--no-report",
      );
    for (const [name, seconds] of Object.entries(python("mimi", given.codec, given.audio))) {
      const files = name.startsWith("encode")
        ? [given.audio, "-o", out("codes.npy")]
        : [out("codes.npy"), "-o", out("decoded.wav")];
      row(
        `Mimi \`${name}\`, against \`transformers\`, s`,
        hexquant(1, ...name.split(" "), out("mimi.hexq"), ...files).cpu,
        seconds,
        0.5,
      );
    }
  },
};

mkdirSync(given.out, { recursive: true });
console.log("| What | Ours | Peer | Ratio | Target, at most |\n|---|---|---|---|---|");
for (const group of positionals.length > 0 ? positionals : Object.keys(GROUPS)) GROUPS[group]();
