"""Airflow's API servers, each with the provider's real sweeper, and the database that they share."""

import asyncio
import contextlib
import time

from airflow_ipu.admin.reaper import Reaper
from airflow_ipu.admin.sweeper import Sweeper, reap_on_request
from airflow_ipu.admin.usage_records import fold
from airflow_ipu.admin.variables import reap_records
from airflow_ipu.kube.credentials import Source
from airflow_ipu.kube.errors import KubeError
from airflow_ipu.lifecycle.records.outcome import JobRef
from airflow_ipu.lifecycle.task.ownership import TaskFacts
from airflow_ipu.runtime.cluster import Cluster, ClusterConfig
from tests.simulation.clock import Process

CONFIG = ClusterConfig(Source())
INSTALLATION = "simulated"
REAP_EVERY = 20


class AirflowDown(Exception):
    pass


class Database:
    address, is_copy = "original", False

    def __init__(self, world):
        self.world, self.variables = world, world.variables

    def _check(self):
        if time.time() < self.world.airflow_down_until and not self.is_copy:
            raise AirflowDown
        if asyncio.get_running_loop().dead:
            raise asyncio.CancelledError

    def keys(self, prefix):
        self._check()
        return [key for key in self.variables if key.startswith(prefix)]

    def values(self, prefix):
        return {key: self.variables[key] for key in self.keys(prefix)}

    def get(self, key):
        self._check()
        return self.variables.get(key)

    def change(self, key, changed):
        self.variables[key] = changed(self.get(key))
        if self.variables[key] is None:
            del self.variables[key]

    def look_up(self, refs):
        self._check()
        tasks = {task.task_id: task for task in self.world.tasks if task.state != "removed"}
        return {ref.key: tasks[ref.task_id].facts for ref in refs if ref.task_id in tasks}

    def look_up_as_a_task(self, refs):
        return {key: TaskFacts(facts.state, facts.run_state) for key, facts in self.look_up(refs).items()}


class Copy(Database):
    """As it is when started for staging: no worker reports to it, so all its tasks fail."""

    is_copy = True

    def __init__(self, world, address):
        self.world, self.variables, self.address = world, dict(world.variables), address
        self._task_ids = {task.task_id for task in world.tasks}

    def look_up(self, refs):
        return {ref.key: TaskFacts("failed", "failed") for ref in refs if ref.task_id in self._task_ids}


def start_api_server(world, database, name):
    async def cluster_config(conn_id):
        return CONFIG

    process = Process(world.clock, name)
    process.database = database
    sweeper = Sweeper(REAP_EVERY, database, database.look_up, database.address, lambda: INSTALLATION, cluster_config)
    sweeper.fold_usage = lambda: fold(database)
    process.call_later(world.dice.uniform(0, 1), lambda: process.dead or process.spawn(sweeper.run()))
    return process


async def reap_by_hand(database, look_up):
    with contextlib.suppress(KubeError, AirflowDown):
        place = JobRef(conn_id="main", namespace="default")
        await reap_on_request(Reaper(Cluster(CONFIG), place, INSTALLATION, look_up), database, dry_run=False)
        fold(database)
        reap_records(database, look_up, dry_run=False)
