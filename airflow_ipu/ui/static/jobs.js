import { duration, el, keepFresh, show } from "./common.js";

const PAGE = 100;
// Jobs come largest first; past these they count as "Others", or the bar would overflow.
const BAR_JOBS = 64;
const search = document.getElementById("search");
const stateFilter = document.getElementById("state");
let clusters = [];
let limit = PAGE;

const taskName = (job) => job.task_id + (job.map_index >= 0 ? ` [${job.map_index}]` : "");
const colour = (job) => `c${[...job.name].reduce((sum, letter) => sum + letter.charCodeAt(0), 0) % 6}`;

function taskLink(job) {
  if (!job.dag_id) return el("span", "muted", "Not from this Airflow");
  const [dag, run, task] = [job.dag_id, job.run_id, job.task_id].map(encodeURIComponent);
  const link = el("a", "", `${job.dag_id} › ${taskName(job)}`);
  link.href = `../dags/${dag}/runs/${run}/tasks/${task}${job.map_index >= 0 ? `/mapped/${job.map_index}` : ""}/plugin/ipu`;
  link.onclick = (event) => {
    if (parent === window || event.ctrlKey || event.metaKey) return;
    // Airflow's frame may not navigate its parent, but Airflow's router follows the history.
    event.preventDefault();
    parent.history.pushState({}, "", link.href);
    parent.dispatchEvent(new PopStateEvent("popstate"));
  };
  return link;
}

function bar(cluster) {
  const holders = cluster.jobs.filter((job) => job.ipus_held > 0).slice(0, BAR_JOBS);
  const held = holders.reduce((sum, job) => sum + job.ipus_held, 0);
  const parts = holders.map((job) => [job.ipus_held, colour(job), job.task_id ? taskName(job) : job.name]);
  parts.push([(cluster.used ?? 0) - held, "other", "Others"], [cluster.free ?? 0, "free", "Free"]);
  const segments = parts.filter(([ipus]) => ipus > 0).map(([ipus, className, label]) => {
    const segment = el("div", className, el("span", "", `${label} · ${ipus}`));
    segment.style.flexGrow = ipus;
    segment.title = `${label}: ${ipus} IPUs`;
    return segment;
  });
  return segments.length > 0 && el("div", "bar", ...segments);
}

function row(job) {
  const size = `${job.instances === 1 ? "" : `${job.instances} × `}${job.devices}${job.kind === "Pod" ? " (other)" : ""}`;
  const notes = [job.service && `${job.ready} of ${job.instances} ready behind ${job.service}`, job.reason, job.orphan && `Orphan: ${job.orphan}`];
  const flags = [job.orphan && el("span", "badge orphan", "orphan"), job.kept && el("span", "badge", "kept")];
  return el(
    "tr", "",
    el("td", "name", el("span", `dot ${job.ipus_held ? colour(job) : ""}`), job.name),
    el("td", "", taskLink(job)),
    el("td", "name", el("span", `badge ${job.state}`, job.state), ...flags),
    el("td", "number", size),
    el("td", "number", duration(Date.now() / 1000 - job.created_at)),
    el("td", "number", job.restarts),
    el("td", "notes", notes.filter(Boolean).join(". ")),
  );
}

function table(jobs) {
  const words = search.value.toLowerCase().split(/\s+/);
  const matching = jobs.filter((job) => {
    const text = [job.name, job.dag_id, job.task_id, job.reason, job.service].join(" ").toLowerCase();
    const inState = !stateFilter.value || job.state === stateFilter.value || (stateFilter.value === "orphan" && job.orphan);
    return inState && words.every((word) => text.includes(word));
  });
  if (matching.length === 0) {
    return el("p", "empty", jobs.length ? "No job matches the filter." : "No jobs that you may see are in this namespace.");
  }
  const heads = ["Job", "Task", "State", "IPUs", "Age", "Restarts", "Details"];
  const head = el("tr", "", ...heads.map((text, index) => el("th", index >= 3 && index <= 5 ? "number" : "", text)));
  const more = el("button", "", `Show more (${matching.length - limit} left)`);
  more.onclick = () => { limit += 2 * PAGE; draw(); };
  const body = el("tbody", "", ...matching.slice(0, limit).map(row));
  return el("div", "", el("table", "", el("thead", "", head), body), matching.length > limit && more);
}

function section(cluster) {
  const waiting = cluster.jobs.filter((job) => job.state === "waiting").length;
  const capacity = cluster.free === null
    ? "Free IPUs are unknown: the V-IPU proxy is out of reach"
    : `${cluster.used} of ${cluster.used + cluster.free} IPUs in use · ${cluster.free} free`;
  const blind = cluster.problem && cluster.jobs.length === 0;
  return el(
    "section", "",
    el("h2", "", cluster.kubernetes_conn_id, cluster.namespace && el("span", "muted", ` / ${cluster.namespace}`)),
    cluster.problem && el("p", "notice", cluster.problem),
    !blind && el("p", "summary", `${capacity} · ${waiting} waiting`),
    !blind && bar(cluster),
    !blind && table(cluster.jobs),
  );
}

function draw() {
  const hint = "No connection is listed for this page. An administrator can list them in [ipu] ui_connections.";
  show(...(clusters.length ? clusters.map(section) : [el("p", "empty", hint)]));
}

search.oninput = stateFilter.onchange = () => { limit = PAGE; draw(); };
keepFresh("api/overview", (overview) => { clusters = overview.clusters; draw(); });
