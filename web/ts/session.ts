// One worker, and calls to it that fail rather than hang when it dies.

import { type Remote, wrap } from "comlink";
import { host } from "#host";
import type { Configuration } from "./types.js";
import type { WorkerApi } from "./worker.js";

const CODES = [
  "io",
  "bad-input",
  "unsupported",
  "bad-recipe",
  "bad-artifact",
  "device",
  "busy",
  "disposed",
  "internal",
] as const;
export type ErrorCode = (typeof CODES)[number];

/** The message is for people; the code is for programs, and never changes. */
export class HexquantError extends Error {
  override readonly name = "HexquantError";
  readonly code: ErrorCode;

  constructor(code: ErrorCode, message: string) {
    super(message);
    this.code = code;
  }
}

export function typed(thrown: unknown): HexquantError {
  if (thrown instanceof HexquantError) return thrown;
  const { name, message } = thrown instanceof Error ? thrown : new Error(String(thrown));
  // Node's own failures to use a file begin with their code, such as ENOENT.
  return new HexquantError(
    CODES.find((code) => code === name) ?? (/^E[A-Z]+:/.test(message) ? "io" : "internal"),
    message,
  );
}

let configuration: Configuration = {};

/** Says where the package's own files are, for later calls, if they are not beside its module. */
export function configure(urls: Configuration): void {
  configuration = { ...configuration, ...urls };
}

const absolute = (url: string | URL | undefined): string | undefined =>
  url && String(new URL(url, globalThis.location?.href));

/** @internal */
export class Session {
  readonly #worker;
  readonly #api: Remote<WorkerApi>;
  readonly #started: Promise<void>;
  readonly #closed = new AbortController();
  #calls = 0;

  constructor() {
    const { workerUrl, wasmUrl, dataUrl } = configuration;
    this.#worker = host.spawn(absolute(workerUrl), (cause) => {
      this.close(
        new HexquantError(
          "internal",
          `hexquant's worker stopped (${cause}). It may be out of memory.`,
        ),
      );
    });
    this.#api = wrap<WorkerApi>(this.#worker.endpoint);
    this.#started = this.#api.start({ wasm: absolute(wasmUrl), data: absolute(dataUrl) });
  }

  call<T>(action: (api: Remote<WorkerApi>) => Promise<T>): Promise<T> {
    const { signal } = this.#closed;
    return new Promise((resolve, reject) => {
      signal.throwIfAborted();
      const onClose = (): void => reject(signal.reason);
      signal.addEventListener("abort", onClose);
      this.#worker.hold(++this.#calls > 0);
      this.#started
        .then(() => action(this.#api))
        .finally(() => {
          signal.removeEventListener("abort", onClose);
          this.#worker.hold(--this.#calls > 0);
        })
        .then(resolve, (thrown: unknown) => reject(typed(thrown)));
    });
  }

  /** Frees all of the worker's memory, on the GPU too. Calls under way, and later ones, fail with `reason`. */
  close(reason: unknown = new HexquantError("disposed", "this model has been disposed")): void {
    this.#worker.terminate();
    this.#closed.abort(reason);
  }

  /** Runs `action`, and closes the session if that fails or is cancelled. */
  async guard<T>(action: (api: Remote<WorkerApi>) => Promise<T>, signal?: AbortSignal): Promise<T> {
    const onAbort = (): void => this.close(signal?.reason);
    signal?.addEventListener("abort", onAbort);
    const result = this.call(action);
    if (signal?.aborted) onAbort();
    try {
      return await result;
    } catch (error) {
      this.close();
      throw error;
    } finally {
      signal?.removeEventListener("abort", onAbort);
    }
  }
}

/**
 * Runs one job in a worker of its own. WebAssembly memory never shrinks, so that is how it is given back.
 * @internal
 */
export async function withSession<T>(
  action: (api: Remote<WorkerApi>) => Promise<T>,
  signal?: AbortSignal,
): Promise<T> {
  signal?.throwIfAborted();
  const session = new Session();
  return session.guard(action, signal).finally(() => session.close());
}
