"""Notes what a job has held, for one who changes or deletes it. Nothing here may keep a job from being deleted."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from datetime import UTC, datetime

from airflow_ipu.kinds.base import JobStatus
from airflow_ipu.kube.errors import KubeError
from airflow_ipu.lifecycle.goodput import usage_of
from airflow_ipu.lifecycle.history import history_from
from airflow_ipu.lifecycle.records import JobRef
from airflow_ipu.lifecycle.usage import JobUsage
from airflow_ipu.runtime.cluster import Cluster

# A task counts its own jobs in its ledger. A job that ends in another way is counted in a Variable.
USAGE_PREFIX = "airflow_ipu_usage_"
USAGE_DESCRIPTION = "What an IPU job held. Deleting this leaves that job out of usage reports."
KEPT_DAYS = 366
LOOK_SECONDS = 1

Account = Callable[[JobUsage], Awaitable[None]]


async def look(cluster: Cluster, job: JobRef, status: JobStatus) -> JobUsage:
    history = history_from(status, (), time.time())
    with contextlib.suppress(KubeError, TimeoutError):
        async with asyncio.timeout(LOOK_SECONDS):
            history = await cluster.history_of(job, status, patience=0)
    return usage_of(job, status, history, time.time())


def key_of(usage: JobUsage) -> str:
    return f"{first_key_at(usage.seen_at)}_{usage.uid}"


def first_key_at(at: float) -> str:
    """Keys sort by time, so that old ones can be told without being read."""
    return f"{USAGE_PREFIX}{datetime.fromtimestamp(max(at, 0), UTC):%Y%m%dT%H%M%S}"


def collecting(looks: list[JobUsage]) -> Account:
    async def collect(usage: JobUsage) -> None:
        looks.append(usage)

    return collect
