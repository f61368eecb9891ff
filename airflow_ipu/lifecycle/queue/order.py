"""Whose turn it is: a pure function of a namespace's tickets and jobs, and of the V-IPU proxy's counts.

Every triggerer and blocking worker works it out alike, so the queue needs no daemon.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

from airflow_ipu.kinds.base import JobStatus
from airflow_ipu.lifecycle.queue.tickets import Request, Ticket
from airflow_ipu.lifecycle.task.ownership import RETAINED_FOR
from airflow_ipu.spec.naming import OWNER_ANNOTATION, PRIORITY_ANNOTATION, RETAINED_ANNOTATION, SERVICE_LABEL, owner_of

# A waiter that has been asked for a sign of life is passed over after this long. A triggerer's failover is shorter.
ANSWER_SECONDS = 40
# IPUs that should have come free are waited for this long. After that, they count as held with no end.
LINGER_SECONDS = 300
JOBS_NAMED = 3


class Counts(NamedTuple):
    """Of IPUs."""

    total: int
    used: int
    # None if the proxy does not say.
    used_here: int | None
    # Those of `used_here` that no job has explained for LINGER_SECONDS.
    leaked: int = 0


class Turn(Enum):
    NOW = auto()
    # It is first in line, and IPUs are held for it as they come free.
    NEXT = auto()
    LATER = auto()
    # It needs IPUs that are held with no end in sight, so others go ahead.
    BLOCKED = auto()
    ABSENT = auto()
    # For a page, while the proxy gives no counts.
    UNKNOWN = auto()


# Whether the reader may know of a job.
MaySee = Callable[[JobStatus], bool]


class Blockers(NamedTuple):
    """What holds IPUs with no end in sight."""

    # The largest first.
    jobs: tuple[JobStatus, ...] = ()
    # In words.
    others: tuple[str, ...] = ()

    @property
    def key(self) -> object:
        return [job.uid for job in self.jobs], self.others

    def in_words(self, may_see: MaySee) -> str:
        names = list(dict.fromkeys(name_of(job, may_see) for job in self.jobs))
        words = [*names[:JOBS_NAMED], *["more"] * (len(names) > JOBS_NAMED), *self.others]
        return " and ".join(words) or "nobody: the cluster has too few"


NO_BLOCKERS = Blockers()


@dataclass(frozen=True)
class Place:
    ticket: Ticket
    # From 1.
    position: int
    turn: Turn
    # It would start, but for the tickets ahead of it.
    would_fit: bool = False
    blocked_by: Blockers = NO_BLOCKERS

    @property
    def reason(self) -> str:
        """For the task's own log."""
        return self.reason_for(of_same_dag(self.ticket.as_job))

    def reason_for(self, may_see: MaySee) -> str:
        if self.turn is Turn.BLOCKED:
            return f"It needs IPUs that are held by {self.blocked_by.in_words(may_see)}, so smaller jobs go ahead"
        return {
            Turn.NOW: "Its turn has come",
            Turn.NEXT: "It is next, once enough IPUs are free",
            Turn.LATER: "Others are ahead of it",
            Turn.ABSENT: "Its task does not answer, so it is passed over",
            Turn.UNKNOWN: "Its turn cannot be told while the free IPUs are unknown",
        }[self.turn]


def of_same_dag(own: JobStatus) -> MaySee:
    """All that every reader of a task's log is sure to be allowed."""

    def dag_of(job: JobStatus) -> tuple[str, str] | None:
        owner = owner_of(job.metadata)
        return (owner.installation, owner.dag_id) if owner else None

    return lambda job: dag_of(job) == dag_of(own)


def name_of(job: JobStatus, may_see: MaySee) -> str:
    what = "finished job" if not _is_live(job) else "service" if SERVICE_LABEL in job.metadata else "job"
    return f"the {what} {job.name}" if may_see(job) else f"a {what} that you may not see"


def places(tickets: Collection[Ticket], jobs: Collection[JobStatus], counts: Counts, now: float) -> list[Place]:
    """In order: higher priority first, and then older."""
    by_name = {job.name: job for job in jobs}
    holders = _Holders(jobs, counts, now)
    waiting = (ticket for ticket in tickets if _holds_a_place(ticket, by_name.get(ticket.request.job)))
    in_order = sorted(waiting, key=lambda ticket: (-ticket.request.priority, ticket.request.since, ticket.name))
    free = holders.free
    within_reach = counts.total - holders.endless
    is_reserved = False
    found = []
    for position, ticket in enumerate(in_order, 1):
        needed = _needed(ticket.request, within_reach)
        if ticket.asked_at and now >= ticket.asked_at + ANSWER_SECONDS:
            turn = Turn.ABSENT
        elif needed > within_reach:
            turn = Turn.BLOCKED
        elif needed <= free and not is_reserved:
            turn = Turn.NOW
            free = free - needed
        else:
            turn = Turn.LATER if is_reserved else Turn.NEXT
            is_reserved = True
        would_fit = turn in (Turn.NEXT, Turn.LATER) and needed <= holders.free
        found.append(
            Place(ticket, position, turn, would_fit, holders.blockers if turn is Turn.BLOCKED else NO_BLOCKERS)
        )
    return found


def is_explained(jobs: Collection[JobStatus], counts: Counts) -> bool:
    """Whether all IPUs in use are those of running jobs here, so that a watch will tell when any come free."""
    return counts.used <= sum(_size(job) for job in jobs if job.admitted and _is_live(job))


def without_a_job(jobs: Collection[JobStatus], counts: Counts) -> int:
    """How many of this namespace's IPUs are in partitions that no job has."""
    return max((counts.used_here or 0) - sum(_size(job) for job in jobs if job.admitted), 0)


def _holds_a_place(ticket: Ticket, job: JobStatus | None) -> bool:
    if job is None:
        return ticket.state != "done"
    # A job may lose its partition before its task has submitted it again. Even a completed one may have been evicted.
    return ticket.state == "started" and not _is_live(job)


def _needed(request: Request, within_reach: int) -> int:
    instances = (
        min(request.instances, max(within_reach // request.ipus, 1)) if request.is_flexible else request.instances
    )
    return request.ipus * instances


class _Holders:
    def __init__(self, jobs: Collection[JobStatus], counts: Counts, now: float) -> None:
        running = sum(_size(job) for job in jobs if job.admitted and _is_live(job))
        over = sum(_size(job) for job in jobs if job.admitted and not _is_live(job))
        used_here = min(counts.used, running + over) if counts.used_here is None else counts.used_here
        # Only the proxy knows whether a job that is over still has its partition.
        still_held = min(over, max(used_here - running, 0))
        elsewhere = max(counts.used - used_here, 0)

        endless = [job for job in jobs if job.admitted and _has_no_end(job, now) and (_is_live(job) or still_held)]
        live = sum(_size(job) for job in endless if _is_live(job))
        self.endless = elsewhere + counts.leaked + live + min(sum(map(_size, endless)) - live, still_held)

        # The proxy may not yet count a job that the queue has just started. One that cannot fit any more holds nothing.
        started = (job for job in jobs if not job.admitted and _is_live(job) and PRIORITY_ANNOTATION in job.metadata)
        promised = sum(_size(job) for job in started if _size(job) <= counts.total - self.endless)
        self.free = counts.total - elsewhere - max(used_here, running + still_held + promised)

        others = {"jobs in other namespaces": elsewhere, "partitions that have no job": counts.leaked}
        largest_first = sorted(filter(_size, endless), key=_size, reverse=True)
        self.blockers = Blockers(tuple(largest_first), tuple(words for words, ipus in others.items() if ipus))


def _size(job: JobStatus) -> int:
    return job.devices * job.instances


def _is_live(job: JobStatus) -> bool:
    return not (job.completed or job.finished_at or job.deleting_since)


def _has_no_end(job: JobStatus, now: float) -> bool:
    if job.deleting_since:
        return now >= job.deleting_since + LINGER_SECONDS
    # A controller may give a failed job no time of completion.
    ended_at = job.finished_at or (job.status_written_at if job.ended else None)
    if ended_at and now >= ended_at + LINGER_SECONDS:
        return True
    # Nothing deletes another's finished job for it.
    is_left = not _is_live(job) and OWNER_ANNOTATION not in job.metadata
    is_retained = job.metadata.get(RETAINED_ANNOTATION) in RETAINED_FOR
    return is_left or is_retained or SERVICE_LABEL in job.metadata or job.policy.type == "Always"
