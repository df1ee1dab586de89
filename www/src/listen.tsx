// A/B listening: a clip through the original codec and through the quantized one, each with its spectrogram.

import FFT from "fft.js";
import type { Model } from "hexquant";
import type { JSX } from "preact";
import { useEffect, useRef, useState } from "preact/hooks";
import type { Tried } from "./chat.js";

const SECONDS = 8;
const WINDOW = 512;
const COLUMNS = 600;
/** Decibels, from black to the brightest. */
const [FLOOR, RANGE] = [-48, 72];

interface Clip {
  title: string;
  samples: Float32Array<ArrayBuffer>;
}

function spectrogram(samples: Float32Array): ImageData {
  const [fft, image] = [new FFT(WINDOW), new ImageData(COLUMNS, WINDOW / 2)];
  const spectrum: number[] = fft.createComplexArray();
  for (let column = 0; column < COLUMNS; column++) {
    const start = Math.floor((column / COLUMNS) * (samples.length - WINDOW));
    fft.realTransform(
      spectrum,
      Array.from(
        { length: WINDOW },
        (_, index) => (samples[start + index] ?? 0) * Math.sin((Math.PI * index) / WINDOW) ** 2,
      ),
    );
    for (let bin = 0; bin < WINDOW / 2; bin++) {
      const level = Math.max(
        0,
        (20 * Math.log10(Math.hypot(spectrum[2 * bin] ?? 0, spectrum[2 * bin + 1] ?? 0)) - FLOOR) /
          RANGE,
      );
      image.data.set(
        [14 + 260 * level ** 2.2, 18 + 240 * level ** 1.3, 32 + 260 * level ** 0.8, 255],
        4 * ((WINDOW / 2 - 1 - bin) * COLUMNS + column),
      );
    }
  }
  return image;
}

function Spectrogram({ title, samples }: Clip): JSX.Element {
  const canvas = useRef<HTMLCanvasElement>(null);
  useEffect(
    () => canvas.current?.getContext("2d")?.putImageData(spectrogram(samples), 0, 0),
    [samples],
  );
  return (
    <canvas
      ref={canvas}
      width={COLUMNS}
      height={WINDOW / 2}
      role="img"
      aria-label={`Spectrogram: ${title}`}
    />
  );
}

/** Switching clips keeps the place, which is what makes a small difference audible. */
function usePlayer(sampleRate: number): [playing: Clip | undefined, toggle: (clip?: Clip) => void] {
  const [playing, setPlaying] = useState<Clip>();
  const player = useRef<{ context: AudioContext; source?: AudioBufferSourceNode; began: number }>(
    undefined,
  );
  useEffect(() => () => void player.current?.context.close(), []);
  const toggle = (clip?: Clip): void => {
    if (!clip && !player.current) return;
    const own = (player.current ??= { context: new AudioContext(), began: 0 });
    if (!playing) own.began = own.context.currentTime;
    own.source?.stop();
    own.source = undefined;
    setPlaying(clip === playing ? undefined : clip);
    if (!clip || clip === playing) return;
    const buffer = new AudioBuffer({ length: clip.samples.length, sampleRate });
    buffer.copyToChannel(clip.samples, 0);
    own.source = new AudioBufferSourceNode(own.context, { buffer, loop: true });
    own.source.connect(own.context.destination);
    own.source.start(0, (own.context.currentTime - own.began) % buffer.duration);
  };
  return [playing, toggle];
}

export function Listen({ artifact, openOriginal, device }: Tried): JSX.Element {
  const [clips, setClips] = useState<Clip[]>([]);
  const [status, setStatus] = useState("");
  const [playing, toggle] = usePlayer(Number(artifact.config["sampling_rate"]));
  const compare = async (file?: File): Promise<void> => {
    toggle();
    setStatus("Encoding and decoding…");
    try {
      const input = await artifact.readAudio(file, SECONDS);
      const through = async (model: Model): Promise<Float32Array> =>
        model.decode(await model.encode(input, { device }), { device });
      const [original, quantized] = await Promise.all([
        openOriginal?.().then(through) ?? input,
        through(artifact),
      ]);
      setClips([
        { title: openOriginal ? "Original codec" : "Input", samples: original },
        { title: "Quantized", samples: quantized },
      ] as Clip[]);
      setStatus("");
    } catch (error) {
      setStatus((error as Error).message);
    }
  };
  return (
    <section class="card">
      <h3>Listen</h3>
      <div class="row">
        <button class="button small" onClick={() => void compare()}>
          Use sample speech
        </button>
        <label class="button small">
          Use your own clip
          <input
            type="file"
            accept=".wav,.flac,.mp3,.ogg"
            onChange={(event) => void compare(event.currentTarget.files?.[0])}
          />
        </label>
        <span role="status" class="faint">
          {status}
        </span>
      </div>
      {clips.length > 0 && (
        <div class="sides">
          {clips.map((clip) => (
            <figure key={clip.title} class="clip">
              <Spectrogram {...clip} />
              <button
                class="button small"
                aria-pressed={playing === clip}
                onClick={() => toggle(clip)}
              >
                {playing === clip ? "Stop" : "Play"}: {clip.title}
              </button>
            </figure>
          ))}
        </div>
      )}
    </section>
  );
}
