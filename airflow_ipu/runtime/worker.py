"""The worker's loop: ask the life cycle what to do, save the ledger, do it, and report back."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from enum import Enum, auto

from airflow_ipu.kube.client import Json
from airflow_ipu.kube.errors import KubeError
from airflow_ipu.lifecycle import actions, waits
from airflow_ipu.lifecycle.actions import Event
from airflow_ipu.lifecycle.budget import Sequel
from airflow_ipu.lifecycle.history import History
from airflow_ipu.lifecycle.ledger import Ledger
from airflow_ipu.lifecycle.ownership import TaskFacts, retention
from airflow_ipu.lifecycle.phases import Step, advance
from airflow_ipu.lifecycle.plan import Choice, Plan, Purpose
from airflow_ipu.lifecycle.records import Failure, JobRef, Outcome
from airflow_ipu.lifecycle.usage import JobUsage, merged
from airflow_ipu.runtime import accounting, code, existing, queue, removal, services, submit, sweeps, tickets
from airflow_ipu.runtime.cluster import Cluster, Clusters
from airflow_ipu.runtime.follow import follow, follow_unless_deferred
from airflow_ipu.runtime.git import FetchFailed
from airflow_ipu.runtime.saver import HistorySaver
from airflow_ipu.runtime.store import Store
from airflow_ipu.runtime.story import TaskLog
from airflow_ipu.spec.masking import NameTest, Redact, masked_manifest
from airflow_ipu.spec.naming import EXPIRES_ANNOTATION
from airflow_ipu.spec.validation import InvalidSpec

# Airflow kills a task five seconds after telling it to stop.
ASK_SECONDS = 1.5
DELETE_SECONDS = 3


class Superseded(Exception):
    """Airflow no longer counts this try as the one that is running."""


class Stopped(Exception):
    """The worker was told to stop, and the try ends with it."""


class Deferring(Enum):
    """Whether a task leaves its long waits to the triggerer."""

    ALWAYS = auto()
    # It waits on its worker. If that is drained, deferring is better than losing the job.
    IF_DRAINED = auto()
    NEVER = auto()


@dataclass
class Worker:
    ledger: Ledger
    plan: Plan
    store: Store
    clusters: Clusters
    log: TaskLog
    deferring: Deferring
    redact: Redact = str
    on_job_ended: Callable[[Outcome, Sequel], None] = lambda outcome, sequel: None
    is_sensitive: NameTest = lambda name: False
    has_triggerer: Callable[[], Awaitable[bool]] = lambda: asyncio.sleep(0, True)
    _saved: Ledger | None = None
    _history: History | None = None
    _sigterm: asyncio.Event = field(default_factory=asyncio.Event)
    # The wait that is being seen through on this worker.
    _waiting: asyncio.Timeout | None = None
    _has_checked_sweeps: bool = False

    def on_sigterm(self) -> None:
        self._sigterm.set()

    async def run(self, resumed: Outcome | None = None) -> waits.Wait | Outcome:
        """Takes the outcome of a deferred wait. Returns the next wait to defer, or the task's own outcome."""
        steps, sigterm = asyncio.create_task(self._take_steps(resumed)), asyncio.create_task(self._sigterm.wait())
        try:
            await asyncio.wait([steps, sigterm], return_when=asyncio.FIRST_COMPLETED)
            if not steps.done():
                await self.hand_over_or_stop()
            return await steps
        finally:
            steps.cancel()
            sigterm.cancel()
            await asyncio.gather(steps, sigterm, return_exceptions=True)

    async def hand_over_or_stop(self) -> None:
        """After a SIGTERM, which Airflow sends to a drained worker as to a cancelled task. Raises to end the try."""
        may_defer = self.deferring is not Deferring.NEVER and await self._is_current(await self.store.task_facts())
        if not (may_defer and (self.deferring is Deferring.ALWAYS or await self.has_triggerer())):
            raise Stopped("The worker was told to stop.")
        if self.deferring is Deferring.IF_DRAINED:
            self.log.say("The worker is being drained, so the task goes on in the triggerer")
        self.deferring = Deferring.ALWAYS
        if self._waiting:
            self._waiting.reschedule(0)

    async def _take_steps(self, resumed: Outcome | None) -> waits.Wait | Outcome:
        if not resumed and self.ledger.owner.try_number > 1 and self.plan.purpose is not Purpose.SENSE:
            await self.store.show_manifests()
        event: Event | None = (
            await self._wait_ended(await self._looked_again(await self.store.from_event(resumed))) if resumed else None
        )
        while True:
            action = await self._record(advance(self.ledger, event, self.plan, time.time()))
            if isinstance(action, Outcome):
                return action
            if isinstance(action, waits.OwnerWait) or (resumed and self.plan.purpose is not Purpose.SENSE):
                await self._check_sweeps()
            try:
                event = await self._perform(action)
            except InvalidSpec as error:
                event = Failure(code="bad_spec", message=str(error), action="fail")
            if event is None:
                assert isinstance(action, waits.Wait)
                # A cancel that came since the last heartbeat would leave the job with no trigger to delete it.
                await self._check_current()
                return action

    async def stop(self, timed_out: bool = False) -> None:
        """The try is ending early. Its job is deleted, unless another try wants it."""
        ledger, owner = self.ledger, self.ledger.owner
        will_retry = owner.try_number <= owner.max_tries and not timed_out
        facts = TaskFacts("up_for_retry" if will_retry else "failed")
        # That is what our failure will lead to. If it means deleting the job, Airflow gets only a moment to object.
        with contextlib.suppress(Exception):
            async with asyncio.timeout(None if will_retry else ASK_SECONDS):
                said = await self.store.task_facts()
                facts = facts if await self._is_current(said) else said
        if held := ledger.ticket:
            cluster = await self.clusters.get(held.conn_id)
            await tickets.withdraw_if_orphan(cluster, held, owner.ticket_name, facts, DELETE_SECONDS, owner.try_number)
        looks: list[JobUsage] = []
        account = accounting.collecting(looks)
        for old in ledger.retiring:
            await removal.delete(await self.clusters.get(old.conn_id), old, DELETE_SECONDS, account)
        if job := ledger.job:
            cluster = await self.clusters.get(job.conn_id)
            if news := await removal.delete_if_orphan(cluster, job, facts, DELETE_SECONDS, owner.try_number, account):
                self.log.say(news)
        with contextlib.suppress(Exception):
            async with asyncio.timeout(ASK_SECONDS):
                followed = [self._history.usage] if self._history and self._history.usage else []
                for usage in merged([*followed, *looks]).values() if looks else ():
                    await self.store.account(usage)
        if timed_out and ledger.outcome is None:
            failure = Failure(code="deadline", message="The task's execution_timeout passed.")
            await self._record(advance(ledger, failure, self.plan, time.time()))

    async def _check_sweeps(self) -> None:
        job = self.ledger.job
        if job and not self._has_checked_sweeps:
            self._has_checked_sweeps = True
            with contextlib.suppress(Exception):
                if warning := await sweeps.warning_about_sweeps(self.store.airflow, job):
                    self.log.say(warning)

    async def _is_current(self, facts: TaskFacts) -> bool:
        """A worker that was frozen may wake to find its task running, but in the next try."""
        saved = await self.store.load_ledger() if facts.state == "running" else None
        return saved is not None and saved.owner.try_number <= self.ledger.owner.try_number

    async def _check_current(self) -> None:
        if not await self._is_current(await self.store.task_facts()):
            raise Superseded("The task was stopped, or has gone on in another try.")

    async def _record(self, step: Step) -> actions.Action:
        for moment in step.news:
            self.log.tell(step.ledger.story, moment.stage, moment.text, moment.at)
        if step.ledger != self._saved:
            await self.store.save_ledger(step.ledger)
        # Only now, so that a try which Airflow has given up on does not clean up by what it could not save.
        self.ledger = self._saved = step.ledger
        if step.ending:
            self.on_job_ended(*step.ending)
        return step.action

    async def _perform(self, action: actions.Action) -> Event | None:
        """None for a wait that is left to the triggerer."""
        match action:
            case actions.Prepare(choice):
                prepared = await submit.prepare(await self.clusters.get(choice.conn_id), choice, self.plan, self.ledger)
                if prepared.leftovers:  # To a worker that was frozen, a later try's job looks like one.
                    await self._check_current()
                return prepared
            case actions.Pack(job, choice):
                return await self._pack(job, choice)
            case actions.Create(job, choice):
                return await self._create(job, choice)
            case actions.Enqueue(job, choice):
                return await self._enqueue(job, choice)
            case actions.Withdraw(job):
                return await tickets.withdraw(await self.clusters.get(job.conn_id), job, self.ledger.owner)
            case actions.Find(job):
                return await self._find(job)
            case actions.Retain(job, why, until):
                await (await self.clusters.get(job.conn_id)).annotate(job, annotations := retention(why, until))
                if why == "kept":
                    expiry = f", which the reaper does after {annotations[EXPIRES_ANNOTATION]}" if until else ""
                    self.log.say(f"Keeping {job}. It may hold its IPUs until it is deleted{expiry}")
                return actions.Released()
            case actions.Publish(job, serving):
                cluster = await self.clusters.get(job.conn_id)
                return await services.publish(cluster, job, serving, self.ledger.owner.installation, self.log)
            case actions.Delete(jobs):
                return await self._delete(jobs)
        assert isinstance(action, waits.Wait)
        return await self._wait(action)

    async def _pack(self, job: JobRef, choice: Choice) -> actions.Packed | Failure:
        assert choice.code
        try:
            cluster = await self.clusters.get(job.conn_id)
            snapshot, archive = await code.take(cluster, job.namespace, choice.code, self.log)
        except FetchFailed as error:
            return Failure(code="no_code", message=f"Could not clone {choice.code.git}. {error}")
        await self.store.save_archive(snapshot, archive, beside=self.ledger.snapshots.values())
        return actions.Packed(snapshot)

    async def _create(self, job: JobRef, choice: Choice) -> Event:
        cluster, snapshot = await self.clusters.get(job.conn_id), choice.snapshot_in(self.ledger)
        body, archive = await self._submission(cluster, job, choice)
        if failure := await cluster.never_fits(choice.kind, choice.devices, choice.instances, str(choice)):
            return failure
        had_room = await submit.has_room(cluster, choice)
        await submit.create_companions(cluster, job, body, dry_run=True)
        event = await submit.create(cluster, job, body, self.ledger.owner, self.redact)
        if isinstance(event, actions.Created):
            event.usage = event.usage and event.usage.model_copy(update={"had_room": had_room})
            await submit.create_companions(cluster, job.beside(job.name, event.uid), body)
            if snapshot:
                await code.send(cluster, job.beside(job.name, event.uid), snapshot, archive)
        return event

    async def _enqueue(self, job: JobRef, choice: Choice) -> Event:
        cluster, snapshot = await self.clusters.get(job.conn_id), choice.snapshot_in(self.ledger)
        body, archive = await self._submission(cluster, job, choice)
        if failure := await cluster.never_fits(choice.kind, choice.devices, choice.instances, str(choice)):
            return failure
        await queue.check_proxy(cluster)
        await submit.check(cluster, job, body, self.redact)
        ticket = await tickets.put(
            cluster, job, self.plan.terms(choice, job.name, self.ledger), body, self.ledger.owner
        )
        if snapshot:
            await code.send(cluster, job, snapshot, archive, ticket)
        return actions.Queued()

    async def _submission(self, cluster: Cluster, job: JobRef, choice: Choice) -> tuple[Json, bytes]:
        """The job, and the archive of its code."""
        snapshot = choice.snapshot_in(self.ledger)
        archive = (await self.store.load_archives()).get(snapshot) if snapshot else b""
        if archive is None:
            raise InvalidSpec(
                "code: Airflow no longer has the code that this task took; clear it to take the code anew"
            )
        if archive:
            await code.check_may_send(cluster, job.namespace)
        await sweeps.record_namespace(self.store.airflow, job, cluster.config.is_defined)
        body = self.plan.submission(choice, job.name, self.ledger, self.redact)
        # First, so that a job that the cluster refuses can be seen too.
        await self.store.save_manifest(
            self.ledger.owner.try_number, masked_manifest(body, self.redact, self.is_sensitive)
        )
        return body, archive

    async def _find(self, job: JobRef) -> actions.Found:
        cluster = await self.clusters.get(job.conn_id)
        if self.ledger.ticket and job.uid is None:
            ticket = await tickets.find(cluster, job.namespace, self.ledger.owner.ticket_name)
            job = job.beside(job.name, ticket.job_uid if ticket and ticket.terms.job == job.name else None)
        job, status = await existing.locate(cluster, job)
        if self.ledger.phase != "attaching" or self.plan.purpose is Purpose.SENSE:
            return actions.Found(job, status)
        saved = await self.store.handed_over(job.uid)
        if (
            saved
            and saved.failure
            and (saved.failure.code != "job_failed" or saved.failure.is_our_stop)
            and status
            and not status.deleting_since
        ):
            # An earlier try gave up waiting but never deleted the job, so it may yet do well.
            await self.store.forget_outcome(job.uid)
        return actions.Found(job, status, saved)

    async def _delete(self, jobs: list[JobRef]) -> actions.Deleted:
        deleted, counted = actions.Deleted([]), {usage.uid for usage in self.ledger.usage if usage.is_released}
        for job in jobs:
            account = None if job.uid in counted else accounting.collecting(deleted.usage)
            if going := await removal.remove(await self.clusters.get(job.conn_id), job, account):
                self.log.say(f"Deleting {job}")
                deleted.still_going.append(going)
            await self.store.forget_outcome(job.uid)
        return deleted

    async def _wait(self, wait: waits.Wait) -> actions.WaitEnded | None:
        if self.deferring is Deferring.ALWAYS and isinstance(wait, waits.RunWait):
            return None
        history = self._history = await self._history_for(wait)
        # Asked again, since the worker may have been drained meanwhile.
        is_deferred = self.deferring is Deferring.ALWAYS
        outcome = None
        with HistorySaver(self.store, history) as saver:
            # Mostly the UI reads this copy, so it is saved with news and progress, and not with every line.
            saving = TaskLog(self.log.say, on_story=saver.save_soon, on_progress=saver.save_later)
            log = saving if isinstance(wait, waits.RunWait) else self.log
            try:
                async with asyncio.timeout(None) as self._waiting:
                    outcome = await follow_unless_deferred(self.clusters, wait, log, history, is_deferred)
            except TimeoutError:
                if isinstance(wait, waits.RunWait):
                    await saver.save_now()
            finally:
                self._waiting = None
        if outcome is None:
            return None
        await self._check_current()  # The worker may have been frozen meanwhile.
        return await self._wait_ended(outcome, history)

    async def _history_for(self, wait: waits.Wait) -> History:
        """What an earlier poke has seen of the job, or a trigger that could not go on."""
        if not isinstance(wait, waits.RunWait):
            return History()
        if self.ledger.history and self.ledger.history.uid == wait.job.uid:
            return self.ledger.history.model_copy(deep=True)
        return await self.store.load_history(wait.job)

    async def _looked_again(self, outcome: Outcome) -> Outcome:
        """A job that its trigger gave up on, and could not delete, may have finished while the task was queued."""
        job = self.ledger.job
        if not (outcome.failure and outcome.goal == "finished" and job and self.plan.purpose is Purpose.FINISH):
            return outcome
        job = job.beside(job.name, job.uid or outcome.uid)
        status = await (await self.clusters.get(job.conn_id)).find(job) if job.uid else None
        if not (status and status.completed and not status.deleting_since):
            return outcome
        wait = waits.JobFinished(job=job, since=time.time(), logs=self.plan.logs)
        return outcome.revised_by(await follow(self.clusters, wait, self.log, await self.store.load_history(job)))

    async def _wait_ended(self, outcome: Outcome, history: History | None = None) -> actions.WaitEnded:
        if outcome.failure and outcome.failure.code == "cluster":
            raise KubeError(outcome.failure.message)
        if self.ledger.phase == "running" and self.plan.purpose is not Purpose.SENSE:
            # What was handed over was saved before the trigger had deleted the job.
            released = {"usage": outcome.usage} if outcome.usage and outcome.usage.is_released else {}
            outcome = (await self.store.prevailing(outcome)).model_copy(update=released)
        return actions.WaitEnded(outcome, history)
