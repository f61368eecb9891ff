"""Takes a snapshot of a job's code, and puts it in the cluster."""

from __future__ import annotations

import asyncio
import os
import secrets
import tempfile
from pathlib import Path, PurePosixPath

from airflow_ipu.kube.client import Json
from airflow_ipu.kube.errors import ApiError, KubeError
from airflow_ipu.lifecycle.records.outcome import JobRef
from airflow_ipu.runtime.cluster import Cluster, collection, explain, owner_reference
from airflow_ipu.runtime.logs.task_log import TaskLog
from airflow_ipu.runtime.task import git
from airflow_ipu.spec import delivery, packing
from airflow_ipu.spec.code import Code, Snapshot
from airflow_ipu.spec.naming import JOB_LABEL
from airflow_ipu.spec.validation import InvalidSpec

LINKS_NAMED = 5


async def take(cluster: Cluster, namespace: str, code: Code, log: TaskLog) -> tuple[Snapshot, bytes]:
    """With its archive, which is empty for a commit that is too large to send. Raises `git.FetchFailed`."""
    snapshot = Snapshot(source=code.model_copy(update={"requirements": []}), token=secrets.token_hex(3))
    if code.path:
        if not await asyncio.to_thread(os.path.isdir, code.path):
            raise InvalidSpec(f"code: there is no folder {code.path} on the worker; check the path")
        folder = await asyncio.to_thread(packing.list_folder, Path(code.path), code.exclude)
        return await _packed(snapshot, folder, code, code.path, log)
    secret = await git.credentials(cluster, namespace, code.secret) if code.secret else {}
    with tempfile.TemporaryDirectory(prefix="airflow-ipu-git-") as scratch:
        root, snapshot.commit = await git.check_out(code, secret, Path(scratch))
        origin = f"commit {snapshot.commit} of {code.git}"
        try:
            return await _packed(snapshot, await asyncio.to_thread(packing.list_checkout, root), code, origin, log)
        except packing.TooLarge:
            log.say(f"The code is {origin}. It is too large to send, so each worker clones it with the image's git")
            return snapshot, b""


async def _packed(
    snapshot: Snapshot, folder: packing.Folder, code: Code, origin: str, log: TaskLog
) -> tuple[Snapshot, bytes]:
    if links := folder.outside_links:
        more = f" and {len(links) - LINKS_NAMED} more" if len(links) > LINKS_NAMED else ""
        log.say(f"Warning: links that lead out of the folder are not sent: {', '.join(links[:LINKS_NAMED])}{more}")
    names = {entry.name for entry in folder.files}
    if not names:
        raise InvalidSpec(f"code: {origin} has no file to send; check the path, exclude and .gitignore")
    for file in code.requirement_files:
        if PurePosixPath(file).as_posix() not in names and not file.startswith("/") and "://" not in file:
            raise InvalidSpec(f"code.requirements: {file} is not among the files that are sent from {origin}")
    archive, snapshot.digest = await asyncio.to_thread(packing.pack, folder)
    snapshot.packed_bytes = len(archive)
    sizes = f"{packing.size_text(folder.size)}, {packing.size_text(len(archive))} packed"
    log.say(f"The code is {origin}: {len(names):,} file{'s' * (len(names) > 1)}, {sizes}, sha256:{snapshot.digest}")
    return snapshot, archive


async def check_may_send(cluster: Cluster, namespace: str) -> None:
    """Before the job is made, or it would hold its IPUs with nothing to run."""
    try:
        body = {"metadata": {"generateName": "airflow-ipu-code-"}}
        await cluster.client.create(collection(namespace, "ConfigMap"), body, dry_run=True)
    except ApiError as error:
        raise KubeError(f"code= needs to create ConfigMaps. {explain(error)}") from None


async def send(cluster: Cluster, job: JobRef, snapshot: Snapshot, archive: bytes, owner: Json | None = None) -> None:
    """After the job or its ticket is made, so that nothing is without an owner. The pods wait for their volumes."""
    for part in delivery.config_maps(snapshot, archive, job.name):
        part["metadata"] |= {"labels": {JOB_LABEL: job.name}, "ownerReferences": [owner or owner_reference(job)]}
        try:
            await cluster.client.create(collection(job.namespace, "ConfigMap"), part)
        except ApiError as error:
            if error.reason != "AlreadyExists":
                raise
