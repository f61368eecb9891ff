"""A triggerer's watches outlive the waits that share them."""

import asyncio
import gc
import time
import weakref

import pytest

from airflow_ipu.kinds import KINDS, POD
from airflow_ipu.lifecycle.job.history import History
from airflow_ipu.lifecycle.records.waits import JobFinished
from airflow_ipu.runtime.job.follow import follow_job
from airflow_ipu.runtime.logs.task_log import TaskLog
from airflow_ipu.testing import wait_for
from tests.cluster.harness import config_of, on_cluster
from tests.support import GATED


@pytest.mark.parametrize("ending", ["finished", "cancelled"])
def test_a_wait_that_has_ended_is_forgotten(task, ipu_sandbox, namespace, ending):
    running = task(GATED).hears("Running")
    running.kill()
    job = running.ledger.job

    async def wait_once(cluster):
        history = History()
        waiting = asyncio.create_task(follow_job(cluster, JobFinished(job=job, since=time.time()), TaskLog(), history))
        await asyncio.to_thread(wait_for, lambda: history.pods)
        if ending == "cancelled":
            waiting.cancel()
        running.release()
        await asyncio.wait([waiting])
        assert waiting.cancelled() if ending == "cancelled" else not waiting.result().failure
        return weakref.ref(history)

    async def beside_open_watches(cluster):
        async with cluster.watch(namespace, POD), cluster.watch(namespace, KINDS[job.kind]):
            history = await wait_once(cluster)
            await asyncio.to_thread(gc.collect)
            assert history() is None

    on_cluster(config_of(ipu_sandbox), beside_open_watches)
