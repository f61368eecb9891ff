"""The triggerer's part of a task: see a wait through, and free the job's devices when it ends or is cancelled."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from airflow_ipu.kube.errors import KubeError
from airflow_ipu.lifecycle import waits
from airflow_ipu.lifecycle.history import History
from airflow_ipu.lifecycle.ownership import ENDED, TaskFacts, is_kept
from airflow_ipu.lifecycle.records import Failure, Outcome
from airflow_ipu.lifecycle.transcript import Recorder, Transcript
from airflow_ipu.lifecycle.usage import merged
from airflow_ipu.runtime import accounting, removal, tickets
from airflow_ipu.runtime.cluster import Clusters, explain, path_of
from airflow_ipu.runtime.follow import follow
from airflow_ipu.runtime.health import HealthWatch
from airflow_ipu.runtime.saver import HistorySaver
from airflow_ipu.runtime.store import Store
from airflow_ipu.runtime.story import TaskLog

# The worker deletes the job too, so the trigger does not wait out an outage for it.
DELETE_SECONDS = 5
FIRST_CONTACT_SECONDS = 60


@dataclass
class Deferral:
    wait: waits.Wait
    store: Store
    log: TaskLog
    try_id: str = ""
    # Called with the time of the last save, before anything is logged.
    on_resuming: Callable[[float], Awaitable[None]] | None = None
    _history: History | None = None

    async def run_until_resumable(
        self, clusters: Clusters, health: HealthWatch, deferred_at: float, heartbeats: int
    ) -> Outcome:
        async with asyncio.TaskGroup() as group:
            group.create_task(health.await_scheduler(deferred_at, heartbeats))
            outcome = await self.run(clusters)
            await self.log.drain()
        await health.await_api(self.log.say)
        return outcome

    async def run(self, clusters: Clusters) -> Outcome:
        """Returns the outcome as it goes into the trigger's event."""
        wait = self.wait
        if not isinstance(wait, waits.RunWait):
            return await self._out_of_reach(clusters) or await follow(clusters, wait, self.log)
        history, recorder = await self._load(wait)
        self._history = history
        if not (history.uid or history.job_name) and (outcome := await self._out_of_reach(clusters)):
            return outcome
        with HistorySaver(self.store, history, recorder, self.log.flush) as saver:
            say, show = (_recording(recorder, write) for write in (self.log.say, self.log.show or self.log.say))
            log = replace(self.log, say=say, show=show, on_story=saver.save_soon, on_output=saver.save_later)
            outcome = await follow(clusters, wait, log, history)
            await saver.save_now()
        if outcome.failure and outcome.failure.reason == "Deleted" and not (history.uid or history.job_name):
            # With another default cluster than the worker's, every job would seem to have been deleted.
            return Outcome(goal=wait.goal, failure=Failure(code="cluster", message=f"It does not find {wait.job}."))
        if isinstance(wait, waits.OwnerWait) and _leads_to_deletion(wait, outcome):
            await self._hand_over_and_delete(clusters, wait, outcome)
        with contextlib.suppress(Exception):
            return await self.store.for_event(outcome)
        return outcome

    async def _out_of_reach(self, clusters: Clusters) -> Outcome | None:
        """The worker has just reached the cluster. A triggerer that never does must not take that for an outage."""
        try:
            if self.wait.connection:
                await (await clusters.get(self.wait.connection)).check_reachable(FIRST_CONTACT_SECONDS)
        except KubeError as error:
            return Outcome(goal=self.wait.goal, failure=Failure(code="cluster", message=explain(error)))
        return None

    async def _load(self, wait: waits.RunWait) -> tuple[History, Recorder]:
        try:
            history = await self.store.load_history(wait.job)
        except Exception as error:
            self.log.say(f"Could not load the place in the job's log, so it starts again: {type(error).__name__}")
            history = History()
        # A trigger of an earlier try may have saved its own after this try had begun.
        saved, history.transcript = history.transcript, None
        transcript = saved if saved and saved.try_id == self.try_id else Transcript(try_id=self.try_id)
        transcript.has_failed_over |= bool(history.uid or history.job_name)
        if self.on_resuming:
            await self.on_resuming(transcript.saved_at)
        return history, Recorder(transcript)

    async def _hand_over_and_delete(self, clusters: Clusters, wait: waits.OwnerWait, outcome: Outcome) -> None:
        """Frees the devices now and not when a worker is next free, having first saved the outcome for any retry."""
        try:
            cluster = await clusters.get(wait.job.conn_id)
            if wait.job.uid:
                await self.store.hand_over(outcome)
            if wait.ticket and not _may_be_restarted(outcome):
                await tickets.mark_done(cluster, wait.job, wait.ticket, DELETE_SECONDS)
            if not wait.job.uid:
                return
            await cluster.client.delete(path_of(wait.job), wait.job.uid, DELETE_SECONDS)
            outcome.usage = outcome.usage and outcome.usage.released(time.time())
            self.log.say(f"Deleted {wait.job}")
        except Exception as error:
            self.log.say(f"Leaving {wait.job} for the worker to delete: {type(error).__name__}")

    async def cancel(self, clusters: Clusters) -> None:
        """A triggerer that stalled and was replaced is told to cancel too, so the task's state decides."""
        if not isinstance(self.wait, waits.OwnerWait):
            return
        job = self.wait.job
        try:
            facts = await self.store.task_facts()
            # Airflow never resets a deferred task, so only a clear can have taken its state away.
            facts = facts if facts.state else TaskFacts("restarting")
            if self.wait.ticket:
                await tickets.withdraw_if_orphan(await clusters.get(job.conn_id), job, self.wait.ticket, facts)
            # The next try will erase the XComs, which alone know when the job began.
            looks = [self._history.usage] if self._history and self._history.usage else []
            account = accounting.collecting(looks)
            await removal.delete_if_orphan(await clusters.get(job.conn_id), job, facts, account=account)
            if facts.state in (*ENDED, "restarting"):
                await self.store.forget_outcome(job.uid)
                for usage in merged(looks).values():
                    await self.store.account(usage)
        except Exception as error:
            self.log.say(f"Could not delete {job}, so it is left to the reaper: {error}")


def _recording(recorder: Recorder, write: Callable[[str], None]) -> Callable[[str], None]:
    def record_and_write(line: str) -> None:
        recorder.add(time.time(), line)
        write(line)

    return record_and_write


def _may_be_restarted(outcome: Outcome) -> bool:
    failure = outcome.failure
    return failure is not None and not failure.is_final and failure.code in ("job_failed", "hung", "turned_away")


def _leads_to_deletion(wait: waits.OwnerWait, outcome: Outcome) -> bool:
    if outcome.failure is None:
        return isinstance(wait, waits.OwnJobFinished) and not is_kept(wait.keep, None)
    return outcome.failure.code not in ("cluster", "deleted") and not is_kept(wait.keep, outcome.failure)
