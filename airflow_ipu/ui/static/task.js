import { drawChart, themed } from "./charts.js";
import { deviceName, duration, el, keepFresh, kept, keyed, meter, now, number, percent, progressText, show } from "./common.js";

const PARTS = {
  queued: "Queued",
  starting: "Starting",
  useful: "Useful",
  redone: "Lost or done again",
  stalled: "Stalled",
  recovering: "Recovering",
};

const fact = (label, ...value) => el("div", "fact", el("div", "muted", label), el("div", "value", ...value));

function stretch(className, length, title) {
  const node = el("div", className);
  node.style.flexGrow = length;
  node.title = title;
  return node;
}

function manifests() {
  const details = el("details", "", el("summary", "", "The manifest that each try submitted"), el("pre", ""));
  details.addEventListener("toggle", async () => {
    if (!details.open) return;
    const response = await fetch(`api/timeline?${query}&with_manifests=true`);
    details.lastChild.textContent = response.ok ? (await response.json()).manifests : `Airflow answered ${response.status}.`;
  });
  return kept("manifests", details);
}

function facts(timeline, end) {
  const { goodput, progress } = timeline;
  const onDevices = goodput ? Object.keys(PARTS).slice(1).reduce((sum, part) => sum + goodput[part], 0) : 0;
  const outlives = timeline.ended_at && timeline.job_state === "present";
  return el(
    "div", "facts",
    fact("Job", timeline.name ? `${timeline.namespace}/${timeline.name}` : "–"),
    fact("Restarts", timeline.restarts),
    fact("Duration", duration(end - timeline.began_at)),
    fact(`${deviceName(timeline.accelerator)}-hours${outlives ? ", still counting" : ""}`, number(timeline.ipu_seconds && timeline.ipu_seconds / 3600)),
    // A service's task sees only its start.
    onDevices > 0 && !timeline.url && fact("Goodput", percent(goodput.useful / onDevices)),
    progress.step !== null && fact("Progress", progress.total && meter(progress.step, progress.total), progressText(progress)),
  );
}

function service({ url, job_state: state }) {
  const { hostname, port } = new URL(url);
  const [name, namespace, suffix] = hostname.split(".");
  return keyed("service", el(
    "div", "",
    el("h2", "", state === "present" ? "Service" : "Service, when it was last seen"),
    el("p", "", url),
    suffix === "svc" && el("p", "muted", "That address works inside the cluster. From your own machine, forward its port:"),
    suffix === "svc" && el("pre", "", `kubectl port-forward -n ${namespace} service/${name} ${port || 80}`),
  ));
}

function split(goodput) {
  const parts = Object.entries(PARTS).filter(([part]) => goodput[part] >= 0.05);
  return keyed("goodput", el(
    "div", "",
    el("h2", "", "Where the time went"),
    el("div", "bar thin", ...parts.map(([part, label]) => stretch(part, goodput[part], label))),
    el("div", "legend", ...parts.map(([part, label]) => el("span", "", el("span", `dot ${part}`), `${label} ${duration(goodput[part])}`))),
    el("p", "muted", "Goodput is the useful share of this, leaving out the queue. The hours also count the time until the job is deleted."),
  ));
}

function story(timeline, end) {
  const { moments } = timeline;
  const items = moments.map((moment) => el(
    "li", "",
    el("time", "muted", `+${duration(moment.at - timeline.began_at)}`),
    el("span", `dot ${moment.stage}`),
    el("span", "", moment.text),
  ));
  const cutOff = timeline.ended_at && !["done", "failed"].includes(moments.at(-1).stage);
  const outlives = timeline.ended_at && timeline.job_state;
  return keyed("story", el(
    "div", "",
    el("h2", "", "Timeline"),
    el("ol", "timeline", ...items),
    cutOff && el("p", "muted", `After ${duration(end - timeline.began_at)}, the task was ${timeline.state ? `marked ${timeline.state}` : "cleared"}.`),
    outlives === "present" && el("p", "muted", "The job is still in the cluster."),
    outlives === "gone" && el("p", "muted", "The job has been deleted."),
    outlives === "unknown" && timeline.name && timeline.ipu_seconds !== null && el("p", "muted", "The job's hours count until it was last seen."),
  ));
}

// `total` is a constant, and `step` is shown last, since the progress bar tells it too.
function charted(timeline) {
  const names = Object.keys(timeline.metrics).filter((name) => name !== "total");
  return timeline.series.length > 1 ? names.sort((a, b) => (a === "step") - (b === "step")) : [];
}

function figures(timeline) {
  const figure = (name) => keyed(name, el(
    "figure", "",
    el("figcaption", "", name, el("span", "value", timeline.metrics[name] === null ? "not a number" : number(timeline.metrics[name]))),
    kept("chart", el("div", "chart")),
  ));
  return keyed("figures", el("div", "figures", ...charted(timeline).map(figure)));
}

// The series, cut at each restart.
function attemptsOf({ series, moments }) {
  const restarts = moments.filter((moment) => moment.text.startsWith("Running, attempt")).slice(1);
  const attempts = Map.groupBy(series, ([at]) => restarts.filter((restart) => restart.at <= at).length);
  return [...attempts.values()];
}

// Steps that were done again replace those that were lost. Null unless the step rises within each attempt.
function byStep(attempts) {
  const stepOf = ([, values]) => values.step;
  const rises = (points) => points.every((point, index) => stepOf(point) >= (index ? stepOf(points[index - 1]) : -Infinity));
  if (!attempts.every(rises) || new Set(attempts.flat().map(stepOf)).size < 2) return null;
  const marks = attempts.slice(1).map(([first]) => stepOf(first));
  const points = attempts.flatMap((each, index) => each.filter((point) => marks.slice(index).every((mark) => stepOf(point) < mark)));
  return { label: "step", format: number, marks, points: points.map((point) => [stepOf(point), point[1]]) };
}

function byTime(attempts, began) {
  const marks = attempts.slice(1).map(([[at]]) => at - began);
  // An empty point breaks the line, since nothing ran in between.
  const points = attempts.flatMap((each) => [[each[0][0], {}], ...each]).map(([at, values]) => [at - began, values]);
  const isShort = points.at(-1)[0] - points[0][0] < 10;
  return { label: "time", format: (seconds) => (isShort ? `${number(seconds)}s` : duration(seconds)), marks, points };
}

function drawFigures(timeline) {
  const attempts = attemptsOf(timeline);
  for (const figure of document.querySelectorAll("figure")) {
    const name = figure.dataset.key;
    const { label, format, marks, points } = (name !== "step" && byStep(attempts)) || byTime(attempts, timeline.began_at);
    drawChart(figure.lastChild, {
      shape: label,
      height: 200,
      marks,
      scales: { x: { time: false } },
      x: { label, labelFont: "11px system-ui, sans-serif", labelSize: 14, size: 30, space: 70, values: (_, ticks) => ticks.map(format) },
      series: [
        { label, value: (_, x) => (x === null ? "–" : format(x)) },
        { label: "value", stroke: themed("--link"), width: 2, value: (_, value) => number(value), points: { size: 4 } },
      ],
      data: [points.map(([x]) => x), points.map(([, values]) => values[name] ?? null)],
    });
  }
}

function draw(timeline) {
  if (!timeline) return show();
  const { moments, progress } = timeline;
  if (moments.length === 0) {
    const other = `This task is about the job ${timeline.namespace}/${timeline.name}, which it did not submit.`;
    return show(el("p", "empty", timeline.name ? other : "This task has no IPU job to show."));
  }
  // The cluster's timestamps are whole seconds and ours are not, so a later moment can look earlier.
  moments.forEach((moment, index) => { moment.at = Math.max(moment.at, moments[index - 1]?.at ?? 0); });
  const end = Math.max(timeline.ended_at ?? now(), moments.at(-1).at);
  const text = (key, heading, content) => keyed(key, el("div", "", el("h2", "", heading), el("pre", "", content)));
  show(
    facts(timeline, end),
    progress.silent_since && el("p", "notice", `The job has printed nothing for ${duration(now() - progress.silent_since)}.`),
    timeline.last_lines.length > 0 && text("lines", "Its last lines", timeline.last_lines.join("\n")),
    timeline.url && service(timeline),
    figures(timeline),
    attemptsOf(timeline).length > 1 && el("p", "muted footnote", "A dashed line marks a restart."),
    timeline.goodput && split(timeline.goodput),
    story(timeline, end),
    timeline.code && el("p", "muted", `Code: ${timeline.code}`),
    timeline.has_manifests && manifests(),
    timeline.result && text("result", "Result", timeline.result),
  );
  drawFigures(timeline);
}

const query = new URLSearchParams(location.search);
if (!/^-?\d+$/.test(query.get("map_index"))) query.set("map_index", "-1");
if (window.top === window) {
  // Outside Airflow's frame, nothing else says whose job this is.
  const [dag, run, task, index] = ["dag_id", "run_id", "task_id", "map_index"].map((name) => query.get(name));
  const link = document.getElementById("task"), path = ["dags", dag, "runs", run, "tasks", task];
  link.textContent = `${dag} / ${run} / ${task}${index < 0 ? "" : ` [${index}]`}`;
  link.href = `../${[...path, ...(index < 0 ? [] : ["mapped", index])].map(encodeURIComponent).join("/")}`;
  link.parentElement.hidden = false;
}
keepFresh(() => `api/timeline?${query}`, draw);
