// One clip through the original codec and through the quantized one, to hear and to see.

import type { Model } from "hexquant";
import type { JSX } from "preact";
import { useEffect, useState } from "preact/hooks";
import type { Tried } from "./chat.js";
import { AUDIO_EXTENSIONS } from "./expert.js";
import { messageOf } from "./format.js";
import { Player } from "./player.js";
import { Spectrogram } from "./spectrogram.js";

const CLIP_SECONDS = 8;

interface Clip {
  title: string;
  samples: Float32Array;
}

/** With no file, it takes the built-in speech. With no original, the input stands in for it. */
async function makeClips({ artifact, openOriginal, device }: Tried, file?: File): Promise<Clip[]> {
  const input = await artifact.readAudio(file, CLIP_SECONDS);
  const through = async (title: string, model: Model): Promise<Clip> => {
    const codes = await model.encode(input, { device });
    return { title, samples: await model.decode(codes, { device }) };
  };
  const reference = async (): Promise<Clip> => {
    if (!openOriginal) return { title: "Input", samples: input };
    return through("Original codec", await openOriginal());
  };
  return Promise.all([reference(), through("Quantized", artifact)]);
}

export function Listen(tried: Tried): JSX.Element {
  const [clips, setClips] = useState<Clip[]>([]);
  const [status, setStatus] = useState("");
  const [playing, setPlaying] = useState<Clip>();
  const [player] = useState(() => new Player(Number(tried.artifact.config["sampling_rate"])));
  useEffect(() => {
    return () => player.close();
  }, []);

  const stop = (): void => {
    player.stop();
    setPlaying(undefined);
  };
  const toggle = (clip: Clip): void => {
    if (clip === playing) return stop();
    player.play(clip.samples);
    setPlaying(clip);
  };
  const compare = async (file?: File): Promise<void> => {
    stop();
    setStatus("Encoding and decoding…");
    try {
      setClips(await makeClips(tried, file));
      setStatus("");
    } catch (error) {
      setStatus(messageOf(error));
    }
  };

  return (
    <section class="card">
      <h3>Listen</h3>
      <div class="row">
        <button class="button small" onClick={() => compare()}>
          Use sample speech
        </button>
        <label class="button small">
          Use your own clip
          <input
            type="file"
            accept={AUDIO_EXTENSIONS.join(",")}
            onChange={(event) => compare(event.currentTarget.files?.[0])}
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
