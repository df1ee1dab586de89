// Plays one clip at a time, in a loop.

export class Player {
  readonly #sampleRate: number;
  /** This is made at the first click, since a browser lets no sound start before one. */
  #context: AudioContext | undefined;
  #source: AudioBufferSourceNode | undefined;
  /** The context's time when the silence last ended. */
  #startedAt = 0;

  constructor(sampleRate: number) {
    this.#sampleRate = sampleRate;
  }

  /** Switching clips keeps the place, which is what makes a small difference audible. */
  play(samples: Float32Array): void {
    this.#context ??= new AudioContext();
    const now = this.#context.currentTime;
    if (!this.#source) this.#startedAt = now;
    this.stop();

    const buffer = new AudioBuffer({ length: samples.length, sampleRate: this.#sampleRate });
    buffer.copyToChannel(samples as Float32Array<ArrayBuffer>, 0);
    this.#source = new AudioBufferSourceNode(this.#context, { buffer, loop: true });
    this.#source.connect(this.#context.destination);
    const place = (now - this.#startedAt) % buffer.duration;
    this.#source.start(0, place);
  }

  stop(): void {
    this.#source?.stop();
    this.#source = undefined;
  }

  close(): void {
    void this.#context?.close();
  }
}
