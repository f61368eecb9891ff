"""Remembers the checkpoint folder of a task that has not succeeded, where Airflow drops its state. A stored format."""

from __future__ import annotations

import time

from airflow_ipu.lifecycle.records.stored import Stored, read
from airflow_ipu.runtime.records.airflow import Airflow
from airflow_ipu.spec.naming import Owner, TaskRef

FOLDER_PREFIX = "airflow_ipu_folder_"
KEPT_SECONDS = 30 * 24 * 3600


class UnfinishedFolder(Stored):
    task: TaskRef
    mark: str
    # The reaper removes it after this time, once the task has ended.
    expires_at: float


async def remember(airflow: Airflow, owner: Owner) -> None:
    record = UnfinishedFolder(task=owner, mark=owner.folder_mark, expires_at=time.time() + KEPT_SECONDS)
    await airflow.set("variable", FOLDER_PREFIX + owner.task_key, record.model_dump_json())


async def recall(airflow: Airflow, owner: Owner) -> str | None:
    """A first try has nothing to resume, though a deleted run of the same name may have left a record."""
    text = await airflow.get("variable", FOLDER_PREFIX + owner.task_key) if owner.try_number > 1 else None
    record = read(UnfinishedFolder, text)
    return record.mark if record else None


async def forget(airflow: Airflow, owner: Owner) -> None:
    await airflow.delete_variable(FOLDER_PREFIX + owner.task_key)
