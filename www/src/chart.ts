// The bar chart of error by block. It loads with the first bar.

import Plot from "uplot";
import "uplot/dist/uPlot.min.css";

export interface Chart {
  /** A block that has yet to be finished has no share. */
  show(shares: (number | null)[]): void;
  destroy(): void;
}

const HEIGHT = 190;
/** The x axis goes this far beyond the outer bars' centres, so that those bars are whole. */
const SIDE_MARGIN = 0.6;
/** The y axis is this many times as tall as the tallest bar. */
const HEADROOM = 1.15;
/** A bar fills this share of its place, up to a width in pixels. */
const BAR_SHARE = 0.75;
const MAX_BAR_WIDTH = 40;

function plotOptions(parent: HTMLElement): Plot.Options {
  // A canvas knows no themes, so it takes its colours from those that the style sheet gives its parent.
  const style = getComputedStyle(parent);
  const axis = { stroke: () => style.color, font: "12px system-ui", ticks: { show: false } };
  const blockAxis: Plot.Axis = {
    ...axis,
    size: 28,
    grid: { show: false },
    incrs: [1, 2, 5, 10, 20, 50],
  };
  const errorAxis: Plot.Axis = {
    ...axis,
    grid: { stroke: () => style.borderTopColor, width: 1 },
    values: (_plot, ticks) => ticks.map((tick) => `${tick}%`),
  };
  const bars: Plot.Series = {
    fill: () => style.outlineColor,
    width: 0,
    paths: Plot.paths.bars?.({ size: [BAR_SHARE, MAX_BAR_WIDTH], radius: 0.15 }),
    points: { show: false },
  };
  return {
    width: parent.clientWidth,
    height: HEIGHT,
    legend: { show: false },
    cursor: { show: false },
    scales: {
      x: { time: false, range: (_plot, first, last) => [first - SIDE_MARGIN, last + SIDE_MARGIN] },
      y: { range: (_plot, _lowest, tallest) => [0, HEADROOM * (tallest || 1)] },
    },
    axes: [blockAxis, errorAxis],
    // The first series is the x values, which are not drawn.
    series: [{}, bars],
  };
}

export function createChart(parent: HTMLElement): Chart {
  const plot = new Plot(plotOptions(parent), [[], []], parent);
  const resizer = new ResizeObserver(() => {
    plot.setSize({ width: parent.clientWidth, height: HEIGHT });
  });
  resizer.observe(parent);
  return {
    show(shares) {
      const blockNumbers = shares.map((_, index) => index + 1);
      const percentages = shares.map((share) => (share === null ? null : 100 * share));
      plot.setData([blockNumbers, percentages]);
    },
    destroy() {
      resizer.disconnect();
      plot.destroy();
    },
  };
}
