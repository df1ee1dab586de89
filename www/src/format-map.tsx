// A map of a model's tensors, with a row for each kind and a colour for each format.

import type { Summary } from "hexquant";
import type { JSX } from "preact";

type Tensor = Summary["tensors"][number];

const MEASURED = "chosen by measurement";
/** The style sheet has a colour for each of these classes. */
const COLOURS: Record<string, string> = {
  "int4 per channel": "format-0",
  "int4 block 64": "format-1",
  "int4 block 32": "format-2",
  "int4 block 16": "format-3",
  "int8 per channel": "format-4",
  [MEASURED]: "format-6",
};
const OTHER_COLOUR = "format-5";
/** This captures a tensor's kind, such as `q_proj`. */
const LAYER_TENSOR = /(?:model|transformer)\.layers\.\d+\.\w+\.(\w+)$/;

function formatOf({ format, rule }: Tensor): string {
  return rule.startsWith("budget") ? MEASURED : format;
}

function isConvolution({ name }: Tensor): boolean {
  return name.endsWith("conv");
}

/** Gains and biases are single rows. They are left out, being always as precise as the activations. */
function isShown(tensor: Tensor): boolean {
  const [rows] = tensor.shape;
  return rows > 1 || isConvolution(tensor);
}

/** A transformer's tensors go in rows by their kind. All others share a row. */
function rowOf(tensor: Tensor): string {
  if (isConvolution(tensor)) return "convolutions";
  return LAYER_TENSOR.exec(tensor.name)?.[1] ?? "other";
}

/** The groups are in the order of their first tensors. */
function groupBy(tensors: Tensor[], keyOf: (tensor: Tensor) => string): Map<string, Tensor[]> {
  const groups = new Map<string, Tensor[]>();
  for (const tensor of tensors) {
    const key = keyOf(tensor);
    const group = groups.get(key) ?? [];
    group.push(tensor);
    groups.set(key, group);
  }
  return groups;
}

function Swatch({ format, title }: { format: string; title?: string }): JSX.Element {
  return <i class={`cell ${COLOURS[format] ?? OTHER_COLOUR}`} title={title} />;
}

function Row({ label, tensors }: { label: string; tensors: Tensor[] }): JSX.Element {
  return (
    <div class="strip">
      <span>{label}</span>
      <div>
        {tensors.map((tensor) => {
          const format = formatOf(tensor);
          return <Swatch key={tensor.name} format={format} title={`${tensor.name}: ${format}`} />;
        })}
      </div>
    </div>
  );
}

export function FormatMap({ tensors }: { tensors: Tensor[] }): JSX.Element {
  const shown = tensors.filter(isShown);
  const byRow = groupBy(shown, rowOf);
  const byFormat = groupBy(shown, formatOf);
  const formats = [...byFormat.keys()].toSorted();
  return (
    <figure class="map">
      <div role="img" aria-label="Each tensor’s format, from the first layer on the left">
        {[...byRow].map(([label, group]) => (
          <Row key={label} label={label} tensors={group} />
        ))}
      </div>
      <figcaption class="row">
        {formats.map((format) => (
          <span key={format}>
            <Swatch format={format} /> {format} ({byFormat.get(format)?.length})
          </span>
        ))}
      </figcaption>
    </figure>
  );
}
