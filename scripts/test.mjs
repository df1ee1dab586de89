import { readdirSync } from "node:fs";
import { join } from "node:path";
import { buildWeb, installTools, root, run, WASM } from "./steps.mjs";
import { downloadModel, installLinters, installSystemPackages, modelFolder } from "./test-setup.mjs";

installTools();
installLinters();
installSystemPackages();
await downloadModel();
process.env.HEXQUANT_TEST_MODEL = modelFolder;
// Mesa's GPU chooser prints errors when there is no desktop session.
process.env.NODEVICE_SELECT = "1";

const clippy = (...args) => run("cargo", "clippy", "--locked", ...args, "--", "--deny", "warnings");
run("cargo", "fmt", "--all", "--check");
run("npx", "oxlint", "--deny-warnings");
clippy("--workspace", "--exclude", "hexquant-web", "--all-targets");
clippy("--package", "hexquant", "--no-default-features");
clippy("--package", "hexquant-web", "--target", WASM);

// Also builds the command, and installs the QNN runtime.
run("cargo", "test", "--locked", "--release");
buildWeb();
const browserTests = readdirSync(join(root, "tests")).filter((file) => file.endsWith(".test.mjs"));
run(process.execPath, "--test", "--test-concurrency=1", ...browserTests.map((file) => join("tests", file)));
