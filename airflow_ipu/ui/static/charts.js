// Charts, drawn by uPlot on a canvas.
import { brief } from "./common.js";

const charts = new Map();

export const themed = (name) => () => getComputedStyle(document.documentElement).getPropertyValue(name).trim();

function axis(options) {
  const line = { stroke: themed("--line"), width: 1 };
  return { stroke: themed("--muted"), font: "11px system-ui, sans-serif", grid: line, ticks: line, ...options };
}

// `shape` names the chart's series: it is made again only when they change.
export function drawChart(holder, { shape, height, data, marks = [], x = {}, ...options }) {
  let chart = charts.get(holder);
  if (chart?.shape !== shape) {
    chart?.plot.destroy();
    chart = { shape, marks };
    const axes = [axis(x), axis({ size: 60, values: (_, ticks) => ticks.map(brief) })];
    const hooks = { draw: [(plot) => drawMarks(plot, chart.marks)] };
    const cursor = { drag: { x: false, y: false }, y: false };
    chart.plot = new uPlot({ width: holder.clientWidth, height, axes, hooks, cursor, ...options }, data, holder);
    charts.set(holder, chart);
    sizes.observe(holder);
  }
  chart.marks = marks;
  chart.plot.setData(data);
  holder.dataset.points = data[0].length;
  holder.dataset.marks = marks.length;
}

function drawMarks(plot, marks) {
  const { ctx, bbox } = plot;
  ctx.save();
  ctx.strokeStyle = themed("--orange")();
  ctx.lineWidth = devicePixelRatio;
  ctx.setLineDash([4 * devicePixelRatio, 3 * devicePixelRatio]);
  ctx.beginPath();
  for (const x of marks.map((mark) => plot.valToPos(mark, "x", true))) {
    ctx.moveTo(x, bbox.top);
    ctx.lineTo(x, bbox.top + bbox.height);
  }
  ctx.stroke();
  ctx.restore();
}

const sizes = new ResizeObserver((entries) => {
  for (const { target } of entries) {
    const { plot } = charts.get(target);
    if (target.isConnected) plot.setSize({ width: target.clientWidth, height: plot.height });
  }
});

document.addEventListener("themechange", () => charts.forEach(({ plot }) => plot.redraw(false, true)));
