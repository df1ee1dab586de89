import { join } from "node:path";
import { buildCommand, buildWeb, installTools, run, target } from "./steps.mjs";

installTools();
buildWeb();
buildCommand();
console.log(`\nThe command is ${join(target, "release/hexquant")}`);
run("npx", "vite", "preview", "www", ...process.argv.slice(2));
