"""A task instance's timeline, from XCom alone, so that it outlives the job."""

from __future__ import annotations

import json
import math
import time
from dataclasses import dataclass, field
from typing import Literal

from airflow_ipu.integration import database, usage
from airflow_ipu.lifecycle.job.history import History, ProgressSummary
from airflow_ipu.lifecycle.progress.metrics import STEP, TOTAL, Metrics, Point, Values
from airflow_ipu.lifecycle.records.ledger import Ledger
from airflow_ipu.lifecycle.records.outcome import JobRef, Moment
from airflow_ipu.lifecycle.records.usage import JobUsage, Split
from airflow_ipu.runtime.records.histories import HISTORY_XCOM
from airflow_ipu.runtime.records.store import LEDGER_XCOM, MANIFESTS_XCOM, Manifests
from airflow_ipu.spec.documents import as_yaml
from airflow_ipu.spec.naming import TaskKey

MAX_RESULT_SHOWN = 20_000
LIVE = ("running", "deferred", "queued", "scheduled", "up_for_reschedule")


@dataclass
class Timeline:
    state: str | None
    name: str | None = None
    namespace: str | None = None
    moments: list[Moment] = field(default_factory=list)
    began_at: float | None = None
    # None while the task goes on.
    ended_at: float | None = None
    restarts: int = 0
    ipu_seconds: float | None = None
    accelerator: str = "ipu"
    # Of the newest job. "unknown" if it outlived its task, and its cluster is not listed for the pages.
    job_state: Literal["present", "gone", "unknown"] = "unknown"
    goodput: Split | None = None
    metrics: Values = field(default_factory=dict)
    series: list[Point] = field(default_factory=list)
    progress: ProgressSummary = field(default_factory=ProgressSummary)
    last_lines: list[str] = field(default_factory=list)
    result: str | None = None
    url: str | None = None
    code: str | None = None
    has_manifests: bool = False
    manifests: str | None = None


@dataclass
class Saved:
    """What Airflow has of one task instance."""

    place: TaskKey
    state: str | None
    ledger: Ledger | None
    history: History
    job: JobRef | None

    @property
    def uids(self) -> list[str]:
        """Of its jobs since it was last cleared, the newest last."""
        newest = (self.job and self.job.uid) or self.history.uid
        return list(dict.fromkeys([*(self.ledger.job_uids if self.ledger else ()), *([newest] if newest else ())]))

    def may_have_outlived_its_task(self) -> bool:
        """Only the cluster can then say whether the job is still there."""
        return self.state not in LIVE and bool(self.uids) and usage.job_record(self.uids[-1]) is not None


def saved_for(place: TaskKey) -> Saved | None:
    if (task := database.task_facts([place]).get(place)) is None:
        return None
    saved = database.xcoms(place, [LEDGER_XCOM, HISTORY_XCOM])
    if LEDGER_XCOM not in saved:
        return Saved(place, task.state, None, History(), _job_returned(place))
    ledger = Ledger.model_validate_json(saved[LEDGER_XCOM])
    history = History.model_validate_json(saved.get(HISTORY_XCOM, "{}"))
    if (
        ledger.outcome
        or not ledger.job
        or not (history.is_of(ledger.job) or (ledger.job.uid is None and not ledger.submitted))
    ):
        history = History()
    return Saved(place, task.state, ledger, history, ledger.job)


def _job_returned(place: TaskKey) -> JobRef | None:
    """By a task that acts on another's job, and so keeps no ledger."""
    returned = database.xcoms(place, ["kubernetes_conn_id", "namespace", "name", "uid"])
    if len(returned) < 4 or not all(isinstance(value, str) for value in returned.values()):
        return None
    return JobRef(conn_id=returned.pop("kubernetes_conn_id"), **returned)


def timeline(saved: Saved, in_cluster: list[JobUsage] | None) -> Timeline:
    """`in_cluster` is None unless the job's namespace has just been read."""
    ledger, history, job, is_live = saved.ledger, saved.history, saved.job, saved.state in LIVE
    shown = Timeline(saved.state, job.name if job else None, job.namespace if job else None)
    if ledger is None:
        return shown
    # A job is named before its code is packed, and the task may get no further.
    if job and ledger.submitted and not (job.uid or history.uid or ledger.phase == "queued"):
        shown.name = None
    shown.moments, shown.restarts = [*ledger.timeline, *history.timeline], ledger.restarts + history.restarts
    if shown.moments:
        # The task's time counts from before it packs its code, which is before its first moment.
        shown.began_at = min(shown.moments[0].at, ledger.began_at or math.inf)
    if not is_live:
        shown.ended_at = shown.moments[-1].at if ledger.outcome and shown.moments else database.ended_at(saved.place)
    _add_usage(shown, saved, ledger, in_cluster)

    metrics = ledger.totals.metrics.followed_by(history.metrics or Metrics())
    shown.metrics, shown.series, shown.progress = (
        metrics.last,
        metrics.series,
        history.progress if is_live else ProgressSummary(),
    )
    progress = ledger.submitted and ledger.submitted.options.progress
    if ledger.submitted and ledger.submitted.batch:
        shown.progress.total = ledger.submitted.batch.count
    shown.progress.step = metrics.last.get(STEP)
    shown.progress.total = shown.progress.total or (progress.total if progress else None) or metrics.last.get(TOTAL)

    failure = ledger.outcome and ledger.outcome.failure
    shown.last_lines = failure.last_lines if failure else []
    returned = database.xcoms(saved.place, ["result", "return_value"])
    # A task whose job reported nothing returns only facts about that job.
    if (result := returned.get("result", returned.get("return_value"))) is not None and not _is_only_facts(result, job):
        shown.result = json.dumps(result, indent=2, ensure_ascii=False, default=str)[:MAX_RESULT_SHOWN]
    shown.url = ledger.url if shown.job_state != "gone" else None
    shown.code = ledger.submitted.code.version if ledger.submitted and ledger.submitted.code else None
    shown.has_manifests = database.has_xcom(saved.place, MANIFESTS_XCOM)
    return shown


def _is_only_facts(result: object, job: JobRef | None) -> bool:
    return isinstance(result, dict) and job is not None and result.get("uid") == job.uid and not result.get("result")


def _add_usage(shown: Timeline, saved: Saved, ledger: Ledger, in_cluster: list[JobUsage] | None) -> None:
    shown.goodput = ledger.totals.split or None
    uid = saved.uids[-1] if saved.uids else ""
    samples = [sample for sample in in_cluster or () if sample.uid == uid]
    record = usage.job_record(uid)
    if record and not record.is_released and saved.state in LIVE:
        record.seen_at = time.time()
        samples.append(record)
    if record and record.split and saved.history.uid == uid:
        shown.goodput = ledger.totals.split_with(record, record.split, ledger.waiting_since)
    jobs = usage.jobs_named(saved.uids, ledger.began_at or ledger.waiting_since, samples)
    if uid in jobs:
        shown.accelerator = jobs[uid].group.accelerator
    if samples:
        shown.job_state = "present"
    elif in_cluster is not None or (uid in jobs and jobs[uid].row.is_released):
        shown.job_state = "gone"
    counted = [job.row.device_seconds() for job in jobs.values() if job.group.accelerator == shown.accelerator]
    shown.ipu_seconds = sum(counted) if counted else ledger.ipu_seconds if ledger.outcome else None


def manifests(place: TaskKey) -> str | None:
    """What each try submitted, as YAML, the newest first."""
    if not (saved := database.xcoms(place, [MANIFESTS_XCOM])):
        return None
    tries = sorted(Manifests.model_validate_json(saved[MANIFESTS_XCOM]).tries.items(), reverse=True)
    return "---\n".join(f"# Try {number}\n{as_yaml(manifest, allow_unicode=True)}" for number, manifest in tries)
