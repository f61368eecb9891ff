"""Holds the provider to its promises, from what really happened in the cluster and to the task."""

import asyncio
import json
import time
from collections import Counter
from dataclasses import dataclass, field

from airflow_ipu.lifecycle.tickets import read_ticket
from airflow_ipu.runtime.accounting import USAGE_PREFIX
from airflow_ipu.spec.naming import JOB_LABEL, OWNER_ANNOTATION, RETAINED_ANNOTATION
from tests.simulation.cluster import LIMIT

# A controller that has begun a restart this soon after a failure must be waited for.
PROMPT = 9


@dataclass
class Job:
    name: str
    uid: str
    task: object
    # How often its task had been cleared when the try that made it began.
    clears: int
    by_stale_worker: bool
    deleted_at: float | None = None
    # There was cause to end it early.
    given_up: bool = False
    is_replaced: bool = False
    restarts_begun: list = field(default_factory=list)


class Audit:
    def __init__(self, world):
        self.world, self.scenario, self.jobs, self.wrongs = world, world.scenario, {}, []
        # Tasks that ended while nothing could see to their job.
        self.excused, self.cancelled, self.failed_tries = set(), set(), Counter()

    def _wrong(self, text):
        self.world.tell(f"WRONG: {text}")
        self.wrongs.append(text)

    def _runs(self, job, instance=None):
        runs = self.world.cluster.runs.values()
        return [run for run in runs if run.job == job.uid and not run.sleeps and instance in (None, run.instance)]

    def _has_finished(self, job):
        lives = (self._runs(job, instance) for instance in range(len(self.scenario.fates)))
        return all(runs and runs[-1].finished for runs in lives)

    def excuse(self, task):
        self.excused.add(task)

    def restart_begun(self, uid, instance):
        self.jobs[uid].restarts_begun.append((instance, time.time()))

    def stopping(self, task, owner):
        """A last try that ends early takes its job with it. So does one that was reset, if it cannot learn of that."""
        if owner.try_number > owner.max_tries and (task.try_id == owner.try_id or self.world.may_be_unheard):
            self._give_up(task)

    def try_failed(self, task):
        self.failed_tries[task] += 1
        if task.try_number > task.max_tries:
            self._give_up(task)

    def _give_up(self, task):
        for job in self.jobs.values():
            job.given_up |= job.task is task or task.sensed is not None

    def _is_beyond_its_controller(self, job):
        """Whether a pod has failed that the job's controller did not promptly undertake to restart."""
        readings, runs = self.scenario.readings, self._runs(job)
        is_counted = readings.counts_restart_first and not readings.remakes_deleted_pods
        is_reliable = self.scenario.policy == "OnFailure" and (readings.restart_seconds < PROMPT or is_counted)
        for run in runs:
            if run.hung_at and time.time() >= run.last_step_at + LIMIT:
                return True
            if run.failed_at:
                begun = (at for instance, at in job.restarts_begun if instance == run.instance)
                is_prompt = any(0 <= at - run.failed_at < PROMPT for at in begun)
                attempts = sum(each.created_at <= run.created_at for each in self._runs(job, run.instance))
                if not (is_reliable and is_prompt and attempts <= 3) or run.fate == "lost":
                    return True
        # With a sidecar the controller never says Completed, so a pod that was removed unseen proves nothing.
        return any(not run.exists for run in runs) and (
            readings.injects_sidecar or self.scenario.purpose == "fall back"
        )

    def _may_be_ended(self, job):
        task, limit = job.task, self.scenario.execution_timeout
        is_cancelled = task in self.cancelled or any(each.sensed for each in self.cancelled)
        was_called_off = task.clear_number > job.clears or is_cancelled or job.by_stale_worker
        is_late = limit and time.time() > self.world.began + limit
        may_queue_in_vain = self.scenario.readings.fails_when_short or self.scenario.purpose == "fall back"
        is_turned_away = may_queue_in_vain and not self._runs(job)
        return was_called_off or job.given_up or is_late or is_turned_away or self._is_beyond_its_controller(job)

    def created(self, raw):
        metadata, process = raw["metadata"], asyncio.get_running_loop()
        owner, task = json.loads(metadata["annotations"][OWNER_ANNOTATION]), process.task
        job = Job(metadata["name"], metadata["uid"], task, owner["clear_number"], task.try_id != owner["try_id"])
        self.world.tell(f"{process.name} creates {job.name}")
        if job.by_stale_worker or task.has_ended:
            # Nothing can stop a worker that was frozen just before its request.
            job.by_stale_worker = True
            self.excuse(task)
        for other in self.jobs.values():
            if other.task is task and not (job.by_stale_worker or other.by_stale_worker):
                is_given_up = other.given_up if other.deleted_at else self._may_be_ended(other)
                if self._has_finished(other) and not is_given_up and other.clears == job.clears:
                    self._wrong(f"waste: {job.name} repeats the finished {other.name}")
                if any(run.is_running for run in self._runs(other)) and self.scenario.purpose != "serve":
                    self._wrong(f"waste: {job.name} runs beside {other.name}")
        self._check_its_turn(job)
        self.jobs[job.uid] = job

    def _tickets(self):
        return filter(None, map(read_ticket, self.world.api.objects["configmaps"].values()))

    def _check_its_turn(self, job):
        if self.world.faults or self.scenario.hog_seconds or self.scenario.purpose != "finish":
            return
        priorities = dict(zip(self.world.tasks, self.scenario.priorities, strict=False))
        for ticket in self._tickets():
            is_waiting = ticket.state == "waiting" and ticket.terms.job not in self.world.api.objects["ipujobs"]
            # If there is room for both, either waiter may be the quicker.
            is_kept_out = ticket.terms.ipus * ticket.terms.instances >= self.world.cluster.pool.free
            is_ahead = ticket.terms.priority > priorities[job.task] and ticket.heard_at < time.time() - 1
            if is_waiting and is_kept_out and is_ahead and not ticket.asked_at:
                self._wrong(f"unfair: {job.name} overtakes {ticket.terms.job}")

    def deleted(self, raw):
        job = self.jobs[raw["metadata"]["uid"]]
        self.world.tell(f"{asyncio.get_running_loop().name} deletes {job.name}")
        if job.deleted_at is None:
            job.deleted_at, job.given_up = time.time(), bool(self._may_be_ended(job))
            job.is_replaced = self.scenario.purpose == "serve" and self._served() not in (None, job.name)
            if not (job.given_up or job.is_replaced or self._has_finished(job)):
                self._wrong(f"waste: the healthy {job.name} was deleted")

    def _served(self):
        service = self.world.api.objects["services"].get("model")
        return service and service["spec"]["selector"][JOB_LABEL]

    def succeeded(self, task, outcome):
        job = self.jobs[outcome.uid]
        if job.task is task and job.clears < task.clear_number and not job.by_stale_worker:
            self._wrong(f"lie: {job.name} is from before the task was cleared")
        if self.scenario.purpose == "serve" or (self.scenario.purpose == "detach" and job.task is task):
            return
        if self.scenario.gang:
            return self._gang_succeeded(job, outcome)
        assert len(outcome.results) == len(self.scenario.fates), outcome
        for instance, result in enumerate(outcome.values()):
            finished = [run for run in self._runs(job, instance) if run.finished]
            if not finished:
                self._wrong(f"lie: instance {instance} of {job.name} never finished")
            elif result not in [run.result for run in finished] and not (
                result is None and self._may_be_lost(finished)
            ):
                self._wrong(f"lie: instance {instance} of {job.name} has the result {result}")

    def _gang_succeeded(self, job, outcome):
        finished = [run for run in self._runs(job) if run.finished]
        if missing := set(range(len(self.scenario.fates))) - {run.instance for run in finished}:
            self._wrong(f"lie: the ranks {missing} of {job.name} never finished")
        lowest = [run for run in finished if run.instance == 0]
        if outcome.values()[0] not in [run.result for run in lowest] and not self._may_be_lost(lowest):
            self._wrong(f"lie: {job.name} has the result {outcome.results}")

    def _may_be_lost(self, runs):
        was_watched = (
            self.scenario.trigger_delays == (1,) and self.scenario.mode != "reschedule" and not self.world.faults
        )
        is_sensed = self.scenario.purpose == "detach"
        return any(
            run.fate == "ok, removed at once" or (run.fate != "ok" and (is_sensed or not was_watched)) for run in runs
        )

    def _left(self):
        objects = (raw for plural in ("ipujobs", "jobs", "pods") for raw in self.world.api.objects[plural].values())
        standing = (raw["metadata"] for raw in objects if "deletionTimestamp" not in raw["metadata"])
        return [
            (self.jobs[each["uid"]], each["annotations"].get(RETAINED_ANNOTATION))
            for each in standing
            if each["uid"] in self.jobs
        ]

    def orphans(self):
        """The jobs that are left to the reaper. Each needs an excuse."""
        is_disturbed = self.world.has_had_cluster_outage or len(self.world.faults) > 1
        orphans = [job for job, retained in self._left() if job.task.has_ended and not retained]
        for job in orphans:
            if not (job.task in self.excused or is_disturbed):
                self._wrong(f"leak: {job.name} was left to the reaper")
        return orphans

    def before_reaping(self):
        self.orphans()
        had_trouble = any(run.failed_at or run.hung_at for run in self.world.cluster.runs.values())
        had_trouble |= any(job.given_up or self._is_beyond_its_controller(job) for job in self.jobs.values())
        for task, count in self.failed_tries.items():
            # If another run replaces its service during a fault, a task fails rather than report a job that has gone.
            replaced = sum(job.is_replaced for job in self.jobs.values() if job.task is task)
            if count > len(self.world.faults) + min(replaced, len(self.world.faults)) and not (
                had_trouble or self.scenario.execution_timeout
            ):
                self._wrong(f"waste: {task.task_id} failed {count} times, for no reason")

    def after_reaping(self):
        left = self._left()
        for job, retained in left:
            # With a sidecar the controller says nothing, and a removed pod looks like one that is yet to come.
            is_unclear = self.scenario.readings.injects_sidecar and any(not run.exists for run in self._runs(job))
            # Nothing watches a detached job that no sensor came for.
            is_unclear |= any(run.hung_at and run.is_running for run in self._runs(job)) and len(self.world.tasks) == 1
            if retained != "service" and not (retained and (self.scenario.keep != "never" or is_unclear)):
                self._wrong(f"leak: {job.name} outlasted the reaper")
        services = [job.name for job, retained in left if retained == "service"]
        all_well = all(task.state == "success" for task in self.world.tasks)
        if self.scenario.purpose == "serve" and all_well and services != [self._served()]:
            self._wrong(f"leak: {services} are left, and the Service points at {self._served()}")
        if tickets := [ticket.name for ticket in self._tickets()]:
            self._wrong(f"leak: the tickets {tickets} outlasted the reaper")
        if not left and self.world.cluster.pool.free != self.world.cluster.pool.size:
            self._wrong("leak: IPUs are still held")
        if variables := [key for key in self.world.variables if not key.startswith(USAGE_PREFIX)]:
            self._wrong(f"leak: the Variables {variables} outlasted the reaper")
