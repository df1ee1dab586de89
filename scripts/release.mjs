// Builds a release into target/dist: the npm tarball, the static site, and the native files that this machine can make.

import { cpSync, existsSync, mkdirSync, rmSync } from "node:fs";
import { join } from "node:path";
import {
  BOARD,
  buildCommand,
  buildDeviceRunner,
  buildWeb,
  installTools,
  output,
  root,
  run,
  target,
} from "./steps.mjs";

const dist = join(target, "dist");
const NATIVE = [
  "hexquant",
  "hexquant.exe",
  "libhexquant_c.so",
  "libhexquant_c.dylib",
  "hexquant_c.dll",
  "hexquant_c.dll.lib",
];

function collect(triple, built) {
  for (const name of NATIVE.filter((file) => existsSync(join(built, file))))
    cpSync(join(built, name), join(dist, triple, name));
  for (const name of ["LICENSE-APACHE", "LICENSE-MIT"])
    cpSync(join(root, name), join(dist, triple, name));
  cpSync(join(root, "c-api/include/hexquant.h"), join(dist, triple, "hexquant.h"));
}

rmSync(dist, { recursive: true, force: true });
mkdirSync(dist, { recursive: true });
installTools();
buildWeb();
cpSync(join(root, "www/dist"), join(dist, "site"), { recursive: true });
run("npm", "pack", "--ignore-scripts", "--pack-destination", dist);
buildCommand();
collect(output("rustc", "--print", "host-tuple").trim(), join(target, "release"));
if (output("aarch64-linux-gnu-gcc", "--version")) {
  buildDeviceRunner("release", "hexquant-c");
  collect(`${BOARD}-runner`, join(target, BOARD, "release"));
}
console.log(`\nThe release is in ${dist}`);
