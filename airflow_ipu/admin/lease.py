"""Who may sweep a namespace: one API server at a time, and never one on a copy of Airflow's database.

A copy has the same ids as its original, and soon takes the original's running tasks for failed. These are the rules.

- Each namespace has a Lease with a count, and the database has a count for that namespace too.
- Before each sweep, the Lease's holder advances the count in the database, and then in the Lease.
- So a server whose database has neither the Lease's count nor the next is on another database. It stands down.
  It also notes the time in the Lease, since the holder must not take that database's jobs for its own.
- A server takes the Lease only once it has watched it stand still for longer than its holder needs to advance it.
  By then, an original that is running has left a new copy behind.
- If the database has moved to another address, it watches for an hour, since the original may be down for the copying.

A copy that runs for an hour while its original does not sweep cannot be told from a database that has moved.
"""

from __future__ import annotations

import math
import secrets
import time
from dataclasses import dataclass

from airflow_ipu.admin.variables import Variables
from airflow_ipu.kinds.objects import whole_number
from airflow_ipu.kube.client import Json
from airflow_ipu.kube.errors import ApiError
from airflow_ipu.lifecycle.records.stored import read
from airflow_ipu.lifecycle.records.sweeps import SweepReport, UsedNamespace
from airflow_ipu.runtime.cluster import Cluster, collection
from airflow_ipu.spec.naming import PREFIX, digest

COUNT_ANNOTATION = PREFIX + "sweeps"
RIVAL_ANNOTATION = PREFIX + "other-database-seen-at"
MOVED_SECONDS = 3600


@dataclass(frozen=True)
class LeaseState:
    uid: str
    version: str
    holder: str
    count: int
    seconds: int
    rival_seen_at: int


class Lease:
    """One server's view of one namespace's Lease."""

    def __init__(self, used: UsedNamespace, installation: str, database_id: str, started_at: float) -> None:
        """`started_at` is when this server began to sweep, by the monotonic clock."""
        self.used = used
        self.name = f"airflow-ipu-sweep-{digest(installation, database_id, used.conn_id, length=16)}"
        self.state: LeaseState | None = None
        self._me = secrets.token_hex(8)
        self._unchanged_since = started_at

    @property
    def advice(self) -> str:
        """For a server that is out of step."""
        return (
            "Another database with the same ids sweeps there, so this one is a copy, or was restored from a backup. "
            "In a copy, set [ipu] installation to a new value. If no other Airflow is left, run "
            f"`kubectl delete lease -n {self.used.namespace} {self.name}`."
        )

    async def is_in_step(self, cluster: Cluster, variables: Variables) -> bool:
        """Reads the Lease, and changes nothing."""
        await self._read(cluster)
        while state := self.state:
            if self._count_in(variables) - state.count in (0, 1):
                break
            # Its holder may have advanced both counts since the Lease was read.
            await self._read(cluster)
            if self.state and (self.state.uid, self.state.count) == (state.uid, state.count):
                return False
        return True

    async def claim(self, cluster: Cluster, variables: Variables, every: float, least_watch: float) -> bool:
        """After `is_in_step`. Advances the count, if this server holds the Lease or may take it. Says if it did."""
        seconds = math.ceil(2 * every + 5)
        if self.state is None or self.state.holder != self._me:
            watch = max(self.state.seconds if self.state else seconds, least_watch)
            if time.monotonic() < self._unchanged_since + watch:
                return False
        try:
            if self.state is None:
                body = self._body(self._count_in(variables), seconds, {"name": self.name})
                self._see(await cluster.client.create(collection(self.used.namespace, "Lease"), body))
            assert self.state
            count = self.state.count + 1
            variables.change(self.used.report_key, lambda text: _advanced(text, count))
            body = self._body(count, seconds, {"resourceVersion": self.state.version})
            self._see(await cluster.client.request("PATCH", self._path, body=body))
        except ApiError as error:
            if error.status != 409 and not (self.state and error.no_such_object):
                raise
            return False
        return True

    async def note_rival(self, cluster: Cluster) -> None:
        """Seldom, since each write makes the holder miss its turn if it comes in the middle of that."""
        if self.state and time.time() > self.state.rival_seen_at + 60:
            body = {"metadata": {"annotations": {RIVAL_ANNOTATION: str(math.ceil(time.time()))}}}
            await cluster.client.find("PATCH", self._path, body)

    async def delete(self, cluster: Cluster) -> None:
        if self.state:
            await cluster.client.delete(self._path, self.state.uid)

    @property
    def _path(self) -> str:
        return f"{collection(self.used.namespace, 'Lease')}/{self.name}"

    def _body(self, count: int, seconds: int, metadata: Json) -> Json:
        return {
            "metadata": metadata | {"annotations": {COUNT_ANNOTATION: str(count)}},
            "spec": {"holderIdentity": self._me, "leaseDurationSeconds": seconds},
        }

    def _count_in(self, variables: Variables) -> int:
        report = read(SweepReport, variables.get(self.used.report_key))
        return report.count if report else 0

    async def _read(self, cluster: Cluster) -> None:
        self._see(await cluster.client.find("GET", self._path))

    def _see(self, raw: Json | None) -> None:
        before, self.state = self.state, _state_of(raw) if raw else None
        if self.state and (before is None or (before.uid, before.count) != (self.state.uid, self.state.count)):
            self._unchanged_since = time.monotonic()


def _state_of(raw: Json) -> LeaseState:
    metadata, spec = raw["metadata"], raw.get("spec", {})
    notes = metadata.get("annotations", {})
    return LeaseState(
        uid=metadata["uid"],
        version=metadata["resourceVersion"],
        holder=spec.get("holderIdentity", ""),
        count=whole_number(notes.get(COUNT_ANNOTATION), 0),
        seconds=spec.get("leaseDurationSeconds", 0),
        rival_seen_at=whole_number(notes.get(RIVAL_ANNOTATION), 0),
    )


def _advanced(text: str | None, count: int) -> str:
    report = read(SweepReport, text) or SweepReport()
    report.count = max(report.count, count)
    return report.model_dump_json()
