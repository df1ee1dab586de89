// Builds a release into target/dist: the npm tarball, the static site, and the native files that
// this machine can make.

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
/** A build makes only those of these that belong to its platform. */
const NATIVE_FILES = [
  "hexquant",
  "hexquant.exe",
  "libhexquant_c.so",
  "libhexquant_c.dylib",
  "hexquant_c.dll",
  "hexquant_c.dll.lib",
];

/** Copies a build's native files, with the licences and the C header, to a folder of the release. */
function collect(built, name) {
  const folder = join(dist, name);
  for (const file of NATIVE_FILES) {
    if (existsSync(join(built, file))) cpSync(join(built, file), join(folder, file));
  }
  for (const file of ["LICENSE-APACHE", "LICENSE-MIT"]) {
    cpSync(join(root, file), join(folder, file));
  }
  cpSync(join(root, "c-api/include/hexquant.h"), join(folder, "hexquant.h"));
}

rmSync(dist, { recursive: true, force: true });
mkdirSync(dist, { recursive: true });
installTools();

buildWeb();
cpSync(join(root, "www/dist"), join(dist, "site"), { recursive: true });
run("npm", "pack", "--ignore-scripts", "--pack-destination", dist);

buildCommand();
const host = output("rustc", "--print", "host-tuple").trim();
collect(join(target, "release"), host);

const canBuildForBoard = output("aarch64-linux-gnu-gcc", "--version") !== "";
if (canBuildForBoard) {
  buildDeviceRunner("release", "hexquant-c");
  collect(join(target, BOARD, "release"), `${BOARD}-runner`);
}
console.log(`\nThe release is in ${dist}`);
