"""Deletes what this installation's tasks left behind, having ended while nothing was watching."""

from __future__ import annotations

import contextlib
import json
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from airflow_ipu.kinds import KINDS
from airflow_ipu.kinds.base import JobPhase, JobStatus
from airflow_ipu.kube.errors import ApiError
from airflow_ipu.lifecycle.instances import Instances
from airflow_ipu.lifecycle.ownership import ENDED, TaskFacts, is_orphan, owner_in
from airflow_ipu.lifecycle.records import JobRef
from airflow_ipu.lifecycle.tickets import SELECTOR, read_ticket
from airflow_ipu.lifecycle.usage import JobUsage
from airflow_ipu.runtime import accounting, removal, tickets
from airflow_ipu.runtime.cluster import Cluster, collection
from airflow_ipu.runtime.store import OUTCOME_PREFIX, STATE_PREFIX
from airflow_ipu.spec.naming import INSTALLATION_LABEL, RETAINED_ANNOTATION, Owner, TaskRef, installation_label

LookUp = Callable[[TaskRef], TaskFacts | None]


class Variables(NamedTuple):
    """Airflow's."""

    keys: Callable[[str], list[str]]
    get: Callable[[str], str | None]
    delete: Callable[[str], None]
    set: Callable[[str, str, str], None]


@dataclass(frozen=True)
class Finding:
    job: JobRef
    orphan: bool
    why: str
    # What it had held, if it was deleted.
    usage: list[JobUsage] = field(default_factory=list)

    def line(self, dry_run: bool) -> str:
        verb = "Kept" if not self.orphan else "Would delete" if dry_run else "Deleted"
        return f"{verb} {self.job}: {self.why}"


async def reap(cluster: Cluster, place: JobRef, installation: str, look_up: LookUp, dry_run: bool) -> list[Finding]:
    """`place` gives the connection and the namespace."""
    # First, or a ticket might start a job after the jobs had been looked at.
    findings = await _reap_tickets(cluster, place, installation, look_up, dry_run)
    for kind in KINDS:
        like = place.model_copy(update={"kind": kind})
        for status in await cluster.labelled(like, f"{INSTALLATION_LABEL}={installation_label(installation)}"):
            job = like.beside(status.name, status.uid)
            orphan, why = await _judge(cluster, job, status, owner_in(status, installation), look_up)
            findings.append(finding := Finding(job, orphan, why))
            if orphan and not dry_run:
                await removal.delete(cluster, job, account=accounting.collecting(finding.usage))
    return findings


async def _reap_tickets(
    cluster: Cluster, place: JobRef, installation: str, look_up: LookUp, dry_run: bool
) -> list[Finding]:
    try:
        listed = [
            raw async for raw in cluster.client.items(collection(place.namespace, "ConfigMap"), labelSelector=SELECTOR)
        ]
    except ApiError as error:
        if error.status != 403:
            raise
        return []  # A Role that cannot list tickets cannot have made any.
    findings = []
    for ticket in filter(None, map(read_ticket, listed)):
        owner, orphan = owner_in(ticket.as_job, installation), False
        # If Airflow cannot be asked, it stays.
        with contextlib.suppress(Exception):
            orphan, why = is_orphan(ticket.as_job, look_up(owner), time.time()) if owner else (False, "")
        if orphan:
            findings.append(Finding(place.model_copy(update={"kind": "ConfigMap", "name": ticket.name}), True, why))
        if orphan and not dry_run:
            await tickets.delete_if_unchanged(cluster, place.namespace, ticket)
    return findings


async def _judge(
    cluster: Cluster, job: JobRef, status: JobStatus, owner: Owner | None, look_up: LookUp
) -> tuple[bool, str]:
    if status.deleting_since:
        return False, f"it is being deleted, and waits for {', '.join(status.finalizers) or 'its node'}"
    if owner is None:
        return False, "cannot tell: it carries a task's labels, but no task gave it this name"
    try:
        task = look_up(owner)
        orphan, why = is_orphan(await _by_its_pods(cluster, job, status), task, time.time())
    except Exception as error:
        return False, f"cannot tell: {type(error).__name__}: {error}"
    if not orphan:
        return False, why
    # A task retains its job just before it ends, so the job is read again after the task's state.
    fresh = await cluster.find(job)
    return is_orphan(await _by_its_pods(cluster, job, fresh), task, time.time()) if fresh else (False, "it has gone")


async def _by_its_pods(cluster: Cluster, job: JobRef, status: JobStatus) -> JobStatus:
    """A sidecar keeps a controller from ever saying that a detached job has ended."""
    if status.ended or status.metadata.get(RETAINED_ANNOTATION) != "detached":
        return status
    instances = Instances(status, await cluster.history_of(job, status))
    if not instances or instances.running or not all(instance.deciding for instance in instances):
        return status
    phase = JobPhase.COMPLETED if all(instance.succeeded for instance in instances) else JobPhase.FAILED
    return replace(status, phase=phase, status_written_at=max(pod.ended_at or 0 for pod in instances.deciding))


def account_for(findings: list[Finding], variables: Variables) -> None:
    for usage in (usage for finding in findings for usage in finding.usage):
        variables.set(accounting.key_of(usage), usage.brief_json(), accounting.USAGE_DESCRIPTION)


def reap_records(variables: Variables, look_up: LookUp, dry_run: bool) -> list[str]:
    """Removes the Variables of tasks that have ended, or no longer exist. Returns a line for each."""
    lines = []
    for key in [*variables.keys(OUTCOME_PREFIX), *variables.keys(STATE_PREFIX)]:
        text = variables.get(key)
        try:
            record = json.loads(text or "")
            task = TaskRef.model_validate(record.get("task") or record.get("owner"))
        except (ValueError, AttributeError):
            continue  # The first release did not name the task in an outcome.
        facts = look_up(task)
        # A clear may have begun a new try meanwhile.
        if (facts is None or facts.state in ENDED) and variables.get(key) == text:
            if not dry_run:
                variables.delete(key)
            lines.append(f"{'Would remove' if dry_run else 'Removed'} the Variable {key}: its task has ended")
    oldest = accounting.first_key_at(time.time() - accounting.KEPT_DAYS * 86400)
    for key in (key for key in variables.keys(accounting.USAGE_PREFIX) if key < oldest):
        if not dry_run:
            variables.delete(key)
        lines.append(f"{'Would remove' if dry_run else 'Removed'} the Variable {key}: it is over a year old")
    return lines
