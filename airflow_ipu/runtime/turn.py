"""Waits for a ticket's turn, and starts its job."""

from __future__ import annotations

import asyncio
import contextlib
import math
import time

from airflow_ipu.kube.errors import KubeError
from airflow_ipu.lifecycle.history import History
from airflow_ipu.lifecycle.queue import Place, Turn
from airflow_ipu.lifecycle.records import Failure
from airflow_ipu.lifecycle.waits import OwnerWait
from airflow_ipu.runtime import tickets
from airflow_ipu.runtime.cluster import Cluster, shared
from airflow_ipu.runtime.queue import Queue
from airflow_ipu.runtime.story import TaskLog

# A waiter that starts after its time has run out still gets this long to see whether its turn has come.
LAST_LOOK_SECONDS = 2


async def await_turn(cluster: Cluster, wait: OwnerWait, name: str, log: TaskLog, history: History) -> str | Failure:
    """Returns the UID of the job that the ticket of this `name` holds, once that job has been started."""
    job, history.job_name, said = wait.job, wait.job.name, ""
    limit = math.inf if wait.timeouts.partition is None else wait.since + wait.timeouts.partition
    limit = min(limit, wait.deadline or math.inf)
    async with shared((cluster, job.namespace), lambda: Queue(cluster, job.namespace)) as queue:
        with queue.waiter(name) as changed:
            # A job that has been started must be followed, even if the proxy is silent and there is no order.
            look_at = time.time()
            while True:
                await _until(changed, look_at)
                look_at = limit
                try:
                    place, is_late = _own(queue.place_of(name), wait), time.time() >= limit
                except KubeError:
                    if not await _has_left_the_queue(cluster, wait, name):
                        raise
                    return await tickets.start(cluster, job, name)
                if (place is None or is_late) and await _has_left_the_queue(cluster, wait, name):
                    return await tickets.start(cluster, job, name)
                if wait.deadline and time.time() >= wait.deadline:
                    return Failure(code="deadline", message=f"Time ran out while {job} was in the queue.")
                if place and place.turn is Turn.NOW:
                    if isinstance(started := await tickets.start(cluster, job, name), str):
                        log.tell(history.story, "submitted", f"Submitted {job}, whose turn has come")
                    return started
                if is_late:
                    why = f" {place.reason}." if place else ""
                    message = f"After {wait.timeouts.partition:g} s, {job} is still in the queue.{why}"
                    return Failure(code="partition_timeout", message=message)
                if place and place.turn is not Turn.ABSENT and place.reason != said:
                    said = place.reason
                    log.tell(history.story, "waiting", f"Place {place.position} in the queue. {said}")


async def _until(changed: asyncio.Event, limit: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(None if limit == math.inf else max(limit - time.time(), LAST_LOOK_SECONDS)):
            await changed.wait()
    changed.clear()


def _own(place: Place | None, wait: OwnerWait) -> Place | None:
    """The watch may still show the ticket as it was for an earlier job."""
    return place if place and place.ticket.terms.job == wait.job.name and place.ticket.state == "waiting" else None


async def _has_left_the_queue(cluster: Cluster, wait: OwnerWait, name: str) -> bool:
    """By a fresh read. An earlier trigger may have made the job, and died before it could note that."""
    ticket = await tickets.find(cluster, wait.job.namespace, name)
    if ticket is None or ticket.terms.job != wait.job.name or ticket.state != "waiting":
        return True
    return await cluster.find(wait.job) is not None
