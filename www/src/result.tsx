// The last state: the verdict, where the error lies, a way to try the model, and how to get it onto a device.

import {
  type Artifact,
  type AudioQuality,
  type Model,
  openOriginal,
  type Quality,
  type Report,
} from "hexquant";
import type { JSX } from "preact";
import { useEffect, useMemo, useState } from "preact/hooks";
import { Chat } from "./chat.js";
import { Deploy } from "./deploy.js";
import type { Chosen } from "./drop.js";
import { deviceName, fileName, percent, size } from "./format.js";
import { FormatMap } from "./format-map.js";
import { Listen } from "./listen.js";
import { Figures } from "./parts.js";

interface Props {
  chosen: Chosen;
  artifact: Artifact;
  hasOriginal: boolean;
  onBack(): void;
}

type Figure = [label: string, value: string, note: string];

function figuresOf(quality: Quality & AudioQuality, codec: boolean): Figure[] {
  if (codec) {
    return [
      ["Decoder’s signal to noise", `${quality.sqnr_db.toFixed(1)} dB`, "on the original’s codes"],
      ["Same first code", percent(quality.first_code_agreement), "as the original"],
      ["Same codes", percent(quality.code_agreement), `in all ${quality.codebooks} codebooks`],
    ];
  }
  return [
    ["KL divergence", quality.kl.toFixed(3), "0 is the original"],
    ["Perplexity", quality.ppl.toFixed(1), `from ${quality.ref_ppl.toFixed(1)}`],
    ["Same top token", percent(quality.top1), "as the original"],
  ];
}

function extentOf(quality: Quality & AudioQuality, codec: boolean, whose: string): string {
  const amount = codec
    ? `${quality.seconds.toFixed(1)} seconds of ${whose} speech`
    : `${quality.tokens.toLocaleString("en")} tokens of ${whose} text`;
  return `Scored on ${amount} that calibration did not see.`;
}

function HeatMap({ layer_errors: errors }: Report): JSX.Element {
  const largest = Math.max(...errors);
  return (
    <figure class="map">
      <div
        class="strip heat"
        role="img"
        aria-label={`From ${percent(Math.min(...errors))} to ${percent(largest)}, which is after layer ${errors.indexOf(largest) + 1}`}
      >
        <div>
          {errors.map((error, index) => (
            <i
              key={index}
              class="cell"
              style={{ opacity: 0.08 + (0.92 * error) / largest }}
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

export function Result({ chosen, artifact, hasOriginal, onBack }: Props): JSX.Element {
  const { report, run, summary } = artifact;
  const [name, [failure, setFailure]] = [fileName(chosen.name), useState("")];
  // It is opened only when it is first asked something, since it is large.
  const original = useMemo(() => {
    let opening: Promise<Model> | undefined;
    return {
      open: () => (opening ??= openOriginal(chosen.source, chosen.hub)),
      close: () =>
        opening?.then(
          (model) => model.dispose(),
          () => undefined,
        ),
    };
  }, [artifact]);
  useEffect(() => () => void (artifact.dispose(), original.close()), [artifact]);
  const tried = {
    artifact,
    openOriginal: hasOriginal ? original.open : undefined,
    device: chosen.options?.device,
  };
  const exported = async (format: "hf" | "onnx"): Promise<void> => {
    for (const file of await artifact
      .export(format)
      .catch((error: Error) => (setFailure(error.message), []))) {
      Object.assign(document.createElement("a"), {
        href: URL.createObjectURL(file),
        download: file.name,
      }).click();
    }
  };
  const unscored = run?.report_failure
    ? `The file is ready, but could not be scored: ${run.report_failure}`
    : "This file was made without a report.";
  const file: Figure = [
    "Size",
    size(summary.file_bytes),
    `${summary.bits_per_weight.toFixed(2)} bits a weight`,
  ];
  return (
    <section>
      <div class="row">
        <div class="grow">
          <h2 tabIndex={-1}>{chosen.name}</h2>
          <p>
            {run &&
              `Quantized on ${deviceName(run.device)}${run.dispatches ? `, in ${run.dispatches.toLocaleString("en")} shader dispatches` : ""}. `}
            {report && extentOf(report, summary.codec, "the built-in")}
          </p>
        </div>
        <button class="button small" onClick={onBack}>
          Quantize another
        </button>
      </div>
      <div class={`verdict row ${report?.grade ?? ""}`}>
        <strong class="grow">{report?.verdict ?? unscored}</strong>
        <button class="button primary" onClick={() => void artifact.save(name)}>
          Download {name}
        </button>
      </div>
      <Figures figures={[file, ...(report ? figuresOf(report, summary.codec) : [])]} />
      {report?.own_data && (
        <>
          <p>{extentOf(report.own_data, summary.codec, "your")}</p>
          <Figures figures={figuresOf(report.own_data, summary.codec)} />
        </>
      )}
      {summary.codec ? <Listen {...tried} /> : <Chat {...tried} />}
      <section class="card">
        <h3>Error by layer</h3>
        {report?.layer_errors.length ? <HeatMap {...report} /> : <p>It was not measured.</p>}
        <details>
          <summary>Formats, recipe and exports</summary>
          <FormatMap tensors={summary.tensors} />
          <pre tabIndex={0}>{artifact.recipe}</pre>
          <div class="row">
            <button class="button small" onClick={() => void exported("hf")}>
              Export for transformers
            </button>
            <button class="button small" onClick={() => void exported("onnx")}>
              Export as ONNX
            </button>
          </div>
          {failure && (
            <p role="alert" class="notice bad">
              {failure}
            </p>
          )}
        </details>
      </section>
      <Deploy file={name} codec={summary.codec} />
    </section>
  );
}
