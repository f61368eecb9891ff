"""The commands that need no Airflow database."""

import json
import os
import subprocess
import sys

import psutil
import pytest

from airflow_ipu.core.records import JobRef
from airflow_ipu.runtime.doctor import examine
from airflow_ipu.runtime.probe import Probe
from airflow_ipu.sandbox.readings import Readings
from airflow_ipu.testing import Sandbox, wait_for
from tests.cluster.harness import config_of, on_cluster
from tests.cluster.test_serving import ask, delete, scale, server
from tests.support import GATED, IMAGE, apply, manifest, names


def cli(*arguments, **env):
    return subprocess.run(
        [sys.executable, "-m", "airflow_ipu", *map(str, arguments)],
        env=os.environ | env,
        capture_output=True,
        text=True,
    )


def connection(config):
    return {
        "AIRFLOW_CONN_KUBERNETES_DEFAULT": json.dumps(
            {"conn_type": "kubernetes", "extra": {"kube_config": config.source.text}}
        )
    }


def test_the_printed_role_is_what_doctor_asks_for_and_is_enough(task, ipu_sandbox, namespace, account):
    before = cli("doctor", **connection(account()))
    assert before.returncode == 1
    assert "may not create, get, list, watch, patch, delete" in before.stdout
    ipu_sandbox.kubectl("apply", "-f", "-", stdin=cli("rbac", "--namespace", namespace, "--accelerators").stdout)
    after = cli("doctor", "--json", **connection(account()))
    assert {check["level"] for check in json.loads(after.stdout)["checks"]} == {"ok"}

    configs = {"main": account()}
    assert task("true", ipus=128, fallback=[{"accelerator": "amd", "image": IMAGE}], configs=configs).results == [None]
    ipu_sandbox.kubectl("apply", "-f", "-", stdin=cli("rbac", "--namespace", namespace).stdout)
    evicted = task(GATED, configs=configs, keep="always").hears("started").fault("evict").hears("started", 2)
    assert evicted.release().results == [42]
    service = task(server(), port=8000, configs=configs)
    assert (ask(service), scale(account(), service.ledger.job, 2).failure, delete(account(), service.ledger.job)) == (
        "one",
        None,
        None,
    )


PLAIN = Readings().model_dump(exclude={"injects_sidecar"})
SWITCHES = {name: value for name, value in PLAIN.items() if not name.endswith("_seconds")}


def test_the_probe_names_each_reading(ipu_sandbox, new_namespace):
    def probe(readings):
        namespace = new_namespace(**readings)
        place = JobRef(conn_id="main", namespace=namespace)
        found = on_cluster(config_of(ipu_sandbox), lambda cluster: Probe(cluster, place, IMAGE, patience=4).run())
        assert names(ipu_sandbox, namespace) == []
        return found

    flipped = {name: not value if isinstance(value, bool) else value[::-1] for name, value in SWITCHES.items()}
    # Not side by side: the probe compares the number of free IPUs before and after a deletion.
    for readings in (SWITCHES | {"finalizer_seconds": 0}, flipped | {"finalizer_seconds": 1}):
        found = probe(readings)
        assert found.pop("finalizer_seconds") >= readings.pop("finalizer_seconds")
        assert {name: found[name] for name in readings} == readings
        assert not found["injects_sidecar"]


def test_the_probe_sees_an_injected_sidecar(ipu_sandbox, new_namespace):
    async def probe(cluster):
        probing = Probe(cluster, JobRef(conn_id="main", namespace=new_namespace(injects_sidecar=True)), IMAGE, 0.1)
        await probing._completion()
        return probing.found

    assert on_cluster(config_of(ipu_sandbox), probe)["injects_sidecar"]


def test_render_asks_the_server(ipu_sandbox, namespace, tmp_path):
    job, env = manifest(), {"AIRFLOW_CONN_KUBERNETES_DEFAULT": ipu_sandbox.connection(namespace)}
    (file := tmp_path / "job.json").write_text(json.dumps(job))
    assert cli("render", file, "--server", **env).returncode == 0
    job["spec"]["workers"]["strategy"] = {"tpye": "Recreate"}
    file.write_text(json.dumps(job))
    assert "strategy.tpye" in cli("render", file, "--server", **env).stderr
    assert names(ipu_sandbox, namespace) == []


def test_a_missing_connection_is_never_another_cluster(ipu_sandbox):
    assert (
        "'pod64' is not defined" in cli("doctor", "--conn-id", "pod64", KUBECONFIG=str(ipu_sandbox.kubeconfig)).stderr
    )


def test_doctor_notices_a_missing_namespace(ipu_sandbox):
    checks = on_cluster(config_of(ipu_sandbox), lambda cluster: examine(cluster, "absent"))
    assert [check.subject for check in checks if check.level == "FAIL"] == ["namespace"]


def test_sandbox_up_kubectl_and_down(tmp_path):
    home, user = (
        tmp_path / "box",
        {"AIRFLOW_HOME": str(tmp_path / "airflow"), "KUBECONFIG": str(tmp_path / "kubeconfig")},
    )
    with Sandbox(home) as sandbox:
        assert (
            "4 of 4 IPUs"
            in cli("sandbox", "up", "--home", home, "--ipus", 4, "--reading", "partition_seconds=0", **user).stdout
        )
        apply(sandbox, "default", manifest("echo one; sleep 1; echo two"))
        wait_for(lambda: "Running" in sandbox.kubectl("get", "pods") or "Completed" in sandbox.kubectl("get", "pods"))
        assert sandbox.kubectl("logs", "-f", "job-worker-0") == "one\ntwo\n"
        wait_for(lambda: "All instances done" in sandbox.kubectl("get", "ipujobs"))
        daemon = psutil.Process(json.loads((home / "sandbox.json").read_text())["pid"])
        family = [daemon, *daemon.children(recursive=True)]
        listening = {
            each.laddr.ip for process in family for each in process.net_connections() if each.status == "LISTEN"
        }
        assert listening == {"127.0.0.1"}
        assert cli("sandbox", "down", "--home", home).returncode == 0
    assert not [process for process in family if process.is_running() and process.status() != "zombie"]
    assert cli("sandbox", "status", "--home", home).returncode == 1
    assert list(tmp_path.iterdir()) == [home]


@pytest.mark.parametrize(
    ("env", "words"), [({"AIRFLOW_IPU_SANDBOX_BIN": "/nowhere"}, "has no etcd"), ({}, "is not a sandbox's folder")]
)
def test_sandbox_refuses_clearly(tmp_path, env, words):
    (tmp_path / "precious").touch()
    assert words in cli("sandbox", "up", "--home", tmp_path, **env).stderr
    assert (tmp_path / "precious").exists()
