// The trials of a mapped task: a row for each, and their curves of one metric.
import { drawChart } from "./charts.js";
import { brief, colour, el, keepFresh, kept, keyed, linkToTask, number, show, table } from "./common.js";

const REFRESH_MS = 10000;
const BADGES = { success: "done", failed: "failed", upstream_failed: "failed", running: "running", deferred: "running" };
const query = new URLSearchParams(location.search);
const task = Object.fromEntries(["dag_id", "run_id", "task_id"].map((name) => [name, query.get(name)]));
const chooser = document.getElementById("metric");
let order = { key: "trial", sign: 1 };
let shown = null;

const namesIn = (objects) => [...new Set(objects.flatMap(Object.keys))];
const metricNames = (rows) => namesIn(rows.map((row) => row.metrics)).filter((name) => name !== "step").sort();

function trialCell(row) {
  const dot = el("span", "dot");
  dot.style.background = colour(row.map_index);
  return [dot, linkToTask(String(row.map_index), { ...task, map_index: row.map_index }, false)];
}

function columnsOf(rows) {
  const numeric = (key, label, value) => ({ key, label, value, className: "number", cell: (row) => [value(row) === null ? "NaN" : number(value(row))] });
  return [
    { key: "trial", label: "Trial", className: "name", value: (row) => row.map_index, cell: trialCell },
    ...namesIn(rows.map((row) => row.arguments)).map((name) => (
      { key: `argument ${name}`, label: name, className: "job", value: (row) => row.arguments[name], cell: (row) => [row.arguments[name] ?? ""] }
    )),
    { key: "state", label: "State", className: "name", value: (row) => row.state, cell: (row) => [el("span", `badge ${BADGES[row.state] ?? ""}`, row.state ?? "not started")] },
    numeric("step", "Step", (row) => row.metrics.step),
    ...metricNames(rows).map((name) => numeric(`metric ${name}`, name, (row) => row.metrics[name])),
    numeric("hours", "Device-hours", (row) => (row.device_seconds === null ? undefined : row.device_seconds / 3600)),
  ];
}

// A row with no value comes last either way. Text that is a number, such as 1e-3, sorts as one.
function compare(first, second) {
  const [a, b] = [first, second].map((value) => (value === "" ? null : value ?? null));
  if (a === null || b === null) return (a === null) - (b === null);
  return order.sign * (Number.isNaN(a - b) ? String(a).localeCompare(String(b), "en", { numeric: true }) : a - b);
}

function rowsTable(rows) {
  const columns = columnsOf(rows);
  const sortedBy = columns.find(({ key }) => key === order.key) ?? columns[0];
  const sorted = rows.toSorted((a, b) => compare(sortedBy.value(a), sortedBy.value(b)));
  const cells = (row) => columns.map(({ className, cell }) => el("td", className, ...cell(row)));
  const node = table(columns.map(({ label, className }) => [label, className]), sorted.map((row) => keyed(`trial ${row.map_index}`, el("tr", "", ...cells(row)))));
  node.querySelectorAll("th").forEach((head, index) => {
    const { key, label } = columns[index];
    const button = el("button", "sorter", label);
    button.onclick = () => {
      order = { key, sign: order.key === key ? -order.sign : 1 };
      draw(shown);
    };
    head.replaceChildren(button);
    if (key === sortedBy.key) head.setAttribute("aria-sort", order.sign > 0 ? "ascending" : "descending");
  });
  return keyed("rows", el("div", "wide", node));
}

function drawCurves(rows, metric) {
  const drawn = rows.filter((row) => row.curve.length > 0);
  const holder = document.querySelector(".chart");
  if (!holder) return;
  drawChart(holder, {
    shape: `${metric} ${drawn.map((row) => row.map_index)}`,
    height: 300,
    legend: { show: false },
    scales: { x: { time: false } },
    x: { label: "step", labelFont: "11px system-ui, sans-serif", labelSize: 14, size: 30, values: (_, ticks) => ticks.map(brief) },
    series: [{}, ...drawn.map((row) => ({ stroke: colour(row.map_index), width: 1.5, points: { show: row.curve.length === 1 } }))],
    data: uPlot.join(drawn.map(({ curve }) => [curve.map(([step]) => step), curve.map(([, value]) => value)])),
  });
  holder.dataset.curves = drawn.length;
}

function draw(trials) {
  shown = trials;
  if (!trials) return show();
  const { rows, metric } = trials;
  if (rows.length === 0) return show(el("p", "empty", "This task has no mapped instances."));
  const names = metricNames(rows);
  if (names.join() !== [...chooser.options].map((option) => option.value).join()) chooser.replaceChildren(...names.map((name) => new Option(name, name)));
  chooser.value = metric;
  chooser.hidden = names.length === 0;
  show(rows.some((row) => row.curve.length > 0) && kept("chart", el("div", "chart")), rowsTable(rows));
  drawCurves(rows, metric);
}

document.getElementById("task").textContent = `Trials of ${task.dag_id} / ${task.task_id}`;
const refresh = keepFresh(() => `api/trials?${query}`, draw, REFRESH_MS);
chooser.addEventListener("input", () => {
  query.set("metric", chooser.value);
  history.replaceState(null, "", `?${query}`);
  refresh();
});
