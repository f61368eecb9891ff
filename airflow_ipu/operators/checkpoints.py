"""Which checkpoint folder a try uses, and what its log says of that."""

from __future__ import annotations

import asyncio
from dataclasses import dataclass

from airflow_ipu.integration import compat
from airflow_ipu.lifecycle.records.ledger import Ledger
from airflow_ipu.runtime.records import folders
from airflow_ipu.runtime.records.airflow import Airflow
from airflow_ipu.spec.naming import Owner


@dataclass
class Checkpoints:
    airflow: Airflow
    saved: Ledger | None
    unfinished_mark: str | None = None

    @classmethod
    def of_earlier_tries(cls, airflow: Airflow, owner: Owner, saved: Ledger | None) -> Checkpoints:
        if saved or compat.STATE_OUTLIVES_A_CLEAR:
            return cls(airflow, saved)
        return cls(airflow, saved, asyncio.run(folders.recall(airflow, owner)))

    def news(self, owner: Owner, folder: str) -> str | None:
        saved = self.saved
        if owner.try_number == 1 or (saved and saved.owner.try_id == owner.try_id):
            return None
        earlier = saved.submitted.folders.get("checkpoint_dir") if saved and saved.submitted else None
        if earlier == folder or self.unfinished_mark is not None:
            return f"This try resumes from any checkpoints that earlier tries left in {folder}"
        where = f"in {earlier}" if earlier else f"in the folders beside {folder.rpartition('/')[0]}"
        return f"This try starts afresh, with its checkpoints in {folder}. Those of earlier tries stay {where}"

    def note_unfinished(self, owner: Owner) -> None:
        if not compat.STATE_OUTLIVES_A_CLEAR:
            asyncio.run(folders.remember(self.airflow, owner))

    def note_finished(self, owner: Owner) -> None:
        if not compat.STATE_OUTLIVES_A_CLEAR:
            asyncio.run(folders.forget(self.airflow, owner))
