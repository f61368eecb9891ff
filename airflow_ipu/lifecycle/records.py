"""The small records that pass between worker and triggerer. All of them are stored formats."""

from __future__ import annotations

import json
from typing import Any, Literal

from airflow_ipu.lifecycle.metrics import Metrics
from airflow_ipu.lifecycle.stored import Record, Stored, stored_as
from airflow_ipu.lifecycle.usage import JobUsage
from airflow_ipu.spec.options import Action

Goal = Literal["finished", "ready", "scaled", "partition", "gone", "capacity", "pause"]
Stage = Literal["submitted", "waiting", "partition", "starting", "running", "silent", "restarting", "failed", "done"]
TimeoutCode = Literal[
    "controller_timeout", "partition_timeout", "start_timeout", "deletion_timeout", "deadline", "hung", "run_timeout"
]
Code = (
    Literal[
        "job_failed",
        "deleted",
        "turned_away",
        "never_fits",
        "bad_result",
        "bad_spec",
        "no_code",
        "cluster",
        "shards_failed",
    ]
    | TimeoutCode
)
# Past this many characters, a result is kept out of what is saved or logged again and again.
LARGE_RESULT = 16 * 1024


class JobRef(Record):
    conn_id: str
    namespace: str
    name: str = ""
    uid: str | None = None
    kind: str = "IPUJob"

    def __str__(self) -> str:
        return f"{self.kind} {self.namespace}/{self.name}"

    def beside(self, name: str, uid: str | None) -> JobRef:
        """Another job of the same kind, in the same place."""
        return self.model_copy(update={"name": name, "uid": uid})

    def whereabouts(self) -> dict[str, Any]:
        """As users get it, and pass it on as `job`."""
        return self.model_dump(exclude={"conn_id"}) | {"kubernetes_conn_id": self.conn_id}


class Moment(Record):
    """A line of a task's story."""

    at: float
    stage: Stage
    text: str


class Failure(Record):
    code: Code
    message: str
    action: Action = "retry"
    pod: str | None = None
    exit_code: int | None = None
    reason: str | None = None
    last_lines: list[str] = []
    bad_node: str | None = None
    # It only shows that another rank has failed.
    is_symptom: bool = False
    # The job will start nothing more by itself.
    may_be_kept: bool = stored_as("at_rest", "may_be_kept", False)

    @property
    def is_our_stop(self) -> bool:
        """The watchdog or a rule has found fault with a job that was still running."""
        return self.reason in ("Hung", "LogPattern")

    @property
    def is_final(self) -> bool:
        """Neither a restart nor a retry follows it."""
        return self.action in ("fail", "skip")


class Outcome(Stored):
    """How a wait ended."""

    goal: Goal
    uid: str | None = None
    failure: Failure | None = None
    # One for each instance. JSON text, so that Airflow never deserializes what a job wrote.
    results: list[str | None] = []
    # False for a success that rests on the controller's status, since some pods were removed unseen.
    seen_to_end: bool = True
    # The controller's restarts, and how many of those the program was not to blame for.
    restarts: int = 0
    infra_restarts: int = 0
    ipu_seconds: float = 0
    waited: float = 0
    ran: float = 0
    story: list[Moment] = []
    ended_at: float | None = None
    metrics: Metrics | None = None
    usage: JobUsage | None = None
    # This only stands for an outcome that was too large for a trigger's event.
    is_stored_apart: bool = False

    @property
    def is_unreached(self) -> bool:
        """Whoever waited could not read the cluster, so this says nothing of the job."""
        return self.failure is not None and self.failure.code == "cluster" and not self.is_stored_apart

    def values(self) -> list[Any]:
        return [None if text is None else json.loads(text) for text in self.results]

    def revised_by(self, later: Outcome) -> Outcome:
        """Which of two looks at one job counts. A later one may come after the delete, so it must prove more."""
        if later.failure or not later.seen_to_end:
            return self
        if self.failure:
            return self if self.failure.is_final else later
        return later if later.results.count(None) < self.results.count(None) else self
