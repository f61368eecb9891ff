"""All that a task instance keeps in Airflow, and under which keys. The keys are a stored format."""

from __future__ import annotations

import base64
import time
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Protocol

from airflow_ipu.lifecycle.history import Glance, History
from airflow_ipu.lifecycle.ledger import Ledger
from airflow_ipu.lifecycle.output import INCOMPLETE
from airflow_ipu.lifecycle.ownership import TaskFacts
from airflow_ipu.lifecycle.records import LARGE_RESULT, Failure, JobRef, Outcome
from airflow_ipu.lifecycle.stored import Stored
from airflow_ipu.lifecycle.transcript import Line, Recorder, Transcript, lines_in
from airflow_ipu.lifecycle.usage import JobUsage
from airflow_ipu.runtime import accounting
from airflow_ipu.spec.code import Snapshot
from airflow_ipu.spec.naming import TaskRef

# A task's state outlives its tries, but triggers cannot reach it. They can reach its XComs, which a new try clears.
# So an outcome is handed over in a Variable, the one place that a trigger can write and a retry can read.
Scope = Literal["state", "xcom", "variable"]
LEDGER_KEY = "airflow_ipu"
ARCHIVES_KEY = "airflow_ipu_code"
MANIFESTS_KEY = "airflow_ipu_manifests"
STATE_KEYS = (LEDGER_KEY, ARCHIVES_KEY, MANIFESTS_KEY)
# A copy of the manifests, for the UI and for `airflow-ipu debug`.
MANIFESTS_XCOM = "ipu_manifests"
# Older tries' manifests are dropped to stay within this many characters.
MANIFESTS_KEPT = 2_000_000
# A copy of the ledger, less the results: for the UI, which reads XCom on every version of Airflow.
LEDGER_XCOM = "ipu_ledger"
HISTORY_XCOM = "ipu_history"
# Small copies, for views that read those of many tasks: the ledger's usage, and how far the running job has got.
USAGE_XCOM = "ipu_usage"
GLANCE_XCOM = "ipu_progress"
# Large things are XComs of their own, which the history or a trigger's event refers to. The worker removes them.
PART_PREFIX = "ipu_part_"
OUTCOME_PART = "outcome"
RESULT_APART = "\0apart"
OUTCOME_PREFIX = "airflow_ipu_outcome_"
# Before Airflow 3.3, a task's state is a Variable too.
STATE_PREFIX = "airflow_ipu_task_"


class Airflow(Protocol):
    """As one task instance reaches it. Each call raises if Airflow does not answer."""

    async def get(self, scope: Scope, key: str) -> str | None: ...

    async def set(self, scope: Scope, key: str, text: str) -> None: ...

    async def delete_variable(self, key: str) -> None: ...

    async def delete_xcom(self, key: str) -> None: ...

    async def task_facts(self) -> TaskFacts | None: ...


class HandedOver(Outcome):
    # For the reaper, which removes the record if that task ends without doing so.
    task: TaskRef | None = None


class Archives(Stored):
    # As in HandedOver.
    task: TaskRef
    # By digest, in base64.
    archives: dict[str, str] = {}

    def get(self, snapshot: Snapshot) -> bytes | None:
        """Empty for a snapshot that has no archive. None if it is no longer stored."""
        if snapshot.digest is None:
            return b""
        return base64.b64decode(self.archives[snapshot.digest]) if snapshot.digest in self.archives else None


class Manifests(Stored):
    task: TaskRef
    # The last job that each try submitted, masked.
    tries: dict[int, dict[str, Any]] = {}


class Usages(Stored):
    jobs: list[JobUsage] = []


@dataclass
class Store:
    airflow: Airflow
    task: TaskRef
    # By pod: the large result that is stored already.
    _results_apart: dict[str, str] = field(default_factory=dict)
    _archives: Archives | None = None
    _usage: list[JobUsage] = field(default_factory=list)
    _glance: Glance | None = None

    async def task_facts(self) -> TaskFacts:
        return await self.airflow.task_facts() or TaskFacts("removed")

    async def load_ledger(self) -> Ledger | None:
        text = await self.airflow.get("state", LEDGER_KEY)
        return Ledger.model_validate_json(text) if text else None

    async def save_ledger(self, ledger: Ledger) -> None:
        await self.airflow.set("state", LEDGER_KEY, ledger.model_dump_json())
        shown = ledger.model_dump_json(exclude={"outcome": {"results"}, "history": True, "usage": True})
        await self.airflow.set("xcom", LEDGER_XCOM, shown)
        if ledger.usage != self._usage:
            await self.airflow.set("xcom", USAGE_XCOM, Usages(jobs=ledger.usage).brief_json())
            self._usage = ledger.usage

    async def account(self, usage: JobUsage) -> None:
        await self.airflow.set("variable", accounting.key_of(usage), usage.brief_json())

    async def drop_results(self, ledger: Ledger) -> None:
        await self.airflow.set("state", LEDGER_KEY, ledger.model_dump_json(exclude={"outcome": {"results"}}))

    async def load_archives(self) -> Archives:
        if self._archives is None:
            text = await self.airflow.get("state", ARCHIVES_KEY)
            self._archives = Archives.model_validate_json(text) if text else Archives(task=self.task)
        return self._archives

    async def save_archive(self, snapshot: Snapshot, archive: bytes, beside: Collection[Snapshot]) -> None:
        """Of those stored already, only the ones `beside` it are kept."""
        stored = (await self.load_archives()).archives if beside else {}
        kept = {each.digest: stored[each.digest] for each in beside if each.digest and each.digest in stored}
        kept |= {snapshot.digest: base64.b64encode(archive).decode()} if snapshot.digest else {}
        self._archives = Archives(task=self.task, archives=kept)
        await self.airflow.set("state", ARCHIVES_KEY, self._archives.model_dump_json())

    async def drop_archives(self) -> None:
        await self.airflow.set("state", ARCHIVES_KEY, Archives(task=self.task).model_dump_json())

    async def save_manifest(self, try_number: int, manifest: dict[str, Any]) -> None:
        text = await self.airflow.get("state", MANIFESTS_KEY) if try_number > 1 else None
        manifests = Manifests.model_validate_json(text) if text else Manifests(task=self.task)
        manifests.tries[try_number] = manifest
        while len(manifests.model_dump_json()) > MANIFESTS_KEPT and len(manifests.tries) > 1:
            del manifests.tries[min(manifests.tries)]
        text = manifests.model_dump_json()
        await self.airflow.set("state", MANIFESTS_KEY, text)
        await self.airflow.set("xcom", MANIFESTS_XCOM, text)

    async def show_manifests(self) -> None:
        """For a new try, which starts with no XComs and may submit nothing."""
        if text := await self.airflow.get("state", MANIFESTS_KEY):
            await self.airflow.set("xcom", MANIFESTS_XCOM, text)

    async def load_history(self, job: JobRef) -> History:
        history = await self._saved_history()
        if not history.is_of(job):
            return History(transcript=history.transcript)
        for pod in history.pods.values():
            if pod.logged_result == RESULT_APART:
                pod.logged_result = self._results_apart[pod.uid] = await self._part(pod.uid) or INCOMPLETE
        return history

    async def save_history(self, history: History, recorder: Recorder | None = None) -> None:
        """The parts come first, so that a history never refers to one that is not there."""
        results = {
            uid: text for uid, pod in history.pods.items() if len(text := pod.logged_result or "") > LARGE_RESULT
        }
        apart = {uid: replace(history.pods[uid], logged_result=RESULT_APART) for uid in results}
        transcript = recorder.snapshot(time.time()) if recorder else history.transcript
        text = history.model_copy(update={"pods": history.pods | apart, "transcript": transcript}).brief_json()
        chunks, unwanted = (dict(recorder.unsaved), list(recorder.unwanted)) if recorder else ({}, [])
        for uid, result in results.items():
            if self._results_apart.get(uid) != result:
                await self.airflow.set("xcom", PART_PREFIX + uid, result)
                self._results_apart[uid] = result
        for key, packed in chunks.items():
            assert recorder
            await self.airflow.set("xcom", PART_PREFIX + key, packed)
            recorder.note_saved(key)
        await self.airflow.set("xcom", HISTORY_XCOM, text)
        if (history.metrics or history.silent_since or self._glance) and history.glance != self._glance:
            self._glance = history.glance
            await self.airflow.set("xcom", GLANCE_XCOM, self._glance.brief_json())
        for key in unwanted:
            assert recorder
            await self.airflow.delete_xcom(PART_PREFIX + key)
            recorder.unwanted.remove(key)

    async def transcript(self) -> tuple[Transcript, list[list[Line]]]:
        """With the lines of each chunk, the newest last."""
        transcript = (await self._saved_history()).transcript or Transcript()
        packed = [await self._part(chunk.key) or "" for chunk in transcript.chunks]
        return transcript, [list(lines_in(each)) for each in (*packed, transcript.newest)]

    async def remove_parts(self, *, with_transcript: bool) -> None:
        """For a worker that has resumed, and has saved what it needs of them."""
        history = await self._saved_history()
        apart = [pod for pod in history.pods.values() if pod.logged_result == RESULT_APART]
        transcript = history.transcript if with_transcript else None
        for key in (*(pod.uid for pod in apart), *(chunk.key for chunk in (transcript.chunks if transcript else ()))):
            await self.airflow.delete_xcom(PART_PREFIX + key)
        if transcript:
            await self.airflow.set("xcom", HISTORY_XCOM, history.model_copy(update={"transcript": None}).brief_json())

    async def for_event(self, outcome: Outcome) -> Outcome:
        """Airflow logs an event whole, on the triggerer's loop, so a large outcome is only referred to."""
        if len(text := outcome.model_dump_json()) <= LARGE_RESULT:
            return outcome
        await self.airflow.set("xcom", PART_PREFIX + OUTCOME_PART, text)
        failure = Failure(code="cluster", message="The outcome that the trigger stored is no longer in XCom.")
        return Outcome(goal=outcome.goal, uid=outcome.uid, failure=failure, is_stored_apart=True)

    async def from_event(self, outcome: Outcome) -> Outcome:
        if not outcome.is_stored_apart or not (text := await self._part(OUTCOME_PART)):
            return outcome
        await self.airflow.delete_xcom(PART_PREFIX + OUTCOME_PART)
        return Outcome.model_validate_json(text)

    async def _saved_history(self) -> History:
        text = await self.airflow.get("xcom", HISTORY_XCOM)
        return History.model_validate_json(text) if text else History()

    async def _part(self, key: str) -> str | None:
        return await self.airflow.get("xcom", PART_PREFIX + key)

    async def handed_over(self, uid: str | None) -> Outcome | None:
        text = await self.airflow.get("variable", OUTCOME_PREFIX + uid) if uid else None
        return Outcome.model_validate_json(text) if text else None

    async def prevailing(self, outcome: Outcome) -> Outcome:
        """`outcome`, or the one that was handed over for the same job, whichever counts."""
        earlier = await self.handed_over(outcome.uid)
        return earlier.revised_by(outcome) if earlier else outcome

    async def hand_over(self, outcome: Outcome) -> None:
        if await self.prevailing(outcome) is outcome:
            record = HandedOver(**dict(outcome), task=self.task)
            await self.airflow.set("variable", f"{OUTCOME_PREFIX}{outcome.uid}", record.model_dump_json())

    async def forget_outcome(self, uid: str | None) -> None:
        if uid:
            await self.airflow.delete_variable(OUTCOME_PREFIX + uid)
