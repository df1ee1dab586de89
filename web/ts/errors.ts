// The package's one error type, and how its code gets out of a worker.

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

/** Node's own failures to use a file begin with their code, such as ENOENT. */
const NODE_FILE_ERROR = /^E[A-Z]+:/;

/** The message is for people; the code is for programs, and never changes. */
export class HexquantError extends Error {
  override readonly name = "HexquantError";
  readonly code: ErrorCode;

  constructor(code: ErrorCode, message: string) {
    super(message);
    this.code = code;
  }
}

/** Makes an error whose name is its code, since a name survives the trip out of a worker. */
export function coded(code: ErrorCode, message: string): Error {
  const error = new Error(message);
  error.name = code;
  return error;
}

/** Turns anything that was thrown into a `HexquantError`. */
export function typed(thrown: unknown): HexquantError {
  if (thrown instanceof HexquantError) return thrown;
  const { name, message } = thrown instanceof Error ? thrown : new Error(String(thrown));
  const code = CODES.find((known) => known === name);
  if (code) return new HexquantError(code, message);
  return new HexquantError(NODE_FILE_ERROR.test(message) ? "io" : "internal", message);
}
