// Two local servers that play a gated Hub and the storage that it redirects to.

import { existsSync, readFileSync } from "node:fs";
import { createServer } from "node:http";
import { basename, join } from "node:path";

export const TOKEN = "hf_notarealtoken";
/** Storage fails one request in this many, as the real one sometimes does. */
const FAILURE_PERIOD = 9;
const CORS = {
  "access-control-allow-origin": "*",
  "access-control-allow-headers": "authorization, range",
  "access-control-expose-headers": "*",
};

async function serve(reply) {
  const server = createServer((request, response) => {
    const [status, headers, body] = request.method === "OPTIONS" ? [204] : reply(request);
    response.writeHead(status, { ...CORS, ...headers }).end(body);
  });
  await new Promise((resolve) => server.listen(0, "127.0.0.1", resolve));
  server.unref();
  return `http://127.0.0.1:${server.address().port}`;
}

/** Serves `folder` as owner/tiny. `storageRequests` gets the headers of each request that storage sees. */
export async function gatedHub(folder) {
  const storageRequests = [];
  const storage = await serve(({ url, headers }) => {
    storageRequests.push(headers);
    if (storageRequests.length % FAILURE_PERIOD === 0) return [503];
    if (!existsSync(join(folder, basename(url)))) return [404];
    const file = readFileSync(join(folder, basename(url)));
    const [first, last] = headers.range.match(/\d+/g).map(Number);
    const part = file.subarray(first, last + 1);
    return [
      206,
      { etag: '"1"', "content-range": `bytes ${first}-${first + part.length - 1}/${file.length}` },
      part,
    ];
  });
  const endpoint = await serve(({ url, headers }) =>
    headers.authorization === `Bearer ${TOKEN}` && url.startsWith("/owner/tiny/resolve/main/")
      ? [302, { location: `${storage}/${basename(url)}` }]
      : [401],
  );
  return { endpoint, storageRequests };
}
