import { Session } from "./session.js";
import type { GenerateOptions, Message, Report, Run, StopReason, Summary } from "./types.js";
import type { Description } from "./worker.js";

/** A quantized model. Get one from `quantize` or `open`. */
export class Artifact {
  /** The `.hexq` file. */
  readonly blob: Blob;
  readonly summary: Summary;
  /** Null if it was made without one. */
  readonly report: Report | null;
  /** The text of a recipe file that reproduces it. */
  readonly recipe: string;
  /** Null for an artifact that was opened rather than made. */
  readonly run: Run | null;
  readonly #session: Session;

  private constructor(session: Session, blob: Blob, { summary, report, recipe }: Description, run: Run | null) {
    this.#session = session;
    this.blob = blob;
    this.summary = summary;
    this.report = report && { ...report, file_bytes: summary.file_bytes };
    this.recipe = recipe;
    this.run = run;
  }

  /** @internal */
  static async open(blob: Blob, name: string, run: Run | null): Promise<Artifact> {
    const session = new Session();
    try {
      return new Artifact(session, blob, await session.call((api) => api.open(blob, name)), run);
    } catch (error) {
      session.close();
      throw error;
    }
  }

  async save(destination: WritableStream<Uint8Array> | FileSystemFileHandle): Promise<void> {
    await this.blob.stream().pipeTo("createWritable" in destination ? await destination.createWritable() : destination);
  }

  /** Yields a reply in pieces, from the simulator, and returns why it stopped. */
  async *generate(prompt: string | Message[], options: GenerateOptions = {}): AsyncGenerator<string, StopReason> {
    const { raw, ...settings } = options;
    const messages = typeof prompt === "string" ? [{ role: "user", content: prompt }] : prompt;
    const request = { ...withoutUndefined(settings), ...(raw ? { raw: prompt } : { messages }) };
    const id = await this.#session.call((api) => api.startReply(request));
    try {
      for (;;) {
        const next = await this.#session.call(async (api) => await api.continueReply(id));
        if (next.done) return next.value;
        yield next.value;
      }
    } finally {
      // If the artifact has been disposed, the reply is gone already.
      await this.#session.call((api) => api.endReply(id)).catch(() => undefined);
    }
  }

  /** Ends its worker. `blob` and `save` still work. */
  dispose(): void {
    this.#session.close();
  }
}

function withoutUndefined(object: object): object {
  return Object.fromEntries(Object.entries(object).filter(([, value]) => value !== undefined));
}
