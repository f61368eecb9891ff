"""What a task can wait for. Each wait is a trigger's argument, so it holds no credentials and nothing of the spec."""

from __future__ import annotations

import json
from typing import ClassVar, Literal

from pydantic import Field

from airflow_ipu.lifecycle.format1 import converted_wait
from airflow_ipu.lifecycle.records import Goal, JobRef
from airflow_ipu.lifecycle.stored import Record, Stored
from airflow_ipu.spec.options import FailureRule, Keep, Progress, Timeouts

# "scan" follows the log for a result, without showing it.
Logs = Literal["show", "scan", "off"]


class Wait(Stored):
    goal: ClassVar[Goal]
    format: int = Field(default=2, le=2)
    deadline: float | None = None

    @property
    def connection(self) -> str | None:
        return None

    def to_json(self) -> str:
        return json.dumps({"type": type(self).__name__} | self.model_dump(mode="json"))


class Pause(Wait):
    goal = "pause"
    until: float


class Capacity(Wait):
    goal = "capacity"
    conn_id: str
    ipus: int
    partitions: int
    interval: float

    @property
    def connection(self) -> str:
        return self.conn_id


class JobWait(Wait):
    job: JobRef
    since: float
    timeouts: Timeouts = Field(default_factory=Timeouts)

    @property
    def connection(self) -> str:
        return self.job.conn_id


class PartitionReady(JobWait):
    goal = "partition"


class JobGone(JobWait):
    goal = "gone"


class JobScaled(JobWait):
    goal = "scaled"
    instances: int


class Batch(Record):
    """The job's instances share out shards, so the work is done as soon as any one of them says so."""

    count: int
    max_failed: int


class RunWait(JobWait):
    """A wait in which the pods' output is followed, and their failures are diagnosed."""

    rules: list[FailureRule] = []
    logs: Logs = "off"
    progress: Progress | None = None
    batch: Batch | None = None


class JobFinished(RunWait):
    """For an onlooker, who leaves the job as it is."""

    goal = "finished"


class OwnerWait(RunWait):
    """For the job's own task. The job is deleted if the task is cancelled, and by `keep` when it ends."""

    keep: Keep
    # Names the ticket that holds the job, if the job is to wait its turn. The job has no UID until then.
    ticket: str | None = None
    # Earlier submissions' attempts, and those that the restart policy allows in all: "attempt 2 of 4".
    earlier_attempts: int = 0
    allowed_attempts: int = 0
    times_turned_away: int = 0
    # Of earlier submissions: their time on the devices, and the highest step that they reached.
    earlier_seconds: float = 0
    best_step: float | None = None


class OwnJobFinished(OwnerWait):
    goal = "finished"


class TurnTaken(OwnerWait):
    """For a task that does not wait for its job, but must wait for its turn."""

    goal = "finished"


class ServiceReady(OwnerWait):
    goal = "ready"


_TYPES = (Pause, Capacity, PartitionReady, JobGone, JobScaled, JobFinished, OwnJobFinished, TurnTaken, ServiceReady)


def read_wait(text: str) -> Wait:
    fields = json.loads(text)
    fields = converted_wait(fields) if fields["format"] == 1 else fields
    return {each.__name__: each for each in _TYPES}[fields["type"]].model_validate(fields)
