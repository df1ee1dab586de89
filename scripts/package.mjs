// Bundles the npm package into web/dist: one module and one worker for browsers, and the same for Node.
// Nothing in it names another package, so a plain module script can load it.

import { copyFileSync, readdirSync } from "node:fs";
import { join } from "node:path";
import { build } from "rolldown";

const [ts, dist] = ["ts", "dist"].map((name) => join(import.meta.dirname, "../web", name));
const data = join(import.meta.dirname, "../core/data");

for (const [platform, input, file] of [
  ["browser", "index", "index"],
  ["browser", "worker", "worker"],
  ["node", "index", "node"],
  ["node", "worker", "node-worker"],
]) {
  const alias = {
    "#host": join(ts, platform, "host.ts"),
    "#guest": join(ts, platform, "guest.ts"),
  };
  await build({
    input: join(ts, `${input}.ts`),
    platform,
    tsconfig: false,
    resolve: { alias },
    output: { file: join(dist, `${file}.js`) },
  });
}
copyFileSync(join(ts, "../wasm/hexquant_web_bg.wasm"), join(dist, "hexquant.wasm"));
for (const name of readdirSync(data).filter((file) => /\.(jsonl|ogg)$/.test(file)))
  copyFileSync(join(data, name), join(dist, name));
