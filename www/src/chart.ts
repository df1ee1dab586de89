// The bar chart of error by block. It loads with the first bar.

import Plot from "uplot";
import "uplot/dist/uPlot.min.css";

export interface Chart {
  show(shares: (number | null)[]): void;
  destroy(): void;
}

const HEIGHT = 190;

export function createChart(parent: HTMLElement): Chart {
  // A canvas knows no themes, so it takes its colours from those that the style sheet gives its parent.
  const style = getComputedStyle(parent);
  const axis = { stroke: () => style.color, font: "12px system-ui", ticks: { show: false } };
  const plot = new Plot(
    {
      width: parent.clientWidth,
      height: HEIGHT,
      legend: { show: false },
      cursor: { show: false },
      scales: {
        x: { time: false, range: (_, first, last) => [first - 0.6, last + 0.6] },
        y: { range: (_, __, top) => [0, 1.15 * (top || 1)] },
      },
      axes: [
        { ...axis, size: 28, grid: { show: false }, incrs: [1, 2, 5, 10, 20, 50] },
        {
          ...axis,
          grid: { stroke: () => style.borderTopColor, width: 1 },
          values: (_, ticks) => ticks.map((tick) => `${tick}%`),
        },
      ],
      series: [
        {},
        {
          fill: () => style.outlineColor,
          width: 0,
          paths: Plot.paths.bars?.({ size: [0.75, 40], radius: 0.15 }),
          points: { show: false },
        },
      ],
    },
    [[], []],
    parent,
  );
  const resizer = new ResizeObserver(() =>
    plot.setSize({ width: parent.clientWidth, height: HEIGHT }),
  );
  resizer.observe(parent);
  return {
    show: (shares) =>
      plot.setData([
        shares.map((_, index) => index + 1),
        shares.map((share) => share && 100 * share),
      ]),
    destroy() {
      resizer.disconnect();
      plot.destroy();
    },
  };
}
