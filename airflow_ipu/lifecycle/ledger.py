"""A task instance's memory of its job, and what a new try makes of it. A stored format."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import Field, model_validator

from airflow_ipu.lifecycle.format1 import converted_ledger
from airflow_ipu.lifecycle.history import History
from airflow_ipu.lifecycle.records import JobRef, Moment, Outcome
from airflow_ipu.lifecycle.stored import Record, Stored
from airflow_ipu.lifecycle.totals import Totals
from airflow_ipu.lifecycle.usage import JobUsage, merged
from airflow_ipu.lifecycle.waits import Batch
from airflow_ipu.spec.code import Snapshot
from airflow_ipu.spec.naming import Owner
from airflow_ipu.spec.options import RestartPolicy, RunOptions

# phases.py says how one leads to the next.
Phase = Literal["preparing", "submitting", "attaching", "running", "releasing", "deleting", "done"]


MAX_JOBS_COUNTED = 200


class Serving(Record):
    port: int
    name: str | None
    max_lifetime: float | None


class Submitted(Record):
    """What a job was when it was submitted. The DAG may change while it runs."""

    options: RunOptions
    accelerator: str
    devices: int
    folders: dict[str, str]
    claim: str | None
    serving: Serving | None
    result_in_log: bool
    code: Snapshot | None = None
    batch: Batch | None = None


class Ledger(Stored):
    format: int = Field(default=2, le=2)
    phase: Phase = "preparing"
    owner: Owner
    deadline: float | None = None
    waiting_since: float
    # When its first try began. A retry keeps it, and a clear does not.
    began_at: float = 0
    not_before: float = 0
    choice: int = 0
    submissions: int = 0
    job: JobRef | None = None
    submitted: Submitted | None = None
    # The job for which the task's ticket was last made, until that ticket is withdrawn.
    ticket: JobRef | None = None
    # By the first choice that runs it. A retry keeps these, and a clear does not.
    snapshots: dict[int, Snapshot] = {}
    # Jobs that must be gone before another starts, or the task ends.
    retiring: list[JobRef] = []
    policy_restarts: int = 0
    infra_restarts: int = 0
    times_turned_away: int = 0
    # Where a device has failed, or a kubelet has rejected a pod.
    bad_nodes: list[str] = []
    restarts: int = 0
    ipu_seconds: float = 0
    totals: Totals = Field(default_factory=Totals)
    # Of the jobs that this task instance has made or deleted. Not even a clear drops them.
    usage: list[JobUsage] = []
    story: list[Moment] = []
    outcome: Outcome | None = None
    url: str | None = None
    # What a sensor has seen so far. Airflow clears a task's XComs between two pokes.
    history: History | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_format_1(cls, fields: Any) -> Any:
        return converted_ledger(fields) if isinstance(fields, dict) and fields.get("format") == 1 else fields

    @property
    def may_be_serving(self) -> bool:
        """Its service was ready, so the Service may have been switched to it."""
        is_service = self.submitted is not None and self.submitted.serving is not None
        return bool(self.url) or (is_service and self.outcome is not None and self.outcome.failure is None)

    def restarts_left(self, policy: RestartPolicy) -> int:
        return max(policy.limit - self.policy_restarts, 0)

    def note_usage(self, *looks: JobUsage | None) -> None:
        own = (look for look in looks if look and look.owner and look.owner.installation == self.owner.installation)
        jobs = merged([*self.usage, *own]).values()
        self.usage = [job for job in jobs if job.sizes or not job.is_released][-MAX_JOBS_COUNTED:]


def begin_try(saved: Ledger | None, owner: Owner, deadline: float | None, now: float) -> Ledger:
    """The ledger that an operator starts or resumes from."""
    fresh = Ledger(owner=owner, deadline=deadline, waiting_since=now, began_at=now)
    if saved is None or saved.owner.try_id == owner.try_id:
        return saved or fresh
    is_retry, failure = owner.continues(saved.owner), saved.outcome and saved.outcome.failure
    if is_retry and (not failure or failure.is_final):
        # A job that was running, or a service that was published, may have gone since.
        phase = "attaching" if saved.phase == "running" else "releasing" if saved.url else saved.phase
        return saved.model_copy(update={"owner": owner, "deadline": deadline, "phase": phase})
    # A clear, or a retry of a job that failed: start afresh, once what is left has gone. A service goes on until then.
    fresh.retiring = list(saved.retiring)
    if saved.job and not saved.may_be_serving:
        fresh.retiring.append(saved.job)
    # Also over a clear, which may bring back an earlier max_tries, and with it a name that a lost pod still has.
    fresh.submissions, fresh.usage = saved.submissions, saved.usage
    fresh.ticket = saved.ticket and saved.ticket.beside(saved.ticket.name, None)
    if is_retry:
        fresh.story, fresh.ipu_seconds, fresh.snapshots = saved.story, saved.ipu_seconds, saved.snapshots
        fresh.began_at, fresh.bad_nodes = saved.began_at, saved.bad_nodes
        fresh.restarts, fresh.totals = saved.restarts + bool(saved.ipu_seconds), saved.totals
    return fresh


def begin_poke(saved: Ledger | None, owner: Owner, job: JobRef, deadline: float, now: float) -> Ledger:
    """The ledger that a sensor starts from. An outcome in it counts only if the job turns out to be gone."""
    ledger = Ledger(owner=owner, phase="attaching", job=job, deadline=deadline, waiting_since=now)
    ledger.usage = saved.usage if saved else []
    if saved and saved.owner.try_id == owner.try_id:
        ledger.waiting_since, ledger.history = saved.waiting_since or now, saved.history
    # After a clear, a bare name means the next job of that name.
    if saved and saved.outcome and (job.uid == saved.outcome.uid if job.uid else owner.continues(saved.owner)):
        ledger.outcome, ledger.totals = saved.outcome, saved.totals
    return ledger


def resume_sensing(saved: Ledger | None, owner: Owner, job: JobRef, now: float) -> Ledger:
    """A sensor of the first release saved no ledger until it had an outcome, and no job in it."""
    if saved and saved.owner.try_id == owner.try_id:
        return saved.model_copy(update={"job": saved.job or job})
    return Ledger(owner=owner, phase="running", job=job, waiting_since=now)
