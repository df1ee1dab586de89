// `core/src/typescript.rs` writes this file from the Rust types. Edit those, and not this.

import type { ModelConfig, Settings } from "./types.js";

export type Device = "auto" | "cpu" | "gpu";

export type DeviceInfo = {
/**
 * `cpu` or `gpu`.
 */
backend: "cpu" | "gpu", name: string,
/**
 * Whether a GPU is emulated on the CPU.
 */
software: boolean, };

export type Block = { index: number, count: number,
/**
 * The error that it adds to a few positions, as a share of their size. The block that ends a codec's
 * encoder has none, since its output is codebook indices.
 */
error: number | null, };

export type DeviceCheck = { device: DeviceInfo,
/**
 * The kernels that disagree with their twins. A device with any must not be used.
 */
failed: Array<string>, gflops: number, };

export type Effort = "fast" | "standard" | "max";

export type Plan = {
/**
 * If there is one, measurement will choose some formats, and the sizes are ceilings.
 */
budget: Budget | null,
/**
 * Roughly the peak, on the CPU backend.
 */
quantize_memory_bytes: number,
/**
 * The file, any download, and the activations that are kept for resuming or don't fit in memory.
 */
quantize_disk_bytes: number,
/**
 * Roughly the arithmetic of the matrix products, which take most of the time.
 */
quantize_flops: number, model: ModelConfig,
/**
 * Whether the model is an audio codec. If so, a token or a position below is a frame.
 */
codec: boolean, tensors: Array<TensorSummary>,
/**
 * The mean over the linear layers, with their scales.
 */
bits_per_weight: number,
/**
 * The file's size. With a budget, it is the most that the file will take.
 */
file_bytes: number,
/**
 * The weights that the NPU reads for each token.
 */
bytes_per_token: number, kv_formats: Array<KvFormat>, kv_bytes_per_position: number, context: number,
/**
 * The NPU's weights, the host's embedding table, and a cache of `context` positions.
 */
device_memory_bytes: number,
/**
 * A rough estimate of one step of a reply on a QCS9100's NPU, which gives at least one token. A codec has none.
 */
estimated_step_ms: number | null, };

export type Progress = { stage: Stage,
/**
 * The share of this stage that is done.
 */
fraction: number,
/**
 * Whether this goes on from where an earlier run stopped.
 */
resumed: boolean,
/**
 * While quantizing, this is the block that has just been finished, if one has.
 */
block: Block | null, };

export type Stage = "download" | "measure" | "quantize" | "report";

/**
 * The operator kinds that a recipe's rules select by.
 */
export type OpKind = "embedding" | "linear" | "head" | "convolution" | "codebook" | "rotation" | "norm" | "add" | "mul" | "sigmoid" | "activation" | "rope" | "attention" | "kv-cache";

export type KvFormat = "int8" | "int8-per-token" | "int16";

export type Precision = "uint8" | "uint16" | "fp16";

export type Budget = string;

export type Granularity = "tensor" | "channel" | "block";

/**
 * How an activation's range is drawn from the calibration text.
 */
export type Observer = "min-max" | "moving-average" | "mse";

/**
 * An unanchored regular expression.
 */
export type Pattern = string;

/**
 * A type names the bits of the activations, and then those of the weights.
 */
export type QuantType = "16a16w" | "16a8w" | "16a4w" | "8a8w" | "8a4w" | "fp16";

export type Recipe = {
/**
 * A preset to start from. Parsing folds it in.
 */
extends?: string,
/**
 * Lets measurement choose the formats of the linear layers within this size and, if it is in bytes, those of
 * the embedding and the head.
 */
budget?: Budget,
/**
 * Keeps what the budget chooses within this estimated time for a step of a reply, in milliseconds.
 */
max_step_ms?: number, rotation?: Rotation, default?: Settings, rule?: Array<Rule>, };

/**
 * Which of [`crate::models::Transforms`] to apply.
 */
export type Rotation = { residual?: boolean, feed_forward?: boolean, keys?: boolean, fold_gains?: boolean, };

/**
 * A rule changes only the settings that it names.
 */
export type Rule = { op?: OpKind | OpKind[], path?: Pattern, type?: QuantType, granularity?: Granularity, block?: 16 | 32 | 64, observer?: Observer, symmetric?: boolean, kv?: KvFormat, priority?: number, note?: string, };

export type Summary = {
/**
 * Whether the model is an audio codec. If so, a token or a position below is a frame.
 */
codec: boolean, tensors: Array<TensorSummary>,
/**
 * The mean over the linear layers, with their scales.
 */
bits_per_weight: number,
/**
 * The file's size. With a budget, it is the most that the file will take.
 */
file_bytes: number,
/**
 * The weights that the NPU reads for each token.
 */
bytes_per_token: number, kv_formats: Array<KvFormat>, kv_bytes_per_position: number, context: number,
/**
 * The NPU's weights, the host's embedding table, and a cache of `context` positions.
 */
device_memory_bytes: number,
/**
 * A rough estimate of one step of a reply on a QCS9100's NPU, which gives at least one token. A codec has none.
 */
estimated_step_ms: number | null, };

export type TensorSummary = { name: string, shape: [number, number], format: string, activations: Precision, bytes: number, bits_per_weight: number,
/**
 * Where the rule that chose the format was written.
 */
rule: string, };

/**
 * A quantized codec against the original.
 */
export type AudioQuality = {
/**
 * The signal-to-quantization-noise ratio of the decoder's waveform, on the same codes, pooled over all the audio.
 */
sqnr_db: number,
/**
 * How often the two encoders choose the same entry of the first codebook, and of any.
 */
first_code_agreement: number, code_agreement: number, codebooks: number, seconds: number, };

/**
 * The activations that passed their static range.
 */
export type Clipping = { edges: number, clipped_edges: number,
/**
 * The edge that went furthest, and its largest value as a multiple of its range.
 */
worst_edge: string | null, worst_ratio: number, };

/**
 * The grades are ordered from the best to the worst.
 */
export type Grade = "excellent" | "good" | "degraded" | "ruined";

/**
 * The mean KL of the positions `start..end`.
 */
export type PositionError = { start: number, end: number, kl: number, };

/**
 * The quantized model's predictions against the float model's, on the same tokens.
 */
export type Quality = {
/**
 * The mean Kullback-Leibler divergence, KL(float || quantized), in nats.
 */
kl: number,
/**
 * The standard error of `kl` over windows. One window gives none.
 */
kl_se: number | null,
/**
 * The quantized model's perplexity.
 */
ppl: number,
/**
 * The float model's perplexity.
 */
ref_ppl: number,
/**
 * How often both models rank the same token first.
 */
top1: number, windows: number,
/**
 * The context length that was checked.
 */
window_len: number,
/**
 * How many positions were scored. Of a conversation, only the replies are.
 */
tokens: number, by_position: Array<PositionError>, };

export type Report = { grade: Grade,
/**
 * The grade in plain words, with the likely cause and a remedy if it is poor.
 */
verdict: string,
/**
 * After each layer, the error of the residual stream as a share of its size, averaged over positions.
 * A codec has one after each block of the encoder and then of the decoder.
 */
layer_errors: Array<number>, clipping: Clipping, };

export type Sample = { prompt: string, answer: string, };

/**
 * Each setting of [`Sampling`] that is left as `None` follows the model's `generation_config.json`.
 */
export type GenerationOptions = { maxTokens?: number, temperature?: number, topK?: number, topP?: number, minP?: number, repetitionPenalty?: number,
/**
 * This is taken once from the logit of each token that the reply has had.
 */
presencePenalty?: number,
/**
 * This is taken from a token's logit for each time that the reply has had it.
 */
frequencyPenalty?: number,
/**
 * Asks for each token's log-probability, with those of this many of the likeliest.
 */
logprobs?: number, seed?: number,
/**
 * Asks a model that can think aloud to answer at once.
 */
noThink?: boolean, };

export type Logprob = { token: string, logprob: number, };

export type Piece = { "type": "text", "value": string } | { "type": "thinking", "value": string } | { "type": "tool-call", "value": ToolCall } | { "type": "logprobs", "value": TokenLogprobs };

/**
 * A reply, and its figures.
 */
export type Reply = {
/**
 * The answer, without the thinking and the calls.
 */
text: string, thinking: string, tool_calls: Array<ToolCall>,
/**
 * This is empty unless it was asked for.
 */
logprobs: Array<TokenLogprobs>,
/**
 * A reply that was cancelled has none.
 */
stop_reason: StopReason | null, prompt_tokens: number,
/**
 * The cache held this many of the prompt's tokens already.
 */
cached_tokens: number, tokens: number,
/**
 * The model's steps up to the first token.
 */
prompt_steps: number,
/**
 * The model's steps after the first token. They are fewer than the tokens, where guesses were right.
 */
reply_steps: number,
/**
 * How many of the oldest exchanges were dropped to make room for the reply.
 */
forgotten: number, };

export type StopReason = "end" | "max-tokens" | "context-full";

/**
 * These are among the tokens that any grammar allows, before the temperature and the penalties.
 */
export type TokenLogprobs = { token: string, logprob: number,
/**
 * The likeliest comes first.
 */
top_logprobs: Array<Logprob>, };

export type ToolCall = {
/**
 * The message with the result gives this as its `tool_call_id`.
 */
id: string, name: string, arguments: Record<string, unknown>, };
