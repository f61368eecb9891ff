"""The reaper that needs no set-up: the API server sweeps each namespace that workers have recorded.

Nobody has asked it to delete anything, so it goes only by what it has seen in two sweeps running, and only by the
tasks of the database that made a job. lease.py says which server sweeps.
"""

from __future__ import annotations

import asyncio
import logging
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from airflow_ipu.admin import usage_records
from airflow_ipu.admin.lease import MOVED_SECONDS, Lease
from airflow_ipu.admin.reaper import Finding, LookUp, Reaper
from airflow_ipu.admin.variables import Variables, reap_records
from airflow_ipu.kube.errors import ApiError, CredentialsError, KubeError, PluginNotAllowed, Unreachable
from airflow_ipu.lifecycle.records.outcome import JobRef
from airflow_ipu.lifecycle.records.stored import read
from airflow_ipu.lifecycle.records.sweeps import (
    DATABASE_KEY,
    NAMESPACE_PREFIX,
    DatabaseRecord,
    SweepReport,
    UsedNamespace,
    why_unswept,
)
from airflow_ipu.lifecycle.records.usage import JobUsage
from airflow_ipu.lifecycle.task.ownership import is_orphan
from airflow_ipu.runtime.cluster import Cluster, ClusterConfig, Clusters, NoConnection, explain

log = logging.getLogger(__name__)

# Any task can record a namespace, so only the most recently used are swept.
MOST_NAMESPACES = 200
MOST_LEFT_NAMED = 20
ANSWER_SECONDS = 10
SWEEP_SECONDS = 120
# What is not deleted in this time waits for the next sweep, so that the Lease is renewed in time.
DELETING_SECONDS = 10
# This often, connections are looked up again and the Variables of ended tasks are removed.
TIDY_SECONDS = 600
# An empty namespace is no longer swept once no task has used it for this long.
FORGET_SECONDS = 30 * 86400
# A job that was made up to this long after another database was last seen may be that one's.
RIVAL_SECONDS = 600
UNMARKED = "it is from before version 2.0, or from another database. `airflow-ipu reap` deletes it"


def database_record(variables: Variables, address: str, reap_every: float) -> DatabaseRecord:
    """It is made if it is missing."""

    def current(text: str | None) -> str:
        record = read(DatabaseRecord, text) or DatabaseRecord(id=secrets.token_hex(8), address=address, reap_every=0)
        record.reap_every = reap_every
        return record.model_dump_json()

    variables.change(DATABASE_KEY, current)
    return DatabaseRecord.model_validate_json(variables.get(DATABASE_KEY) or "")


def recorded_namespaces(variables: Variables) -> list[UsedNamespace]:
    """The most recently used first."""
    found = (read(UsedNamespace, variables.get(key)) for key in variables.keys(NAMESPACE_PREFIX)[: 5 * MOST_NAMESPACES])
    return sorted(filter(None, found), key=lambda used: -used.used_at)[:MOST_NAMESPACES]


async def reap_on_request(reaper: Reaper, variables: Variables, dry_run: bool) -> list[Finding]:
    """For the command and the operator. They too stand down in a database that is known to be a copy."""
    if database := read(DatabaseRecord, variables.get(DATABASE_KEY)):
        used = UsedNamespace(conn_id=reaper.place.conn_id, namespace=reaper.place.namespace)
        lease = Lease(used, reaper.installation, database.id, time.monotonic())
        try:
            if not await lease.is_in_step(reaper.cluster, variables):
                raise KubeError(f"Nothing is reaped in {used.namespace}. {lease.advice}")
        except ApiError as error:
            if error.status != 403:  # A Role from before version 2.0 has no Leases.
                raise
    findings = await reaper.reap(dry_run)
    for finding in findings:
        usage_records.record(variables, finding.usage)
    return findings


def sweep_state(variables: Variables, conn_id: str, namespace: str) -> tuple[SweepReport, str | None]:
    """The namespace's last report, and why it is not being swept, if it is not."""
    keys = UsedNamespace(conn_id=conn_id, namespace=namespace)
    database, used = read(DatabaseRecord, variables.get(DATABASE_KEY)), read(UsedNamespace, variables.get(keys.key))
    report = read(SweepReport, variables.get(keys.report_key))
    return report or SweepReport(), why_unswept(database, used, report, time.time())


@dataclass
class Sweeper:
    every: float
    variables: Variables
    look_up: LookUp
    # A digest of where Airflow's database is.
    address: str
    installation: Callable[[], str | None]
    cluster_config: Callable[[str], Awaitable[ClusterConfig]]
    # Connections that an administrator has listed, each with its namespace if one is given.
    listed: Sequence[tuple[str, str | None]] = ()
    on_reaped: Callable[[int], None] = lambda count: None
    fold_usage: Callable[[], None] = lambda: None
    on_tidy: Callable[[], None] = lambda: None
    # As they were when this round of sweeps began.
    job_records: list[JobUsage] = field(default_factory=list)
    _namespaces: dict[tuple[str, str, str], _Namespace] = field(default_factory=dict)

    async def run(self) -> None:
        """For ever."""
        self._started_at = time.monotonic()
        while True:
            tidy_at = time.monotonic() + TIDY_SECONDS
            async with Clusters(self.cluster_config) as clusters:
                while time.monotonic() < tidy_at:
                    began = time.monotonic()
                    try:
                        await self._sweep_all(clusters)
                        self.fold_usage()
                    except Exception as error:
                        log.warning("Could not sweep for orphaned IPU jobs: %s", type(error).__name__)
                    await asyncio.sleep(max(began + self.every - time.monotonic(), self.every / 4))
            try:
                reap_records(self.variables, self.look_up, dry_run=False)
                self.on_tidy()
            except Exception as error:
                log.warning("Could not remove the records of ended IPU tasks: %s", type(error).__name__)

    async def _sweep_all(self, clusters: Clusters) -> None:
        database, installation = database_record(self.variables, self.address, self.every), self.installation()
        if installation is None:
            return
        namespaces = {}
        for used in [*await self._listed_namespaces(clusters), *recorded_namespaces(self.variables)]:
            key = (installation, database.id, used.key)
            lease = Lease(used, installation, database.id, self._started_at)
            namespaces[key] = self._namespaces.get(key) or _Namespace(self, installation, lease)
            namespaces[key].used = used
        self._namespaces = namespaces
        self.job_records = usage_records.job_records(self.variables)
        sweeps = (namespace.sweep(clusters, database) for namespace in namespaces.values())
        for error in await asyncio.gather(*sweeps, return_exceptions=True):
            if error:
                raise error

    async def _listed_namespaces(self, clusters: Clusters) -> list[UsedNamespace]:
        """Jobs from before version 2.0 recorded nothing."""
        found = []
        for conn_id, given in self.listed:
            try:
                namespace = await (await clusters.get(conn_id)).namespace(given)
            except KubeError:
                continue  # The IPUs page says why.
            found.append(UsedNamespace(conn_id=conn_id, namespace=namespace, used_at=time.time()))
        return found


class _Namespace:
    """What one server remembers of one namespace."""

    def __init__(self, sweeper: Sweeper, installation: str, lease: Lease) -> None:
        self.used, self._sweeper, self._installation, self._lease = lease.used, sweeper, installation, lease
        # By UID: since when each has been an orphan in every sweep, and for how long that had to last.
        self._orphans: dict[tuple[str, float], float] = {}

    async def sweep(self, clusters: Clusters, database: DatabaseRecord) -> None:
        earlier, self._orphans = self._orphans, {}
        try:
            async with asyncio.timeout(SWEEP_SECONDS):
                cluster = await clusters.get(self.used.conn_id)
                if self.used.has_connection and not cluster.config.is_defined:
                    raise NoConnection
                await self._sweep(cluster, database, earlier)
        except (KubeError, TimeoutError) as error:
            self._report_problem(self._in_words(error))

    async def _sweep(self, cluster: Cluster, database: DatabaseRecord, earlier: dict[tuple[str, float], float]) -> None:
        sweeper, lease = self._sweeper, self._lease
        async with asyncio.timeout(ANSWER_SECONDS):
            is_in_step = await lease.is_in_step(cluster, sweeper.variables)
        if not is_in_step:
            self._report(problem=lease.advice)
            return await lease.note_rival(cluster)
        place = JobRef(conn_id=self.used.conn_id, namespace=self.used.namespace)
        reaper = Reaper(cluster, place, self._installation, sweeper.look_up)
        has_moved = database.address != sweeper.address
        try:
            # Even with no job here, or a copy of the database could be the first to take it.
            holds_lease = await lease.claim(
                cluster, sweeper.variables, sweeper.every, MOVED_SECONDS if has_moved else 0
            )
        except ApiError as error:
            if not error.no_such_object:
                raise
            # The namespace has been deleted, with all its jobs.
            await self._count_usage(reaper, [])
            return await self._conclude(cluster, found=0, left=[])
        if not holds_lease:
            if has_moved:
                self._report_problem(
                    "Airflow's database has a new address, so it may be a copy. Sweeps begin within an hour, unless "
                    "the original shows itself. In a copy, set [ipu] installation to a new value."
                )
            return None
        if has_moved:
            moved = database.model_copy(update={"address": sweeper.address})
            sweeper.variables.change(DATABASE_KEY, lambda _: moved.model_dump_json())
        findings = await reaper.inspect()
        await self._count_usage(reaper, findings)
        await self._conclude(cluster, len(findings), await self._reap(reaper, findings, database, earlier))

    async def _count_usage(self, reaper: Reaper, findings: list[Finding]) -> None:
        variables = self._sweeper.variables
        report = read(SweepReport, variables.get(self.used.report_key)) or SweepReport()
        await usage_records.bring_up_to_date(
            variables, reaper, self._sweeper.job_records, findings, report.swept_at or 0
        )

    async def _reap(
        self, reaper: Reaper, findings: list[Finding], database: DatabaseRecord, earlier: dict[tuple[str, float], float]
    ) -> list[str]:
        """Returns a line for each orphan that is left."""
        now, left = time.monotonic(), []
        for finding in findings:
            if not finding.needs_action:
                continue
            if doubt := self._doubt_about(finding, database):
                left.append(finding.kept(f"{finding.why}, but {doubt}").line())
                continue
            sighting = (finding.status.uid, finding.must_last)
            since = self._orphans[sighting] = earlier.get(sighting, now)
            if since < now - finding.must_last and time.monotonic() < now + DELETING_SECONDS:
                done = await reaper.act_on(finding)
                if done.is_deleted:
                    log.info("%s", done.line())
                    self._sweeper.on_reaped(1)
                elif done.refusal:
                    left.append(replace(done, refusal=done.refusal[:300]).line())
                # Last, so that a deletion is logged even if the database is down.
                usage_records.record(self._sweeper.variables, done.usage)
        return left

    def _doubt_about(self, finding: Finding, database: DatabaseRecord) -> str | None:
        """Why this database's tasks may say nothing of the job."""
        assert finding.owner
        assert self._lease.state
        status = finding.status
        made_by = (finding.tasks[-1] if finding.is_half_replaced else finding.owner).database_id
        has_expired = is_orphan(status, None, time.time())[0]
        is_over = made_by is None and finding.has_task and (status.completed or status.finished_at)
        if has_expired or is_over:
            return None
        if made_by != database.id:
            return UNMARKED if finding.has_task else "another database may have made it. Delete it with kubectl"
        rival_seen_at = self._lease.state.rival_seen_at
        if not finding.has_task and rival_seen_at and status.created_at < rival_seen_at + RIVAL_SECONDS:
            return "a copy of this database may have made it. Delete it with kubectl"
        return None

    async def _conclude(self, cluster: Cluster, found: int, left: list[str]) -> None:
        variables, used = self._sweeper.variables, self.used
        if found or time.time() < used.used_at + FORGET_SECONDS:
            return self._report(swept_at=time.time(), found=found, left=left[:MOST_LEFT_NAMED], problem=None)
        await self._lease.delete(cluster)
        # A worker may have used it again just now.
        variables.change(used.key, lambda text: None if read(UsedNamespace, text) == used else text)
        variables.change(used.report_key, lambda _: None)

    def _report_problem(self, problem: str) -> None:
        """Unless another server has swept meanwhile, or this is the first sweep to be missed."""
        report = read(SweepReport, self._sweeper.variables.get(self.used.report_key))
        if not (report and report.swept_at and time.time() < report.swept_at + 1.5 * self._sweeper.every):
            self._report(problem=problem)

    def _report(self, **changes: Any) -> None:
        def changed(text: str | None) -> str:
            return (read(SweepReport, text) or SweepReport()).model_copy(update=changes).model_dump_json()

        self._sweeper.variables.change(self.used.report_key, changed)

    def _in_words(self, error: KubeError | TimeoutError) -> str:
        if isinstance(error, NoConnection):
            return f"The API server does not have the connection {self.used.conn_id}, which may be a team's own."
        if isinstance(error, TimeoutError | Unreachable):
            return "The cluster does not answer the API server."
        if isinstance(error, CredentialsError) and not isinstance(error, PluginNotAllowed):
            # The reason may quote a credential plugin, and a task's log shows this.
            return f"The API server cannot load the credentials of {self.used.conn_id}. The IPUs page says why."
        return explain(error)
