// Objects that come from the core keep its snake_case keys, the same as the command's `--json`.

export type Device = "auto" | "cpu" | "gpu";
export type Effort = "fast" | "standard" | "max";
export type KvFormat = "int8" | "int8-per-token" | "int16";
export type StopReason = "end" | "max-tokens" | "context-full";
export type OpKind =
  | "embedding"
  | "linear"
  | "head"
  | "convolution"
  | "codebook"
  | "rotation"
  | "norm"
  | "add"
  | "mul"
  | "sigmoid"
  | "activation"
  | "rope"
  | "attention"
  | "kv-cache";

/** A model's files, the folder that holds them, its Hugging Face id or address or, in Node, its path. */
export type Source = Iterable<File> | FileSystemDirectoryHandle | string;

/** Plain text, or files of text or audio. In Node, a path may name a file or a folder. */
export type Data = string | Blob | Iterable<File> | { path: string };

export interface Cancellable {
  signal?: AbortSignal;
}

export interface HubOptions {
  /** For a gated model. It is sent to the Hub alone, and is never stored. */
  token?: string;
  /** A mirror of the Hub. */
  endpoint?: string;
}

export interface Configuration {
  workerUrl?: string | URL;
  wasmUrl?: string | URL;
  /** The folder of the built-in text and speech. */
  dataUrl?: string | URL;
}

/** The family, and its sizes by their names in `config.json`. */
export interface ModelConfig {
  family: "llama" | "mimi";
  [setting: string]: unknown;
}

export interface Settings {
  type?: "16a16w" | "16a8w" | "16a4w" | "8a8w" | "8a4w" | "fp16";
  granularity?: "tensor" | "channel" | "block";
  block?: 16 | 32 | 64;
  observer?: "min-max" | "moving-average" | "mse";
  symmetric?: boolean;
  kv?: KvFormat;
  note?: string;
}

export interface Rule extends Settings {
  op?: OpKind | OpKind[];
  /** An unanchored regular expression. */
  path?: string;
  priority?: number;
}

/** The structure of a recipe file. */
export interface Recipe {
  extends?: string;
  budget?: string;
  rotation?: { residual?: boolean; feed_forward?: boolean; keys?: boolean; fold_gains?: boolean };
  default?: Settings;
  rule?: Rule[];
}

export interface PlanOptions extends HubOptions, Cancellable {
  /** A preset's name, the text of a recipe file, or the same as an object. The default is `auto`. */
  recipe?: string | Recipe;
  /** The most that the file may take: bytes, or a size such as `"91.7MB"`. */
  budget?: number | string;
  kv?: KvFormat;
  effort?: Effort;
  windows?: number;
  windowLength?: number;
  /** SpinQuant's `R.bin`, in place of our rotation. */
  rotation?: File;
  /** The bytes of calibration activations to hold in memory. The rest wait on disk. */
  activationMemory?: number;
}

export interface QuantizeOptions extends PlanOptions {
  /** Text, which the built-in chat is blended with or, for a codec, audio in place of the built-in speech. */
  calibration?: Data;
  /** Uses that text alone, as other quantizers do. Plain text then makes chat worse. */
  calibrationOnly?: boolean;
  device?: Device;
  /** What `storedRuns` calls the model. The default is its id, or its folder's name. */
  name?: string;
  seed?: number;
  /** Whether to score the result. The default is true. */
  report?: boolean;
  onProgress?: (progress: Progress) => void;
}

export interface EvaluateOptions extends HubOptions, StreamOptions {
  windows?: number;
  windowLength?: number;
  onProgress?: (fraction: number) => void;
}

export interface SaveOptions {
  /** In Node, replaces a file that hexquant did not make, and lets a ruined model replace one that it did. */
  force?: boolean;
}

export interface ExportOptions extends Cancellable {
  /** For ONNX: the positions that the cache holds, or the codebooks in use. */
  context?: number;
  codebooks?: number;
}

export interface StreamOptions extends Cancellable {
  /** The default is 8. */
  codebooks?: number;
  device?: Device;
}

export interface EncodeOptions extends StreamOptions {
  /** Of the samples that are given. The default is the codec's own, 24,000. */
  sampleRate?: number;
}

export interface Codes {
  codebooks: number;
  /** Frame by frame. */
  values: Uint16Array;
}

export interface GenerateOptions extends Cancellable {
  maxTokens?: number;
  /** Zero always takes the likeliest token. This and the next four default to the model's `generation_config.json`. */
  temperature?: number;
  topK?: number;
  topP?: number;
  minP?: number;
  repetitionPenalty?: number;
  /** Asks a model that can think aloud to answer at once. */
  noThink?: boolean;
  seed?: number;
  /** Continue a string as it is, without the chat template. */
  raw?: boolean;
  device?: Device;
}

export interface Message {
  role: string;
  content: string;
}

export interface DeviceInfo {
  backend: "cpu" | "gpu";
  name: string;
  software: boolean;
}

export interface DeviceCheck {
  device: DeviceInfo;
  /** The WebGPU adapter that there is, whether or not it would be used. */
  adapter: DeviceInfo | null;
  /** The kernels that disagree with their CPU twins. A device with any must not be used. */
  failed: string[];
  gflops: number;
}

export interface Progress {
  stage: "download" | "measure" | "quantize" | "report";
  /** The share of this stage that is done. */
  fraction: number;
  /** Whether this goes on from where an earlier run stopped. */
  resumed: boolean;
  /** The block that has just been finished, with the error that it adds, as a share of the signal. */
  block: { index: number; count: number; error: number | null } | null;
  device: DeviceInfo;
}

/** How an artifact was just made. */
export interface Run {
  device: DeviceInfo;
  /** The shaders that ran: zero on the CPU. */
  dispatches: number;
  /** Why there is no report, if one was asked for. */
  report_failure: string | null;
}

/** A run that the browser keeps. */
export interface StoredRun {
  id: string;
  /** Its Hugging Face id, or its folder's name where that is known. */
  model: string;
  fromHub: boolean;
  /** The options that resume it, but for a token and any files. */
  options: QuantizeOptions;
  bytes: number;
  /** In milliseconds since 1970. */
  modified: number;
  /** The `.hexq` file, or null if the run is unfinished. */
  artifact: Blob | null;
}

export interface Summary {
  /** Whether it is an audio codec. If so, a token or a position below is a frame. */
  codec: boolean;
  tensors: {
    name: string;
    shape: [number, number];
    format: string;
    activations: "uint8" | "uint16" | "fp16";
    bytes: number;
    bits_per_weight: number;
    rule: string;
  }[];
  bits_per_weight: number;
  file_bytes: number;
  bytes_per_token: number;
  kv_formats: KvFormat[];
  kv_bytes_per_position: number;
  context: number;
  device_memory_bytes: number;
}

export interface Plan extends Summary {
  /** If there is one, the sizes are ceilings. */
  budget: string | null;
  quantize_memory_bytes: number;
  quantize_disk_bytes: number;
  quantize_flops: number;
  model: ModelConfig;
}

/** A language model's figures. A codec has none of them. */
export interface Quality {
  kl: number;
  kl_se: number | null;
  ppl: number;
  ref_ppl: number;
  top1: number;
  windows: number;
  window_len: number;
  /** How many positions were scored. Of a conversation, only the replies are. */
  tokens: number;
  by_position: { start: number; end: number; kl: number }[];
}

/** A codec's figures. A language model has none of them. */
export interface AudioQuality {
  /** Of the decoder alone, on the original's codes. */
  sqnr_db: number;
  first_code_agreement: number;
  code_agreement: number;
  codebooks: number;
  seconds: number;
}

/** Its own figures are from built-in data that calibration never sees. `summary.codec` says which kind they are. */
export interface Report extends Quality, AudioQuality {
  /** The same figures on a held-out part of your calibration data, if there was enough. */
  own_data?: Quality & AudioQuality;
  layer_errors: number[];
  clipping: {
    edges: number;
    clipped_edges: number;
    worst_edge: string | null;
    worst_ratio: number;
  };
  sample: { prompt: string; answer: string };
  grade: "excellent" | "good" | "degraded" | "ruined";
  verdict: string;
  file_bytes: number;
}
