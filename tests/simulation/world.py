"""Plays one scenario."""

import asyncio
import contextlib
import gc
import logging
import random
import sys
import time
import traceback
from unittest import mock

from airflow_ipu.admin.reaper import Variables, account_for, reap, reap_records
from airflow_ipu.kube.errors import KubeError
from airflow_ipu.lifecycle.ownership import TaskFacts
from airflow_ipu.lifecycle.plan import plan_to_sense, plan_workload
from airflow_ipu.lifecycle.records import JobRef
from airflow_ipu.runtime.cluster import Cluster as Connection
from airflow_ipu.spec.options import RunOptions
from airflow_ipu.spec.workload import Workload
from tests.simulation.airflow import CONFIG, AirflowDown, Task
from tests.simulation.api_server import ApiServer
from tests.simulation.audit import Audit
from tests.simulation.client import SimulatedClient
from tests.simulation.clock import START, Clock, Process
from tests.simulation.cluster import IPUS, LIMIT, Cluster

HORIZON = 6 * 3600
SECONDS = {
    "freeze briefly": 8,
    "freeze": 65,
    "freeze for long": 300,
    "cut the cluster briefly": 6,
    "cut the cluster": 200,
}
SECONDS |= {"cut Airflow briefly": 10, "cut Airflow": 120}


class World:
    def __init__(self, scenario):
        self.scenario, self.dice, self.clock = scenario, random.Random(scenario.seed), Clock()
        self.process, self.began = Process(self.clock, "world"), START
        self.story, self.steps, self.faults, self.variables, self.tasks = [], 0, [], {}, []
        self.cluster_down_until = self.airflow_down_until = self.watches_stalled_at = self.logs_muted_at = 0
        self.api, self.audit = ApiServer(self.process, scenario.job_quota), Audit(self)
        self.cluster, self._is_over = Cluster(self), False

    @property
    def has_had_cluster_outage(self):
        return bool(self.cluster_down_until)

    @property
    def may_be_unheard(self):
        """Whether the scenario has a fault that can keep Airflow's answer from a worker."""
        faults = (*self.scenario.faults_at_steps.values(), *self.scenario.faults_at_times.values())
        return any(fault.startswith(("cut Airflow", "lose", "freeze")) for fault in faults)

    def tell(self, text):
        self.story.append((self.clock.now - START, text))

    async def step(self, what):
        """Called before each request and before its reply. Returns the fault that strikes there, if any."""
        process, fault = asyncio.get_running_loop(), None
        if not process.dead:
            fault, self.steps = self.scenario.faults_at_steps.get(self.steps), self.steps + 1
        fault = None if self._is_over else fault
        if fault:
            self._inflict(fault, process, f"at step {self.steps - 1} ({process.name}: {what})")
        await asyncio.sleep(0.004)
        if process.dead:
            raise asyncio.CancelledError
        return fault

    def _inflict(self, fault, process, when):
        task = getattr(process, "task", None) or self.dice.choice(self.tasks[-self.scenario.runs :])
        process = process or task.process
        is_order = fault in ("cancel", "clear", "lower retries and clear", "reset", "reset and reap", "reap")
        if self._is_over or (is_order and time.time() < self.airflow_down_until):
            return
        self.tell(f"FAULT: {fault}, {when}")
        self.faults.append(fault)
        is_tasks = hasattr(process, "task") and not process.dead
        if fault == "kill" and is_tasks:
            task.kill(process)
        elif fault == "drain" and is_tasks and process.backlog is None:
            task.terminate(process) if process is task.worker else task.kill(process)
        elif fault.startswith("freeze") and is_tasks:
            task.freeze(process, SECONDS[fault])
        elif fault.startswith("cut the cluster"):
            self.cluster_down_until = time.time() + SECONDS[fault]
        elif fault == "stall the watches":
            self.watches_stalled_at = time.time()
        elif fault == "suspend":
            self.process.spawn(self.cluster.job_controller.suspend(self.dice.choice([5, 100])))
        elif fault == "mute the logs":
            self.logs_muted_at = time.time()
        elif fault.startswith("cut Airflow"):
            self.airflow_down_until = time.time() + SECONDS[fault]
            for each in self.tasks:
                each.lose_airflow(SECONDS[fault])
        elif fault == "cancel":
            self.audit.cancelled.add(task)
            task.cancel()
        elif "clear" in fault and task in self.tasks[-self.scenario.runs :] and task.try_number:
            task.retries -= "lower" in fault and task.retries > 0
            task.clear()
        elif "reset" in fault:
            task.reset()
        if "reap" in fault:
            Process(self.clock, "reaper").spawn(self._reap(knows_max_tries=self.dice.random() < 0.5))

    async def _reap(self, knows_max_tries):
        def look_up(ref):
            if time.time() < self.airflow_down_until:
                raise AirflowDown
            task, states = (
                next(each for each in self.tasks if each.task_id == ref.task_id),
                {each.state for each in self.tasks},
            )
            run_state = "running" if not self._is_over else "failed" if "failed" in states else "success"
            return TaskFacts(task.state, run_state, task.max_tries if knows_max_tries else None)

        with contextlib.suppress(KubeError, AirflowDown):
            place = JobRef(conn_id="main", namespace="default")
            variables = Variables(self._variable_keys, self.variables.get, self.variables.pop, self._set_variable)
            account_for(await reap(Connection(CONFIG), place, "simulated", look_up, False), variables)
            reap_records(variables, look_up, False)

    def _set_variable(self, key, text, description):
        self.variables[key] = text

    def _variable_keys(self, prefix):
        return [key for key in self.variables if key.startswith(prefix)]

    def _watchdog(self):
        progress = {"pattern": r"step (?P<step>\d+)", "stall_after": LIMIT, "start_within": LIMIT}
        return {"silence": {"timeouts": {"silence": LIMIT}}, "stall": {"progress": progress}, "": {}}[
            self.scenario.watchdog
        ]

    def _planner(self, run):
        scenario, workload = (
            self.scenario,
            {"image": "image", "command": ["work"], "instances": len(self.scenario.fates)},
        )
        policy = {"type": scenario.policy} | ({"exit_codes": "1"} if scenario.policy == "ExitCode" else {})
        if scenario.launcher:
            workload |= {"ipus": 2, "workers": 2, "poprun": {"interface": "lo"}}
        if scenario.gang:
            workload |= {"accelerator": "nvidia", "instances": 1, "workers": len(scenario.fates)}
        if scenario.priorities and scenario.purpose == "finish" and not scenario.launcher:
            workload |= {"ipus": IPUS // 2 ** (len(scenario.fates) - 1).bit_length() // (1 + run % 2)}
        if scenario.purpose == "serve":
            workload |= {"port": 8000, "name": "model"}
        if scenario.purpose == "fall back":
            workload |= {"ipus": 64, "fallback": [{"accelerator": "nvidia", "image": "image"}]}
        options = RunOptions(
            restart_policy=policy, keep=scenario.keep, wait=scenario.purpose != "detach", **self._watchdog()
        )
        options.ipu_priority = scenario.priorities[run] if scenario.priorities else None
        workload = Workload(**workload)
        return lambda owner: plan_workload(workload, options, owner, "main", "default", 64)

    async def _all_ended(self):
        reap_at = START + HORIZON / 2
        while not all(task.has_ended for task in self.tasks):
            assert time.time() < START + HORIZON, "a task never ends"
            # A queued task may need the IPUs of an orphan. The reaper runs for nothing else, so it hides no stuck task.
            if time.time() >= reap_at:
                reap_at += HORIZON
                if self.audit.orphans():
                    await self._reap(knows_max_tries=False)
            await asyncio.sleep(5)

    async def play(self):
        scenario = self.scenario
        if scenario.hog_seconds:
            self.process.spawn(self.cluster.hog(scenario.hog_seconds))
        mode = scenario.mode.replace("reschedule", "blocking")
        self.tasks += [Task(self, f"task{number}", self._planner(number), mode) for number in range(scenario.runs)]
        for at, fault in scenario.faults_at_times.items():
            self.process.call_later(at, self._inflict, fault, None, "by the clock")
        await self._all_ended()
        if scenario.purpose == "detach" and self.tasks[0].state == "success":
            job = self.tasks[0].ledger.job
            self.tasks.append(
                Task(self, "sensor", lambda owner: plan_to_sense(RunOptions(**self._watchdog())), scenario.mode, job)
            )
            await self._all_ended()
        await asyncio.sleep(max(scenario.faults_at_times, default=0) + START - time.time() + 1)
        await self._all_ended()
        self._is_over = True
        # Long enough for every frozen process to wake, and every outage to pass.
        await asyncio.sleep(1000)
        self.audit.before_reaping()
        await asyncio.sleep(3600)
        await self._reap(knows_max_tries=False)
        await asyncio.sleep(60)
        self.audit.after_reaping()


@contextlib.contextmanager
def simulating():
    """Gives the provider virtual time and a client without sockets. Yields the function that plays a scenario."""
    current = []

    def now():
        return current[0].clock.now

    def client(source, patience):
        return SimulatedClient(current[0], source, patience)

    def close_later(generator):
        if loop := asyncio._get_running_loop():
            loop.create_task(generator.aclose())

    def play(scenario):
        current[:] = [world := World(scenario)]
        random.seed(scenario.seed)
        main = world.process.spawn(world.play())
        world.clock.run(lambda: main.done() or world.clock.errors)
        errors = [*world.clock.errors, *filter(None, [main.done() and main.exception()])]
        world.audit.wrongs += ["".join(traceback.format_exception(error, limit=-6)) for error in errors[:1]]
        for process in world.clock.processes:
            process.kill()
        world.clock.run(lambda: not any(process.tasks for process in world.clock.processes))
        gc.collect(0)
        return world

    logging.disable(logging.WARNING)
    sys.set_asyncgen_hooks(finalizer=close_later)
    # Or a collection would close some generator at a step that differs from run to run.
    gc.disable()
    with (
        mock.patch("time.time", now),
        mock.patch("time.monotonic", now),
        mock.patch("airflow_ipu.runtime.cluster.Client", client),
    ):
        yield play
