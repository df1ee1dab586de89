// Pushes a whole array through a stream, a piece at a time.

interface Numbers<Self> extends ArrayLike<number> {
  slice(start: number, end: number): Self;
  set(values: ArrayLike<number>, at: number): void;
}

type ArrayType<T> = new (length: number) => T;

function inPieces<T extends Numbers<T>>(whole: T, pieceLength: number): ReadableStream<T> {
  let start = 0;
  return new ReadableStream<T>({
    pull(controller) {
      if (start >= whole.length) return controller.close();
      const piece = whole.slice(start, start + pieceLength);
      start += pieceLength;
      controller.enqueue(piece);
    },
  });
}

function joined<T extends Numbers<T>>(pieces: T[], type: ArrayType<T>): T {
  const length = pieces.reduce((total, piece) => total + piece.length, 0);
  const whole = new type(length);
  let at = 0;
  for (const piece of pieces) {
    whole.set(piece, at);
    at += piece.length;
  }
  return whole;
}

/** Resolves to all that comes out of `stream`, as one array of `outputType`. */
export async function pump<In extends Numbers<In>, Out extends Numbers<Out>>(
  input: In,
  pieceLength: number,
  stream: ReadableWritablePair<Out, In>,
  outputType: ArrayType<Out>,
): Promise<Out> {
  const pieces: Out[] = [];
  const collector = new WritableStream<Out>({
    write(piece) {
      pieces.push(piece);
    },
  });
  await inPieces(input, pieceLength).pipeThrough(stream).pipeTo(collector);
  return joined(pieces, outputType);
}
