// A picture of a clip, with time from left to right and pitch from bottom to top.

import FFT from "fft.js";
import type { JSX } from "preact";
import { useEffect, useRef } from "preact/hooks";

/** Each column shows the spectrum of this many samples. */
const COLUMN_SAMPLES = 512;
const COLUMNS = 600;
const ROWS = COLUMN_SAMPLES / 2;
const DARKEST_DECIBELS = -48;
const BRIGHTEST_DECIBELS = 24;
const BYTES_PER_PIXEL = 4;

/** The samples fade in and out along a Hann curve, so that the cuts add no false tones. */
function faded(samples: Float32Array, start: number): number[] {
  return Array.from({ length: COLUMN_SAMPLES }, (_, index) => {
    const gain = Math.sin((Math.PI * index) / COLUMN_SAMPLES) ** 2;
    return gain * (samples[start + index] ?? 0);
  });
}

/** The result is 0 for the darkest and 1 for the brightest. `spectrum` holds complex pairs. */
function brightnessOf(spectrum: number[], bin: number): number {
  const real = spectrum[2 * bin] ?? 0;
  const imaginary = spectrum[2 * bin + 1] ?? 0;
  const decibels = 20 * Math.log10(Math.hypot(real, imaginary));
  return Math.max(0, (decibels - DARKEST_DECIBELS) / (BRIGHTEST_DECIBELS - DARKEST_DECIBELS));
}

/** Blue rises first and red last, so the colours go from navy through blue to white. */
function colourOf(brightness: number): number[] {
  const red = 14 + 260 * brightness ** 2.2;
  const green = 18 + 240 * brightness ** 1.3;
  const blue = 32 + 260 * brightness ** 0.8;
  const opaque = 255;
  return [red, green, blue, opaque];
}

function draw(samples: Float32Array): ImageData {
  const fft = new FFT(COLUMN_SAMPLES);
  const spectrum: number[] = fft.createComplexArray();
  const image = new ImageData(COLUMNS, ROWS);
  for (let column = 0; column < COLUMNS; column++) {
    const start = Math.floor((column / COLUMNS) * (samples.length - COLUMN_SAMPLES));
    fft.realTransform(spectrum, faded(samples, start));
    for (let bin = 0; bin < ROWS; bin++) {
      const row = ROWS - 1 - bin;
      const pixel = row * COLUMNS + column;
      image.data.set(colourOf(brightnessOf(spectrum, bin)), BYTES_PER_PIXEL * pixel);
    }
  }
  return image;
}

interface Props {
  title: string;
  samples: Float32Array;
}

export function Spectrogram({ title, samples }: Props): JSX.Element {
  const canvas = useRef<HTMLCanvasElement>(null);
  useEffect(() => {
    const context = canvas.current?.getContext("2d");
    context?.putImageData(draw(samples), 0, 0);
  }, [samples]);
  return (
    <canvas
      ref={canvas}
      width={COLUMNS}
      height={ROWS}
      role="img"
      aria-label={`Spectrogram: ${title}`}
    />
  );
}
