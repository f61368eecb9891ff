"""Holds the provider to its promises, from what really happened in the cluster and to the task."""

import asyncio
import json
import math
import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field

from airflow_ipu.lifecycle.queue.tickets import read_ticket
from airflow_ipu.lifecycle.records.sweeps import DATABASE_KEY, NAMESPACE_PREFIX, REPORT_PREFIX
from airflow_ipu.lifecycle.records.usage_days import DAY_PREFIX, JOB_PREFIX
from airflow_ipu.spec.naming import JOB_LABEL, OWNER_ANNOTATION, RETAINED_ANNOTATION, SERVES_ANNOTATION
from tests.simulation.api_servers import REAP_EVERY
from tests.simulation.budgets import is_beyond_budgets, leaves_no_evidence
from tests.simulation.cluster import LIMIT
from tests.simulation.preemption import Preemptions

# A controller that has begun a restart this soon after a failure must be waited for.
PROMPT = 9
# A kubelet's report of an exit may take so long.
REPORT_SECONDS = 3
# The figures below are the manual's. An orphan goes in the second sweep that sees it.
SWEEP_SECONDS = 2 * REAP_EVERY + 5
# After an outage, a server may first have to take the Lease over.
TAKEOVER_SECONDS = 120
NO_TASK_SECONDS = 300
DETACHED_SECONDS, BETWEEN_ATTEMPTS_SECONDS = 900, 3600
TRY_KEYS = ("clear_number", "try_number", "max_tries")
LASTING_VARIABLES = (DAY_PREFIX, DATABASE_KEY, NAMESPACE_PREFIX, REPORT_PREFIX)


@dataclass
class Job:
    name: str
    uid: str
    task: object
    # How often its task had been cleared when the try that made it began.
    clears: int
    try_number: int
    max_tries: int
    by_stale_worker: bool
    deleted_at: float | None = None
    # There was cause to end it early.
    given_up: bool = False
    is_replaced: bool = False
    has_passed: bool = False
    restarts_begun: list = field(default_factory=list)


class Audit:
    def __init__(self, world):
        self.world, self.scenario, self.jobs, self.wrongs = world, world.scenario, {}, []
        self.preemptions = Preemptions(world)
        for plural in ("services", "ipujobs") if self.scenario.purpose == "serve" else ():
            world.api.listeners[plural].append(self._check_service)
        # Tasks that ended while nothing could see to their job.
        self.excused, self.cancelled = set(), set()
        # By task: the faults that have struck its workers, less the tries that it has lost to them.
        self._strikes = Counter()
        # By task: when its budgets were last whole.
        self._budgets_since = defaultdict(float)
        self._orphaned_at, self._refused_until, self._hindered_until = {}, defaultdict(float), 0
        self._have_overlapped = False
        self._shards_done, self._has_served, self._quiet_since = set(), False, 0

    def _wrong(self, text):
        self.world.tell(f"WRONG: {text}")
        self.wrongs.append(text)

    def _runs(self, job, instance=None):
        runs = self.world.cluster.runs.values()
        return [run for run in runs if run.job == job.uid and not run.sleeps and instance in (None, run.instance)]

    def _has_finished(self, job):
        if self.scenario.shards:
            return any(run.finished for run in self._runs(job))
        lives = (self._runs(job, instance) for instance in range(len(self.scenario.fates)))
        return all(runs and runs[-1].finished for runs in lives)

    def _has_finished_before(self, job, at):
        return self._has_finished(job) and all(run.ended_at < at for run in self._runs(job) if run.finished)

    def run_started(self, run):
        job = self.jobs[run.job]
        for other in self.world.cluster.runs.values():
            theirs = self.jobs[other.job]
            is_rival = theirs.task is job.task and other.instance == run.instance and other is not run
            is_excused = run.sleeps or other.sleeps or job.by_stale_worker or theirs.by_stale_worker
            if is_rival and other.is_running and not is_excused and self.scenario.purpose != "serve":
                self._wrong(f"waste: {run.name} starts while {other.name} still runs")

    def excuse(self, task):
        self.excused.add(task)

    def strike(self, task):
        self._strikes[task] += 1

    def sweeps_hindered(self, seconds):
        self._hindered_until = max(self._hindered_until, time.time() + seconds)

    def refuse(self, name, seconds):
        self._refused_until[name] = time.time() + seconds
        self.excused.update(self.world.tasks)

    def restart_begun(self, uid, instance):
        self.jobs[uid].restarts_begun.append((instance, time.time()))

    def stopping(self, task, owner):
        """A last try that ends early takes its job with it. So does one that was reset, if it cannot learn of that."""
        if owner.try_number > owner.max_tries and (task.try_id == owner.try_id or self.world.may_be_unheard):
            self._give_up(task, owner.try_number)

    def try_failed(self, task, failure):
        """Each failed try needs a cause of its own. So a task whose faults fit its budgets succeeds."""
        if not self._has_cause_to_fail(task, failure):
            self._wrong(f"no recovery: {task.task_id} lost a try, though its faults fit its budgets. {failure}")
        if failure:
            self._budgets_since[task] = time.time()
        if task.try_number > task.max_tries or (failure and failure.is_final):
            self._give_up(task)

    def _has_cause_to_fail(self, task, failure):
        jobs = [job for job in self.jobs.values() if job.task is task or task.sensed]
        if failure is None:
            self._strikes[task] -= 1
            return self._strikes[task] >= 0 or time.time() < max(self._refused_until.values(), default=0) + 1
        if failure.code == "deadline":
            return self._is_late()
        if failure.code == "deleted" and "A later run" in failure.message:
            return any(other is not task and other.try_began_at > 0 for other in self.world.tasks)
        if failure.code == "deleted":
            # Another run has replaced its service, or the job's own task was cleared or cancelled.
            return any(job.deleted_at and (job.is_replaced or job.given_up) for job in jobs)
        if failure.code == "check_failed":
            return not self.scenario.checks[self.world.tasks.index(task)]
        if task.sensed:
            # Only its controller restarts a job that was submitted with wait=False.
            is_turned_away = failure.code == "turned_away" and self.scenario.readings.fails_when_short
            return is_turned_away or any(self._is_beyond_its_controller(job) for job in jobs)
        since = self._budgets_since[task]
        jobs = [job for job in jobs if job.clears == task.clear_number and (job.deleted_at or time.time()) >= since]
        runs = [run for job in jobs for run in self._runs(job)]
        return failure.code in ("job_failed", "hung") and is_beyond_budgets(self.world, runs, self._was_watched())

    def _is_late(self):
        limit = self.scenario.execution_timeout
        return bool(limit) and time.time() > self.world.began + limit

    def _was_watched(self):
        return self.scenario.trigger_delays == (1,) and self.scenario.mode != "reschedule" and not self.world.faults

    def _give_up(self, task, last_try=math.inf):
        for job in self.jobs.values():
            job.given_up |= (job.task is task and job.try_number <= last_try) or task.sensed is not None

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
                if not (is_reliable and is_prompt) or run.fate == "lost":
                    return True
        return any(leaves_no_evidence(self.world, run) for run in runs)

    def _may_be_ended(self, job):
        task = job.task
        is_cancelled = task in self.cancelled or any(each.sensed for each in self.cancelled)
        was_called_off = task.clear_number > job.clears or is_cancelled or job.by_stale_worker
        may_queue_in_vain = self.scenario.readings.fails_when_short or self.scenario.purpose == "fall back"
        is_turned_away = (may_queue_in_vain and not self._runs(job)) or self._was_failed_while_growing(job)
        return (
            was_called_off or job.given_up or self._is_late() or is_turned_away or self._is_beyond_its_controller(job)
        ) or job.uid in self.world.cluster.job_controller.resumed_in_part

    def _was_failed_while_growing(self, job):
        status = self.world.api.objects["ipujobs"].get(job.name, {}).get("status", {})
        readings = self.scenario.readings
        return readings.fails_when_short and {readings.failed_word, "Not enough IPUs"} <= set(map(str, status.values()))

    def created(self, raw):
        metadata, process = raw["metadata"], asyncio.get_running_loop()
        owner, task = json.loads(metadata["annotations"][OWNER_ANNOTATION]), process.task
        is_stale = task.try_id != owner["try_id"]
        job = Job(metadata["name"], metadata["uid"], task, *(owner[key] for key in TRY_KEYS), is_stale)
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
        priorities = {
            task: priority or 0 for task, priority in zip(self.world.tasks, self.scenario.priorities, strict=False)
        }
        if self.scenario.preemptible and self.scenario.preemptible[self.world.tasks.index(job.task)]:
            return  # It may use what is idle, and must then give way.
        for ticket in self._tickets():
            is_waiting = ticket.state == "waiting" and ticket.request.job not in self.world.api.objects["ipujobs"]
            # If there is room for both, either waiter may be the quicker.
            is_kept_out = ticket.request.ipus * ticket.request.instances >= self.world.cluster.pool.free
            is_ahead = ticket.request.priority > priorities[job.task] and ticket.heard_at < time.time() - 1
            if is_waiting and is_kept_out and is_ahead and not ticket.asked_at:
                self._wrong(f"unfair: {job.name} overtakes {ticket.request.job}")

    def shard_done(self, run, shard):
        job = self.jobs[run.job]
        if (done := (job.task, job.clears, shard)) in self._shards_done and not job.by_stale_worker:
            self._wrong(f"waste: {job.name} repeats the finished shard {shard}")
        self._shards_done.add(done)

    def deleting_anything(self, raw):
        database = getattr(asyncio.get_running_loop(), "database", None)
        if database and database.is_copy:
            self._wrong(f"waste: a copy of the database deletes {raw['metadata']['name']}")

    def deleted(self, raw):
        job = self.jobs[raw["metadata"]["uid"]]
        self.world.tell(f"{asyncio.get_running_loop().name} deletes {job.name}")
        if job.deleted_at is None:
            job.deleted_at, job.given_up = time.time(), bool(self._may_be_ended(job))
            job.is_replaced = self.scenario.purpose == "serve" and self._served() not in (None, job.name)
            gives_way = self.preemptions.is_needed(job.uid)
            if not (job.given_up or job.is_replaced or gives_way or self._has_finished(job)):
                self._wrong(f"waste: the healthy {job.name} was deleted")
            # One that finishes as it is being stopped cannot be told from one that has only saved.
            job.given_up |= gives_way and not self._has_finished_before(job, time.time() - REPORT_SECONDS)
            if self._served() == job.name:
                self._wrong(f"waste: {job.name} was deleted while it was serving")
            is_disturbed = self.world.has_had_cluster_outage or len(self.world.faults) > 1
            is_left = job.task.has_ended and not raw["metadata"]["annotations"].get(RETAINED_ANNOTATION)
            is_swept = asyncio.get_running_loop().name.startswith("sweeper")
            if is_swept and is_left and not (job.task in self.excused or is_disturbed):
                self._wrong(f"leak: {job.name} was left to the sweep, though its task could have deleted it")

    def _served(self):
        service = self.world.api.objects["services"].get("model")
        notes = service and service["metadata"].get("annotations", {})
        return service and (service["spec"]["selector"].get(JOB_LABEL) or notes[SERVES_ANNOTATION])

    def checked(self, passes, url):
        job = next(job for job in reversed(self.jobs.values()) if f"//{job.name}-check." in url)
        job.has_passed = passes
        job.given_up |= not passes
        return passes

    def _check_service(self, *_):
        service, pods = self.world.api.objects["services"].get("model"), self.world.api.objects["pods"].values()
        for pod in pods if service and self.scenario.checks else ():
            job = self.jobs[pod["metadata"]["ownerReferences"][0]["uid"]]
            if service["spec"]["selector"].items() <= pod["metadata"]["labels"].items() and not job.has_passed:
                raise AssertionError(f"lie: {job.name} gets traffic, though it has not passed its check")
        jobs = [raw for raw in self.world.api.objects["ipujobs"].values() if "deletionTimestamp" not in raw["metadata"]]
        # Each of two runs at once has a surge of its own.
        self._have_overlapped |= sum(not task.has_ended and task.try_number > 0 for task in self.world.tasks) > 1
        if self.scenario.max_surge is not None and not (self._have_overlapped or self.world.faults):
            count = sum(raw["spec"]["jobInstances"] for raw in jobs)
            assert count <= len(self.scenario.fates) + self.scenario.max_surge, f"waste: {count} instances at once"

    def succeeded(self, task, outcome):
        job = self.jobs[outcome.uid]
        if job.task is task and job.clears < task.clear_number and not job.by_stale_worker:
            self._wrong(f"lie: {job.name} is from before the task was cleared")
        if self.scenario.purpose == "serve" or (self.scenario.purpose == "detach" and job.task is task):
            return
        versions = {
            run.code for each in self.jobs.values() if self._are_one_task(each, job) for run in self._runs(each)
        }
        if len(versions - {None}) > 1:
            self._wrong(f"lie: the attempts of {task.task_id} ran different code")
        if self.scenario.shards:
            return self._batch_succeeded(job, outcome)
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

    def _are_one_task(self, one, other):
        return (one.task, one.clears, one.by_stale_worker) == (other.task, other.clears, False)

    def _batch_succeeded(self, job, outcome):
        assert len(outcome.results) == self.scenario.shards, outcome
        for shard, (its_shard, pod) in enumerate(outcome.values()):
            maker = self.jobs[self.world.cluster.runs[pod].job]
            if its_shard != shard or maker.clears != job.clears:
                self._wrong(f"lie: shard {shard} has a result that is not its own, from {maker.name}")

    def _gang_succeeded(self, job, outcome):
        finished = [run for run in self._runs(job) if run.finished]
        if missing := set(range(len(self.scenario.fates))) - {run.instance for run in finished}:
            self._wrong(f"lie: the ranks {missing} of {job.name} never finished")
        lowest = [run for run in finished if run.instance == 0]
        if outcome.values()[0] not in [run.result for run in lowest] and not self._may_be_lost(lowest):
            self._wrong(f"lie: {job.name} has the result {outcome.results}")

    def _may_be_lost(self, runs):
        was_watched = self._was_watched()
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

    async def watch(self):
        """An orphan may stay only until a sweep has had its chance."""
        while True:
            await asyncio.sleep(5)
            self.preemptions.check_promptness()
            self._has_served |= self._served() is not None
            left = {job.uid: self._may_stay(job, retained) for job, retained in self._left()}
            orphans = {uid: seconds for uid, seconds in left.items() if seconds is not None}
            # One that may now stay for another length of time is an orphan for a new reason.
            self._orphaned_at = {each: self._orphaned_at.get(each, time.time()) for each in orphans.items()}
            for (uid, seconds), since in self._orphaned_at.items():
                job = self.jobs[uid]
                due = max(since + SWEEP_SECONDS, self._hindered_until + TAKEOVER_SECONDS) + seconds
                if time.time() > max(due, self._refused_until[job.name] + SWEEP_SECONDS):
                    raise AssertionError(f"leak: {job.name} outlasted the sweep")

    def _may_stay(self, job, retained):
        """For how many seconds more than any orphan. None for a job that is wanted."""
        task = job.task
        if job.name == self._served() or (retained == "kept" and self.scenario.keep != "never"):
            return None
        if retained == "service":
            return 0
        if task.state == "removed" and "copy the database" in self.world.faults:
            return None  # The copy may have made it, and no sweep can tell.
        if retained == "detached" and (task.clear_number == job.clears or task.state == "removed"):
            return self._detached_may_stay(job)
        if task.state == "removed":
            return NO_TASK_SECONDS + REAP_EVERY
        # A clear shows in max_tries, unless retries were lowered too. The next try then deletes the job.
        return 0 if task.has_ended or task.max_tries != job.max_tries else None

    def _detached_may_stay(self, job):
        # Nothing watches a detached job that no sensor came for, so one that hangs runs on.
        is_running = any(run.is_running for run in self._runs(job))
        if self.world.run_state == "running" and job.task.state != "removed":
            return None
        if self.world.run_state == "failed" and self.scenario.keep == "never" and job.task.state != "removed":
            return 0
        if is_running or self.scenario.keep != "never":
            return None
        is_plain = self._has_finished(job) and all(run.exists for run in self._runs(job))
        return (DETACHED_SECONDS if is_plain else BETWEEN_ATTEMPTS_SECONDS) + NO_TASK_SECONDS + REAP_EVERY

    def has_settled(self):
        """Every process has woken, every outage has passed, and whatever should go has gone."""
        processes = (each for each in self.world.clock.processes if hasattr(each, "task") or each.backlog is not None)
        objects = (raw for kind in self.world.api.objects.values() for raw in kind.values())
        is_going = any("deletionTimestamp" in raw["metadata"] for raw in objects)
        is_orphan_left = any(self._may_stay(job, retained) is not None for job, retained in self._left())
        is_at_work = any(run.is_running and not (run.sleeps or run.hung_at) for run in self.world.cluster.runs.values())
        is_busy = not all(each.dead for each in processes) or (is_at_work and self.scenario.purpose == "detach")
        is_hindered = self._hindered_until + TAKEOVER_SECONDS > time.time()
        if is_going or is_orphan_left or is_busy or is_hindered or not self._quiet_since:
            self._quiet_since = time.time()
        waits_for_no_task = any(self._tickets()) and "delete the run" in self.world.faults
        return time.time() > self._quiet_since + SWEEP_SECONDS + (NO_TASK_SECONDS + REAP_EVERY) * waits_for_no_task

    def check_what_is_left(self):
        left = self._left()
        if self._has_served and self._served() not in [job.name for job, retained in left if retained == "service"]:
            self._wrong(f"waste: the service has ended. Its Service points at {self._served()}")
        if {"copy the database", "delete the run"} <= set(self.world.faults):
            return
        if served := self.world.api.objects["ipujobs"].get(self._served()):
            selector = self.world.api.objects["services"]["model"]["spec"]["selector"]
            if (served["spec"]["jobInstances"], selector) != (len(self.scenario.fates), {JOB_LABEL: self._served()}):
                self._wrong(
                    f"waste: the service is left half replaced, with {served['spec']['jobInstances']} instances"
                )
        if tickets := [ticket.name for ticket in self._tickets()]:
            self._wrong(f"leak: the tickets {tickets} outlasted the sweep")
        if not left and (names := [*self.world.api.objects["configmaps"], *self.world.api.objects["services"]]):
            self._wrong(f"leak: {names} are left")
        if not left and self.world.cluster.pool.free != self.world.cluster.pool.size:
            self._wrong("leak: IPUs are still held")

    def check_records(self):
        lasting = (*LASTING_VARIABLES, *(JOB_PREFIX + job.uid for job, _ in self._left()))
        if variables := [key for key in self.world.variables if not key.startswith(lasting)]:
            self._wrong(f"leak: the Variables {variables} outlasted the reaper")
