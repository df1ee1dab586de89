// Layers by tensors, coloured by format.

import type { Summary } from "hexquant";
import type { JSX } from "preact";

type Tensor = Summary["tensors"][number];

const MEASURED = "chosen by measurement";
const COLOURS: Record<string, number> = {
  "int4 per channel": 0,
  "int4 block 64": 1,
  "int4 block 32": 2,
  "int4 block 16": 3,
  "int8 per channel": 4,
  [MEASURED]: 6,
};

const formatOf = ({ format, rule }: Tensor): string =>
  rule.startsWith("budget") ? MEASURED : format;
const swatch = (format: string): string => `cell format-${COLOURS[format] ?? 5}`;

/** A transformer's tensors go in rows by their kind. All others share a row. */
function rowOf({ name }: Tensor): string {
  if (name.endsWith("conv")) return "convolutions";
  return /(?:model|transformer)\.layers\.\d+\.\w+\.(\w+)$/.exec(name)?.[1] ?? "other";
}

export function FormatMap({ tensors }: { tensors: Tensor[] }): JSX.Element {
  // Gains and biases are single rows, and always as precise as the activations.
  const matrices = tensors.filter(({ shape: [rows], name }) => rows > 1 || name.endsWith("conv"));
  const count = (format: string): number =>
    matrices.filter((tensor) => formatOf(tensor) === format).length;
  const formats = [...new Set(matrices.map(formatOf))].toSorted();
  return (
    <figure class="map">
      <div role="img" aria-label="Each tensor’s format, from the first layer on the left">
        {[...new Set(matrices.map(rowOf))].map((row) => (
          <div key={row} class="strip">
            <span>{row}</span>
            <div>
              {matrices
                .filter((tensor) => rowOf(tensor) === row)
                .map((tensor) => (
                  <i
                    key={tensor.name}
                    class={swatch(formatOf(tensor))}
                    title={`${tensor.name}: ${formatOf(tensor)}`}
                  />
                ))}
            </div>
          </div>
        ))}
      </div>
      <figcaption class="row">
        {formats.map((format) => (
          <span key={format}>
            <i class={swatch(format)} /> {format} ({count(format)})
          </span>
        ))}
      </figcaption>
    </figure>
  );
}
