"""Frees what a task holds when its try ends early, for a worker and a trigger alike. The reaper does the rest.

Airflow tells a drained worker and a replaced triggerer to stop just as it does a cancelled task, so the task's state
decides. There may be only seconds, and Airflow may be down: the cluster comes first, and requests are hardly retried.
"""

from __future__ import annotations

import time

from airflow_ipu.lifecycle.records.outcome import JobRef
from airflow_ipu.lifecycle.records.usage import JobUsage
from airflow_ipu.lifecycle.task.actions import Abandon
from airflow_ipu.lifecycle.task.ownership import TaskFacts, is_orphan
from airflow_ipu.runtime.cluster import Cluster, Clusters
from airflow_ipu.runtime.logs.task_log import TaskLog
from airflow_ipu.runtime.queue import tickets
from airflow_ipu.runtime.task import removal, services
from airflow_ipu.spec.naming import owner_of

RETRY_SECONDS = 3


async def abandon(action: Abandon, task: TaskFacts, clusters: Clusters, log: TaskLog) -> list[JobUsage]:
    """Returns the usage of the jobs that it has deleted."""
    if job := action.ticket_for:
        cluster = await clusters.get(job.conn_id)
        await tickets.withdraw_if_orphan(cluster, job, action.ticket_name, task, RETRY_SECONDS, action.try_number)
    unwanted = list(action.to_delete)
    if job := action.job:
        orphan, why = await _judge(await clusters.get(job.conn_id), job, task, action.try_number)
        if why:
            log.say(f"{'Deleting' if orphan else 'Leaving'} {job}: {why}")
        unwanted += [orphan] if orphan else []
    deleted = [await removal.delete(await clusters.get(job.conn_id), job, RETRY_SECONDS) for job in unwanted]
    return [each.usage for each in deleted if each and each.usage]


async def _judge(cluster: Cluster, job: JobRef, task: TaskFacts, asking_try: int | None) -> tuple[JobRef | None, str]:
    """The job, if it is an orphan, and why or why not. It is read after its task, which retains it as it ends."""
    status = await cluster.find(job, RETRY_SECONDS)
    if status is None:
        return None, ""
    job = job.with_uid(status.uid)
    owner = owner_of(status.metadata)
    # A worker that knows only its job's name may find the job that a later try has made under that name.
    if owner and asking_try is not None and owner.try_number > asking_try:
        return None, "a later try has made it"
    orphan, why = is_orphan(status, task, time.time())
    if not orphan:
        return None, why
    if (
        services.is_published(status)
        or await services.version_in_service(cluster, job, status, RETRY_SECONDS) != job.name
    ):
        return job, why
    await services.finish_publishing(cluster, job, status)
    return None, "it is serving already"
