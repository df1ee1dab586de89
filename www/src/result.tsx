// The last state: the verdict, where the error lies, a way to try the model, and how to get it onto
// a device.

import {
  type Artifact,
  type AudioQuality,
  type Model,
  openOriginal,
  type Quality,
  type Run,
} from "hexquant";
import type { JSX } from "preact";
import { useEffect, useMemo, useState } from "preact/hooks";
import { Chat, type Tried } from "./chat.js";
import { Deploy } from "./deploy.js";
import type { Chosen } from "./drop.js";
import { deviceName, fileName, messageOf, percent, size } from "./format.js";
import { FormatMap } from "./format-map.js";
import { Listen } from "./listen.js";
import { Alert, type Figure, Figures } from "./parts.js";

/** Even a layer with no error has a cell that can be seen. */
const FAINTEST_OPACITY = 0.08;

interface Props {
  chosen: Chosen;
  artifact: Artifact;
  hasOriginal: boolean;
  onBack(): void;
}

/** The original model is large, so it is opened only when it is first asked something. */
class Original {
  readonly #chosen: Chosen;
  #opening: Promise<Model> | undefined;

  constructor(chosen: Chosen) {
    this.#chosen = chosen;
  }

  open(): Promise<Model> {
    this.#opening ??= openOriginal(this.#chosen.source, this.#chosen.hub);
    return this.#opening;
  }

  async close(): Promise<void> {
    const model = await this.#opening?.catch(() => undefined);
    model?.dispose();
  }
}

function audioFigures(quality: AudioQuality): Figure[] {
  return [
    {
      label: "Decoder’s signal to noise",
      value: `${quality.sqnr_db.toFixed(1)} dB`,
      note: "on the original’s codes",
    },
    {
      label: "Same first code",
      value: percent(quality.first_code_agreement),
      note: "as the original",
    },
    {
      label: "Same codes",
      value: percent(quality.code_agreement),
      note: `in all ${quality.codebooks} codebooks`,
    },
  ];
}

function textFigures({ kl, ppl, ref_ppl, top1 }: Quality): Figure[] {
  return [
    { label: "KL divergence", value: kl.toFixed(3), note: "0 is the original" },
    { label: "Perplexity", value: ppl.toFixed(1), note: `from ${ref_ppl.toFixed(1)}` },
    { label: "Same top token", value: percent(top1), note: "as the original" },
  ];
}

function figuresOf(quality: Quality & AudioQuality, codec: boolean): Figure[] {
  return codec ? audioFigures(quality) : textFigures(quality);
}

function mainFigures({ summary, report }: Artifact): Figure[] {
  const file = {
    label: "Size",
    value: size(summary.file_bytes),
    note: `${summary.bits_per_weight.toFixed(2)} bits a weight`,
  };
  return report ? [file, ...figuresOf(report, summary.codec)] : [file];
}

function describeScoring(quality: Quality & AudioQuality, codec: boolean, whose: string): string {
  const amount = codec
    ? `${quality.seconds.toFixed(1)} seconds of ${whose} speech`
    : `${quality.tokens.toLocaleString("en")} tokens of ${whose} text`;
  return `Scored on ${amount} that calibration did not see.`;
}

function describeRun({ device, dispatches }: Run): string {
  const where = `Quantized on ${deviceName(device)}`;
  if (!dispatches) return `${where}.`;
  return `${where}, in ${dispatches.toLocaleString("en")} shader dispatches.`;
}

function verdictOf({ report, run }: Artifact): string {
  if (report) return report.verdict;
  if (run?.report_failure) {
    return `The file is ready, but could not be scored: ${run.report_failure}`;
  }
  return "This file was made without a report.";
}

function download(file: File): void {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(file);
  link.download = file.name;
  link.click();
}

function HeatMap({ errors }: { errors: number[] }): JSX.Element {
  if (errors.length === 0) return <p>It was not measured.</p>;
  const smallest = Math.min(...errors);
  const largest = Math.max(...errors);
  const worstLayer = errors.indexOf(largest) + 1;
  const label = `From ${percent(smallest)} to ${percent(largest)}, which is after layer ${worstLayer}`;
  const opacityOf = (error: number): number =>
    FAINTEST_OPACITY + ((1 - FAINTEST_OPACITY) * error) / largest;
  return (
    <figure class="map">
      <div class="strip heat" role="img" aria-label={label}>
        <div>
          {errors.map((error, index) => (
            <i
              key={index}
              class="cell"
              style={{ opacity: opacityOf(error) }}
              title={`After layer ${index + 1}: ${percent(error)}`}
            />
          ))}
        </div>
      </div>
      <figcaption>
        From the first layer to the last. The strongest is {percent(largest)} of the signal.
      </figcaption>
    </figure>
  );
}

function Details({ artifact }: { artifact: Artifact }): JSX.Element {
  const [failure, setFailure] = useState("");
  const exportAs = async (format: "hf" | "onnx"): Promise<void> => {
    try {
      for (const file of await artifact.export(format)) download(file);
    } catch (error) {
      setFailure(messageOf(error));
    }
  };
  return (
    <details>
      <summary>Formats, recipe and exports</summary>
      <FormatMap tensors={artifact.summary.tensors} />
      <pre tabIndex={0}>{artifact.recipe}</pre>
      <div class="row">
        <button class="button small" onClick={() => exportAs("hf")}>
          Export for transformers
        </button>
        <button class="button small" onClick={() => exportAs("onnx")}>
          Export as ONNX
        </button>
      </div>
      <Alert message={failure} />
    </details>
  );
}

export function Result({ chosen, artifact, hasOriginal, onBack }: Props): JSX.Element {
  const { report, run } = artifact;
  const { codec } = artifact.summary;
  const name = fileName(chosen.name);

  const original = useMemo(() => new Original(chosen), [artifact]);
  useEffect(() => {
    return () => {
      artifact.dispose();
      void original.close();
    };
  }, [artifact]);
  const tried: Tried = {
    artifact,
    openOriginal: hasOriginal ? () => original.open() : undefined,
    device: chosen.options?.device,
  };

  return (
    <section>
      <div class="row">
        <div class="grow">
          <h2 tabIndex={-1}>{chosen.name}</h2>
          <p>
            {run && `${describeRun(run)} `}
            {report && describeScoring(report, codec, "the built-in")}
          </p>
        </div>
        <button class="button small" onClick={onBack}>
          Quantize another
        </button>
      </div>
      <div class={`verdict row ${report?.grade ?? ""}`}>
        <strong class="grow">{verdictOf(artifact)}</strong>
        <button class="button primary" onClick={() => artifact.save(name)}>
          Download {name}
        </button>
      </div>
      <Figures figures={mainFigures(artifact)} />
      {report?.own_data && (
        <>
          <p>{describeScoring(report.own_data, codec, "your")}</p>
          <Figures figures={figuresOf(report.own_data, codec)} />
        </>
      )}
      {codec ? <Listen {...tried} /> : <Chat {...tried} />}
      <section class="card">
        <h3>Error by layer</h3>
        <HeatMap errors={report?.layer_errors ?? []} />
        <Details artifact={artifact} />
      </section>
      <Deploy file={name} codec={codec} />
    </section>
  );
}
