"""Reads a namespace's jobs and the cluster's capacity, and ties the jobs to their tasks."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import time
from dataclasses import dataclass, field

from airflow_ipu.admin.overview import Row, credit_partitions_in_making, describe
from airflow_ipu.integration import database, settings
from airflow_ipu.integration.connections import shared_clusters
from airflow_ipu.kinds import KINDS, POD
from airflow_ipu.kinds.base import JobStatus, PodStatus
from airflow_ipu.kube.errors import KubeError
from airflow_ipu.lifecycle.goodput import usage_of
from airflow_ipu.lifecycle.history import Glance, history_from
from airflow_ipu.lifecycle.ownership import owner_in
from airflow_ipu.lifecycle.records import JobRef
from airflow_ipu.lifecycle.usage import JobUsage
from airflow_ipu.runtime.cluster import Cluster, explain
from airflow_ipu.runtime.store import GLANCE_XCOM

FRESH_SECONDS = 2
FIRST_LIST_SECONDS = 8
ANSWER_SECONDS = 4
# The watches stay open for this long after the last viewer has left.
LINGER_SECONDS = 120


@dataclass
class Survey:
    kubernetes_conn_id: str
    namespace: str | None
    used: int | None = None
    free: int | None = None
    problem: str | None = None
    jobs: list[Row] = field(default_factory=list)

    @property
    def size(self) -> int | None:
        return None if self.used is None or self.free is None else self.used + self.free


class Surveyor:
    """However many ask, there is one pair of watches and one survey every few seconds."""

    def __init__(self, conn_id: str, namespace: str | None) -> None:
        self._conn_id, self._namespace = conn_id, namespace
        self._held = contextlib.AsyncExitStack()
        self._latest: tuple[float, asyncio.Task[Survey]] | None = None
        self._closing: asyncio.Task[None] | None = None
        self.last: Survey | None = None
        self._own_jobs: list[tuple[JobStatus, list[PodStatus]]] = []

    async def survey(self) -> Survey:
        if self._latest is None or (self._latest[1].done() and time.monotonic() - self._latest[0] > FRESH_SECONDS):
            self._latest = (time.monotonic(), asyncio.create_task(self._take(), context=contextvars.Context()))
        return await asyncio.shield(self._latest[1])

    def usage(self) -> list[JobUsage]:
        """Of this Airflow's jobs, as of the last survey. None are given if that may be out of date."""
        if self.last is None or self.last.problem:
            return []
        place, now = JobRef(conn_id=self._conn_id, namespace=self.last.namespace or ""), time.time()
        return [usage_of(place, job, history_from(job, pods, now), now) for job, pods in self._own_jobs]

    async def close(self, after: float = 0) -> None:
        await asyncio.sleep(after)
        await asyncio.shield(self._held.pop_all().aclose())

    async def _take(self) -> Survey:
        survey = Survey(self._conn_id, self._namespace)
        if self._closing:
            self._closing.cancel()
        # The last survey's watches are let go only once this one holds them too.
        async with self._held.pop_all():
            try:
                await self._fill(survey)
            except KubeError as error:
                survey.problem = explain(error)
            finally:
                self._closing = asyncio.create_task(self.close(LINGER_SECONDS))
        self.last = survey
        return survey

    async def _fill(self, survey: Survey) -> None:
        cluster = await (await self._held.enter_async_context(shared_clusters())).get(self._conn_id)
        namespace = survey.namespace = await cluster.namespace(self._namespace)
        informers = {
            kind: await self._held.enter_async_context(cluster.watch(namespace, kind)) for kind in KINDS.values()
        }
        errors = (informer.error for informer in informers.values() if informer.error)
        try:
            async with asyncio.timeout(FIRST_LIST_SECONDS):
                for informer in informers.values():
                    await informer.listed()
        except TimeoutError:
            raise next(errors, KubeError("The cluster did not answer in time.")) from None
        silence, capacity = await asyncio.gather(_silence_of(cluster), cluster.vipu.capacity_if_known(FRESH_SECONDS))
        if error := next(errors, silence):
            survey.problem = f"{explain(error)}. What is shown may be out of date."
        if capacity:
            survey.used, survey.free = capacity.used, capacity.free

        def pods_of(job: JobStatus) -> list[PodStatus]:
            return [each.pod for key in (job.uid, job.name) for each in informers[POD].get(key) if each.pod]

        jobs = [each.job for informer in informers.values() for each in informer.all() if each.job]
        with_pods = [(job, pods_of(job)) for job in jobs]
        survey.jobs = await asyncio.to_thread(_rows, with_pods)
        own = {(row.kind, row.name) for row in survey.jobs if row.dag_id}
        self._own_jobs = [(job, pods) for job, pods in with_pods if (job.kind.name, job.name) in own]
        if capacity:
            credit_partitions_in_making(survey.jobs, capacity.used_by_namespace.get(namespace, 0))


async def _silence_of(cluster: Cluster) -> KubeError | None:
    """A watch takes over a minute to notice that the server has gone silent."""
    try:
        async with asyncio.timeout(ANSWER_SECONDS):
            await cluster.client.request("GET", "/version", patience=0)
    except TimeoutError:
        return KubeError("The cluster's API server does not answer")
    except KubeError as error:
        return error if error.transient else None
    return None


def _rows(jobs: list[tuple[JobStatus, list[PodStatus]]]) -> list[Row]:
    installation = settings.known_installation() if any(job.metadata for job, _ in jobs) else None
    owners = [owner_in(job, installation) for job, _ in jobs]
    places = [database.place_of(owner) for owner in owners if owner]
    facts, now = database.task_facts(places) if places else {}, time.time()
    rows = [
        describe(job, pods, owner, lambda owner: facts.get(database.place_of(owner)), now)
        for (job, pods), owner in zip(jobs, owners, strict=True)
    ]
    texts = database.own_xcoms(GLANCE_XCOM, places=set(places)).values() if places else ()
    glances = {glance.uid: glance for glance in map(Glance.model_validate_json, texts)}
    for row, (job, _) in zip(rows, jobs, strict=True):
        if (glance := glances.get(job.uid)) and row.state == "running":
            row.step, row.total, row.due_at, row.silent_since = (
                glance.step,
                glance.total,
                glance.due_at,
                glance.silent_since,
            )
    return sorted(rows, key=lambda row: (-row.ipus_held, row.created_at, row.name))
