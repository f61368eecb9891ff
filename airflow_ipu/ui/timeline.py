"""A task instance's story, from XCom alone, so that it outlives the job."""

from __future__ import annotations

import json
import math
import time
from dataclasses import dataclass, field
from typing import Literal

from airflow_ipu.integration import database, usage
from airflow_ipu.lifecycle.history import Glance, History
from airflow_ipu.lifecycle.ledger import Ledger
from airflow_ipu.lifecycle.metrics import STEP, TOTAL, Metrics, Point, Values
from airflow_ipu.lifecycle.records import JobRef, Moment
from airflow_ipu.lifecycle.usage import JobUsage, Split, merged
from airflow_ipu.runtime.store import HISTORY_XCOM, LEDGER_XCOM, MANIFESTS_XCOM, Manifests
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
    progress: Glance = field(default_factory=Glance)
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
    # By UID, over all its tries.
    usage: dict[str, JobUsage]

    @property
    def has_outlived_its_task(self) -> bool:
        """Only the cluster can then say whether the job is still there."""
        newest = self.usage.get(self.job.uid or "") if self.job else None
        return self.state not in LIVE and newest is not None and not newest.is_released


def saved_for(place: TaskKey) -> Saved | None:
    if (task := database.task_facts([place]).get(place)) is None:
        return None
    saved = database.xcoms(place, [LEDGER_XCOM, HISTORY_XCOM])
    if LEDGER_XCOM not in saved:
        return Saved(place, task.state, None, History(), _job_returned(place), {})
    ledger = Ledger.model_validate_json(saved[LEDGER_XCOM])
    history = History.model_validate_json(saved.get(HISTORY_XCOM, "{}"))
    if (
        ledger.outcome
        or not ledger.job
        or not (history.is_of(ledger.job) or (ledger.job.uid is None and not ledger.submitted))
    ):
        history = History()
    return Saved(place, task.state, ledger, history, ledger.job, usage.jobs_of(place, history))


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
    is_queued = ledger.ticket is not None and ledger.phase == "running"
    # A job is named before its code is packed, and the task may get no further.
    if job and ledger.submitted and not (job.uid or history.uid or is_queued):
        shown.name = None
    shown.moments, shown.restarts = [*ledger.story, *history.story], ledger.restarts + history.restarts
    if shown.moments:
        # The task's time counts from before it packs its code, which is before its first moment.
        shown.began_at = min(shown.moments[0].at, ledger.began_at or math.inf)
    if not is_live:
        shown.ended_at = shown.moments[-1].at if ledger.outcome and shown.moments else database.ended_at(saved.place)
    _add_usage(shown, saved, ledger, in_cluster)

    metrics = ledger.totals.metrics.followed_by(history.metrics or Metrics())
    shown.metrics, shown.series, shown.progress = metrics.last, metrics.series, history.glance if is_live else Glance()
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
    present = [look for look in in_cluster or () if look.uid in saved.usage]
    jobs, uid = merged([*saved.usage.values(), *present]), (saved.job and saved.job.uid) or saved.history.uid
    if newest := jobs.get(uid or ""):
        if newest.is_released or (in_cluster is not None and not present):
            shown.job_state = "gone"
        elif present or saved.state in LIVE:
            shown.job_state, newest.seen_at = "present", time.time()
        if not newest.is_released and not ledger.outcome:
            newest.seen_at = max(newest.seen_at, shown.ended_at or 0)
        shown.accelerator = newest.accelerator
    # It may also have deleted another task's job, such as the last version of its service.
    own = [job for job in jobs.values() if job is newest or (job.owner and job.owner.key == saved.place)]
    counted = [job.device_seconds() for job in own if job.accelerator == shown.accelerator]
    # Version 1.0 kept no more than this figure.
    shown.ipu_seconds = sum(counted) if counted else ledger.ipu_seconds if ledger.outcome else None
    shown.goodput = ledger.totals.split or None
    if newest and saved.history.usage and (split := newest.split):
        shown.goodput = ledger.totals.split_with(newest, split, ledger.waiting_since)


def manifests(place: TaskKey) -> str | None:
    """What each try submitted, as YAML, the newest first."""
    if not (saved := database.xcoms(place, [MANIFESTS_XCOM])):
        return None
    tries = sorted(Manifests.model_validate_json(saved[MANIFESTS_XCOM]).tries.items(), reverse=True)
    return "---\n".join(f"# Try {number}\n{as_yaml(manifest, allow_unicode=True)}" for number, manifest in tries)
