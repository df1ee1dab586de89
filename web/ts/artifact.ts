import { proxy } from "comlink";
import { host } from "#host";
import type { FileReference } from "./files.js";
import { dataOf, inputOf, withoutUndefined } from "./inputs.js";
import { Model } from "./model.js";
import { Session, typed, withSession } from "./session.js";
import type {
  AudioQuality,
  Data,
  EvaluateOptions,
  ExportOptions,
  Quality,
  Report,
  Run,
  SaveOptions,
  Source,
  Summary,
} from "./types.js";
import type { Description } from "./worker.js";

/** A quantized model. Get one from `quantize` or `open`. */
export class Artifact extends Model {
  /** The `.hexq` file. */
  readonly blob: Blob;
  readonly summary: Summary;
  /** Null if it was made without one. */
  readonly report: Report | null;
  /** The text of a recipe file that reproduces it. */
  readonly recipe: string;
  /** Null for an artifact that was opened rather than made. */
  readonly run: Run | null;
  readonly #file: FileReference;

  private constructor(
    session: Session,
    file: FileReference,
    blob: Blob,
    { model, summary, report, recipe }: Description,
    run: Run | null,
  ) {
    super(session, model);
    this.#file = file;
    this.blob = blob;
    this.summary = summary;
    this.report = report && ({ ...report, file_bytes: summary.file_bytes } as Report);
    this.recipe = recipe;
    this.run = run;
  }

  /** @internal */
  static async open(file: FileReference, run: Run | null, signal?: AbortSignal): Promise<Artifact> {
    const [blob, session] = [await host.blobOf(file.content), new Session()];
    return new Artifact(
      session,
      file,
      blob,
      await session.guard((api) => api.open(file), signal),
      run,
    );
  }

  /** A string is a path in Node, and in a browser the name to download it as. */
  async save(
    destination: WritableStream<Uint8Array> | FileSystemFileHandle | string,
    { force }: SaveOptions = {},
  ): Promise<void> {
    const unforced = this.report?.grade === "ruined" ? "none" : "artifact";
    if (typeof destination === "string")
      return host
        .saveAs(this.blob, destination, force ? "any" : unforced)
        .catch((error: unknown) => Promise.reject(typed(error)));
    await this.blob
      .stream()
      .pipeTo("createWritable" in destination ? await destination.createWritable() : destination);
  }

  /** Scores it against its original, on your own text or audio. */
  async evaluate(
    reference: Source,
    data: Data,
    options: EvaluateOptions = {},
  ): Promise<Quality & AudioQuality> {
    const { endpoint, token, signal, onProgress, ...settings } = options;
    const [input, files] = [await inputOf(reference, { endpoint, token }), await dataOf(data)];
    const listener = proxy((fraction: number) => void onProgress?.(fraction));
    const scoring = withSession(
      (api) =>
        api
          .open(this.#file)
          .then(() => api.evaluate(input, files, withoutUndefined(settings), listener)),
      signal,
    );
    return scoring as Promise<Quality & AudioQuality>;
  }

  /** The files of a float32 checkpoint for `transformers`, or of the ONNX graphs. */
  async export(
    format: "hf" | "onnx",
    { signal, ...settings }: ExportOptions = {},
  ): Promise<File[]> {
    const files = await withSession(
      (api) =>
        api.open(this.#file).then(() => api.export({ format, ...withoutUndefined(settings) })),
      signal,
    );
    return files.map(([name, blob]) => new File([blob], name));
  }
}
