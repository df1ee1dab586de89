import { oneFile, withoutUndefined } from "./inputs.js";
import type { Session } from "./session.js";
import type {
  Codes,
  EncodeOptions,
  GenerateOptions,
  Message,
  ModelConfig,
  StopReason,
  StreamOptions,
} from "./types.js";

/** The seconds of audio in one call to the worker, so that a long clip can be cancelled. */
const PIECE_SECONDS = 10;

/** A model that can be run: an `Artifact`, or an original in float from `openOriginal`. */
export class Model {
  readonly config: ModelConfig;
  readonly #session: Session;

  /** @internal */
  constructor(session: Session, config: ModelConfig) {
    this.#session = session;
    this.config = config;
  }

  /** Yields a reply in pieces, and returns why it stopped. */
  async *generate(
    prompt: string | Message[],
    options: GenerateOptions = {},
  ): AsyncGenerator<string, StopReason> {
    const { raw, signal, ...settings } = options;
    const messages = typeof prompt === "string" ? [{ role: "user", content: prompt }] : prompt;
    const request = { ...withoutUndefined(settings), ...(raw ? { raw: prompt } : { messages }) };
    const id = await this.#session.call((api) => api.startReply(request));
    try {
      for (;;) {
        signal?.throwIfAborted();
        const next = await this.#session.call(async (api) => await api.continueReply(id));
        if (next.done) return next.value;
        yield next.value;
      }
    } finally {
      await this.#release(id);
    }
  }

  /** Mono samples in, in pieces of any length. The codes of whole frames out, frame by frame. */
  encoder(options: EncodeOptions = {}): TransformStream<Float32Array, Uint16Array> {
    return this.#stream(options, (id, samples) =>
      this.#session.call((api) => api.encode(id, samples)),
    );
  }

  /** The codes of whole frames in, frame by frame. Samples out. */
  decoder(options: StreamOptions = {}): TransformStream<ArrayLike<number>, Float32Array> {
    return this.#stream(options, (id, codes) =>
      this.#session.call((api) => api.decode(id, Float64Array.from(codes ?? []))),
    );
  }

  /** Encodes a whole clip: samples, or a WAV, FLAC, MP3 or Ogg Vorbis file. */
  async encode(
    audio: Float32Array | Blob | { path: string },
    options: EncodeOptions = {},
  ): Promise<Codes> {
    const isSamples = audio instanceof Float32Array;
    const samples = isSamples ? audio : await this.readAudio(audio);
    const codebooks = options.codebooks ?? Math.min(8, Number(this.config["num_quantizers"]));
    const encoder = this.encoder({
      ...options,
      sampleRate: isSamples ? options.sampleRate : undefined,
    });
    return { codebooks, values: await pump(samples, 24_000 * PIECE_SECONDS, encoder, Uint16Array) };
  }

  async decode({ codebooks, values }: Codes, options: StreamOptions = {}): Promise<Float32Array> {
    return pump(
      values,
      12 * PIECE_SECONDS * codebooks,
      this.decoder({ ...options, codebooks }),
      Float32Array,
    );
  }

  /** A file's samples, as mono at the codec's rate. With no file, a sample of synthesized speech. */
  async readAudio(file?: Blob | { path: string }, seconds = Infinity): Promise<Float32Array> {
    const reference = file && (await oneFile(file));
    return this.#session.call((api) => api.readAudio(reference, seconds));
  }

  /** Reads NumPy's `.npy`. */
  async readCodes(file: Blob | { path: string }): Promise<Codes> {
    const reference = await oneFile(file);
    return this.#session.call((api) => api.readCodes(reference));
  }

  /** A `.npy` file of shape (1, codebooks, frames), which the original model decodes. */
  async writeCodes({ codebooks, values }: Codes): Promise<Blob> {
    return new Blob([
      (await this.#session.call((api) =>
        api.writeCodes(codebooks, Float64Array.from(values)),
      )) as Uint8Array<ArrayBuffer>,
    ]);
  }

  /** Ends its worker. An artifact's `blob` and `save` still work. */
  dispose(): void {
    this.#session.close();
  }

  /** `step` gets no input when the stream ends. */
  #stream<In, Out extends { length: number }>(
    { signal, ...settings }: EncodeOptions,
    step: (id: number, input?: In) => Promise<Out>,
  ): TransformStream<In, Out> {
    let id = 0;
    const advance = async (
      input: In | undefined,
      controller: TransformStreamDefaultController<Out>,
    ): Promise<void> => {
      try {
        signal?.throwIfAborted();
        const output = await step(id, input);
        if (output.length > 0) controller.enqueue(output);
      } catch (error) {
        await this.#release(id);
        throw error;
      }
    };
    const transformer = {
      start: async () =>
        void (id = await this.#session.call((api) => api.startStream(withoutUndefined(settings)))),
      transform: advance,
      flush: (controller: TransformStreamDefaultController<Out>) =>
        advance(undefined, controller).then(() => this.#release(id)),
      cancel: () => this.#release(id),
    };
    return new TransformStream(transformer);
  }

  /** If the model has been disposed, what `id` stood for is gone already. */
  async #release(id: number): Promise<void> {
    await this.#session.call((api) => api.release(id)).catch(() => undefined);
  }
}

interface Numbers<Self> extends ArrayLike<number> {
  slice(start: number, end: number): Self;
  set(values: ArrayLike<number>, at: number): void;
}

async function pump<In extends Numbers<In>, Out extends Numbers<Out>>(
  input: In,
  step: number,
  stream: ReadableWritablePair<Out, In>,
  kind: new (length: number) => Out,
): Promise<Out> {
  let start = 0;
  const source = new ReadableStream<In>({
    pull: (controller) =>
      start < input.length
        ? controller.enqueue(input.slice(start, (start += step)))
        : controller.close(),
  });
  const parts: Out[] = [];
  await source
    .pipeThrough(stream)
    .pipeTo(new WritableStream({ write: (part) => void parts.push(part) }));
  const whole = new kind(parts.reduce((total, { length }) => total + length, 0));
  parts.reduce((at, part) => (whole.set(part, at), at + part.length), 0);
  return whole;
}
