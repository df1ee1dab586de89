// The worker: it owns the WebAssembly module, so that the caller's thread never freezes.

import { expose } from "comlink";
import { guest } from "#guest";
import init, * as wasm from "../wasm/hexquant_web.js";
import { coded, type FileReference, type Finished, type LentFile, MemoryFile } from "./files.js";
import type * as types from "./types.js";

/** A model: its files or, if there are none, its id on the Hub. */
export interface Input {
  name: string;
  files: FileReference[];
  rotation?: FileReference | undefined;
  endpoint?: string | undefined;
  token?: string | undefined;
}

export interface Description {
  model: types.ModelConfig;
  summary: types.Summary;
  report: object | null;
  recipe: string;
}

// Each is written out, so that a bundler finds it.
const WASM = new URL("./hexquant.wasm", import.meta.url);
const DATA: Record<string, URL> = {
  "calibration.jsonl": new URL("./calibration.jsonl", import.meta.url),
  "held-out.jsonl": new URL("./held-out.jsonl", import.meta.url),
  "calibration.ogg": new URL("./calibration.ogg", import.meta.url),
  "held-out.ogg": new URL("./held-out.ogg", import.meta.url),
};

let dataUrl: string | undefined;
let opened: wasm.Model | undefined;
const handles = new Map<number, wasm.Reply | wasm.Stream>();
let lastHandle = 0;

async function load(url: string): Promise<Response> {
  const response = await guest.load(url).catch((cause: Error) => cause);
  if (response instanceof Response && response.ok) return response;
  const cause = response instanceof Response ? `status ${response.status}` : response.message;
  throw coded(
    "io",
    `${url} can't be loaded (${cause}). Serve it, or give its address to configure().`,
  );
}

const builtIn = {
  name: "the built-in data",
  async open(name: string): Promise<LentFile> {
    const response = await load(
      dataUrl ? `${dataUrl.replace(/\/?$/, "/")}${name}` : String(DATA[name]),
    );
    return new MemoryFile(name, new Uint8Array(await response.arrayBuffer()));
  },
};

function model(): wasm.Model {
  if (!opened) throw new Error("no model is open");
  return opened;
}

function hold(handle: wasm.Reply | wasm.Stream): number {
  handles.set(++lastHandle, handle);
  return lastHandle;
}

function checkpoint({ name, files, rotation, endpoint, token }: Input): Promise<wasm.Checkpoint> {
  return wasm.Checkpoint.open(
    name,
    files.map(guest.lend),
    rotation && guest.lend(rotation),
    endpoint,
    token,
    guest.account,
  );
}

const api = {
  async start(urls: { wasm?: string; data?: string }): Promise<void> {
    dataUrl = urls.data;
    const response = await load(urls.wasm ?? String(WASM));
    await init({
      module_or_path:
        response.headers.get("content-type") === "application/wasm"
          ? response
          : response.arrayBuffer(),
    });
  },

  checkDevice: (device: types.Device): Promise<types.DeviceCheck> => wasm.checkDevice(device),
  plan: async (input: Input, settings: object): Promise<types.Plan> =>
    wasm.plan(await checkpoint(input), settings),

  async quantize(
    input: Input,
    label: string,
    settings: object,
    data: FileReference[],
    onProgress: (progress: types.Progress) => void,
  ): Promise<Finished<types.Run>> {
    const [source, calibration] = [await checkpoint(input), data.map(guest.lend)];
    const files = [
      ...[...input.files, input.rotation].filter((file) => file !== undefined).map(guest.lend),
      ...calibration,
    ];
    // Wrapped, because WebAssembly calls it through `Function.prototype.call`, which a proxy would forward.
    const listener = (progress: types.Progress): void => onProgress(progress);
    const job = { model: label, files, settings, fromHub: input.files.length === 0 };
    return guest.inRunFolder(job, (folder) =>
      wasm.quantize(source, settings, calibration, builtIn, folder, listener),
    );
  },

  async evaluate(
    input: Input,
    data: FileReference[],
    settings: object,
    onProgress: (fraction: number) => void,
  ): Promise<object> {
    return wasm.evaluate(
      model(),
      await checkpoint(input),
      data.map(guest.lend),
      settings,
      (fraction: number) => onProgress(fraction),
    );
  },

  async open(source: FileReference | Input): Promise<Description> {
    opened = await ("content" in source
      ? wasm.Model.open(guest.lend(source))
      : wasm.Model.original(await checkpoint(source)));
    return opened.describe();
  },

  async export(request: object): Promise<[string, Blob][]> {
    const files = new Map<string, Blob[]>();
    await model().export(request, (name: string) => {
      const parts: Blob[] = [];
      files.set(name, parts);
      return {
        name,
        size: () => 0,
        write: (_: number, bytes: Uint8Array<ArrayBuffer>) => parts.push(new Blob([bytes])),
      };
    });
    return [...files].map(([name, parts]) => [name, new Blob(parts)]);
  },

  startReply: async (request: object): Promise<number> => hold(await model().reply(request)),
  continueReply: (id: number): Promise<IteratorResult<string, types.StopReason>> =>
    (handles.get(id) as wasm.Reply).next(),

  startStream: async (settings: object): Promise<number> => hold(await model().stream(settings)),
  encode: (id: number, samples?: Float32Array): Promise<Uint16Array> =>
    (handles.get(id) as wasm.Stream).encode(samples),
  decode: (id: number, codes: Float64Array): Promise<Float32Array> =>
    (handles.get(id) as wasm.Stream).decode(codes),

  async readAudio(file: FileReference | undefined, seconds: number): Promise<Float32Array> {
    return model().readAudio(file ? guest.lend(file) : await builtIn.open("held-out.ogg"), seconds);
  },
  async readCodes(file: FileReference): Promise<types.Codes> {
    const { codebooks, values } = await model().readCodes(guest.lend(file));
    return { codebooks, values };
  },
  writeCodes: (codebooks: number, values: Float64Array): Uint8Array =>
    model().writeCodes(codebooks, values),

  release(id: number): void {
    handles.get(id)?.free();
    handles.delete(id);
  },
};

export type WorkerApi = typeof api;

expose(api, guest.endpoint);
