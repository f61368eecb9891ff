"""Rows 105 to 109 under Kueue itself. `make kueue KUEUE=BINARY KUEUE_SOURCE=FOLDER` runs this."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from airflow_ipu.sandbox.binaries import kubectl
from airflow_ipu.testing import wait_for
from tests.cluster.harness import Task
from tests.cluster.test_preemption import SAVES, let_save
from tests.support import GATED, IMAGE, ROOT, cli, objects

PODS_READY_SECONDS = 10


@pytest.fixture(scope="module")
def kueue(ipu_sandbox, tmp_path_factory):
    state = tmp_path_factory.mktemp("kueue")
    path = os.pathsep.join([str(Path(sys.executable).parent), str(kubectl().parent), os.environ["PATH"]])
    env = os.environ | {"KUBECONFIG": str(ipu_sandbox.kubeconfig), "PATH": path, "PODS_READY": f"{PODS_READY_SECONDS}s"}
    try:
        subprocess.run(
            [ROOT.parent / "shared/rig/kueue", env["KUEUE"], env["KUEUE_SOURCE"], state], env=env, check=True
        )
        yield
    finally:
        os.kill(int((state / "pid").read_text()), signal.SIGTERM)


@pytest.fixture
def job(kueue, ipu_sandbox, tmp_path):
    def start(command, devices=4, placement=None, **arguments):
        arguments = {"storage": {"claim": "models"}, "restart_policy": "Never", "infra_restarts": 0} | arguments
        arguments |= {"accelerator": "nvidia", "devices": devices, "placement": {"queue": "team-a"} | (placement or {})}
        return Task(ipu_sandbox, "default", tmp_path, command, **arguments).start()

    return start


URGENT = {"placement": {"priority_class": "high"}}


@pytest.mark.parametrize("workers", [1, 2])
def test_105_no_attempt_starts_while_the_one_before_it_saves(job, workers, ipu_sandbox):
    victim = job(SAVES, workers=workers, timeouts={"shutdown": 120}).hears("working", workers)
    assert job("true", **URGENT).results == [None]
    wait_for(lambda: not objects(ipu_sandbox, "default", "jobs")[0]["spec"]["suspend"], "Kueue to resume it")
    assert (let_save(victim).results, victim.ledger.preemptions, victim.ledger.restarts) == ([1], 1, 0)
    assert sum("working" in line for line in victim.lines) == workers


def test_106_a_gang_starts_again_whole(job, ipu_sandbox):
    victim = let_save(job(f"echo rank $RANK; [ $RANK = 0 ] || exit 0; {SAVES}", workers=2).hears("working"))
    wait_for(lambda: objects(ipu_sandbox, "default", "jobs")[0]["status"].get("completedIndexes"))
    assert job("true", **URGENT).results == [None]
    assert (victim.results, sum(line.endswith("rank 1") for line in victim.lines), victim.ledger.restarts) == (
        [1],
        2,
        0,
    )


def test_107_a_fallback_waits_in_the_same_queue(job):
    holder = job(GATED).hears("started")
    fallback = {"after": 1, "accelerator": "nvidia", "image": IMAGE, "devices": 2}
    waiting = job("true", fallback=[fallback]).hears("Falling back").hears("2 more needed")
    assert (holder.release().results, waiting.results) == ([42], [None])


@pytest.mark.parametrize(
    ("arguments", "words"), [({"placement": {"queue": "taem-a"}}, "taem-a"), ({"devices": 8, "workers": 2}, "maximum")]
)
def test_108_what_can_never_be_admitted_fails_with_kueues_reason(job, arguments, words):
    failure = job("true", timeouts={"pod_error": 3}, **arguments).failure
    assert (failure.code, words in failure.message) == ("never_fits", True), failure


def test_108_a_deactivated_workload_is_named_on_the_page_and_falls_back(job, ipu_sandbox):
    held = job(GATED, timeouts={"pod_error": 20}, fallback=[{"ipus": 1}]).hears("started")
    [workload] = json.loads(
        ipu_sandbox.kubectl("get", "workloads", "-l", f"kueue.x-k8s.io/job-uid={held.ledger.job.uid}", "-o", "json")
    )["items"]
    patch = json.dumps({"spec": {"active": False}})
    ipu_sandbox.kubectl("patch", "workload", workload["metadata"]["name"], "--type=merge", "-p", patch)
    held.hears("Kueue says Deactivated")
    env = {"AIRFLOW_CONN_KUBERNETES_DEFAULT": ipu_sandbox.connection(), "AIRFLOW__IPU__INSTALLATION": "another"}
    assert "Kueue says Deactivated" in cli("jobs", **env).stdout
    assert (held.hears("Falling back").release().results, held.ledger.choice) == ([42], 1)


def test_109_a_pod_that_never_starts_fails_the_task(job):
    timeouts = {"pod_start": 2.5 * PODS_READY_SECONDS, "pod_error": None}
    failure = job("true", mounts=[{"secret": "absent"}], timeouts=timeouts).failure
    assert ("over all its admissions" in failure.message, '"absent" not found' in failure.message) == (True, True), (
        failure
    )
