"""Deleting a job, which is the only confirmed way to free its IPUs."""

from __future__ import annotations

import contextlib
import math
import time

from airflow_ipu.kinds import POD, observe
from airflow_ipu.kinds.base import JobStatus
from airflow_ipu.lifecycle.ownership import TaskFacts, is_orphan
from airflow_ipu.lifecycle.records import JobRef
from airflow_ipu.runtime import accounting, services
from airflow_ipu.runtime.accounting import Account
from airflow_ipu.runtime.cluster import Cluster, collection, path_of
from airflow_ipu.spec.naming import JOB_LABEL, SERVICE_LABEL, owner_of


async def delete(
    cluster: Cluster, job: JobRef, patience: float | None = None, account: Account | None = None
) -> JobStatus | None:
    """Deletes the job and its Service. Returns what it found, or None if the job had already gone."""
    if (status := await cluster.find(job, patience)) is None:
        return None
    usage = await accounting.look(cluster, job, status) if account else None
    service = status.metadata.get(SERVICE_LABEL)
    if service and not (services.is_published(status) or status.deleting_since):
        await services.rule_out(cluster, job, service, patience)
    if not status.deleting_since:
        await cluster.client.delete(path_of(job), status.uid, patience)
    usage = usage and usage.released(time.time())
    if service:
        await services.remove(cluster, job, service, patience)
    if account and usage and usage.owner:
        with contextlib.suppress(Exception):
            await account(usage)
    return status


async def delete_if_orphan(
    cluster: Cluster,
    job: JobRef,
    task: TaskFacts | None,
    patience: float | None = None,
    asking_try: float = math.inf,
    account: Account | None = None,
) -> str | None:
    """Returns a line for the log. The job is read after its task, which retains it just before it ends."""
    if (status := await cluster.find(job, patience)) is None:
        return None
    # A worker that knows only its job's name may find the job that a later try has made under that name.
    if (owner := owner_of(status.metadata)) and owner.try_number > asking_try:
        return f"Leaving {job}: a later try has made it"
    orphan, why = is_orphan(status, task, time.time())
    job = job.beside(job.name, status.uid)
    if (
        orphan
        and not services.is_published(status)
        and await services.version_in_service(cluster, job, status, patience) == job.name
    ):
        await services.finish_publishing(cluster, job, status)
        return f"Leaving {job}: it is serving already"
    if orphan:
        await delete(cluster, job, patience, account)
    return f"Deleted {job}: {why}" if orphan else f"Leaving {job}: {why}"


async def remove(cluster: Cluster, job: JobRef, account: Account | None = None) -> JobRef | None:
    """Deletes the job. Returns it, with its UID, unless nothing of it is left to wait for."""
    if status := await delete(cluster, job, account=account):
        return job.beside(job.name, status.uid)
    async for raw in cluster.client.items(collection(job.namespace, "Pod"), labelSelector=f"{JOB_LABEL}={job.name}"):
        if (seen := observe(POD, raw)) and seen.pod and seen.pod.phase not in ("Succeeded", "Failed"):
            # A job that was started from the queue may be known only by its name.
            return job.beside(job.name, job.uid or seen.pod.job_key)
    return None
