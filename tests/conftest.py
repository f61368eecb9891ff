import atexit
import os
import secrets
import shutil
import tempfile

import pytest

from tests.support import CRD, FAST, ROOT

# Before anything imports Airflow, which would otherwise write to the user's own home.
os.environ["AIRFLOW_HOME"] = tempfile.mkdtemp(prefix="airflow-ipu-tests-")
atexit.register(shutil.rmtree, os.environ["AIRFLOW_HOME"], ignore_errors=True)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, (str(ROOT / "tests/site"), os.environ.get("PYTHONPATH"))))

pytest_plugins = ["airflow_ipu.testing"]

# With the rest, these make five groups. Each has a worker and a sandbox of its own, and spends much time waiting.
GROUPS = {
    "interruptions": ["test_interruptions", "test_accelerators", "test_operators"],
    "airflow_faults": ["test_airflow_faults", "test_own_code", "test_watchdog", "test_queue"],
    "airflow_live": ["airflow_live"],
    "jobs": [
        "test_job_faults",
        "test_readings",
        "test_instances",
        "test_takeover",
        "test_serving",
        "test_output",
        "test_cli.py",
    ],
}


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        group = next((group for group, parts in GROUPS.items() if any(part in item.nodeid for part in parts)), "rest")
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(group))


@pytest.fixture(scope="session")
def ipu_sandbox_options():
    return {"crd": CRD if CRD.exists() else None}


@pytest.fixture(scope="session")
def new_namespace(ipu_sandbox):
    def make(**readings):
        name = f"test-{secrets.token_hex(4)}"
        ipu_sandbox.kubectl("create", "namespace", name)
        ipu_sandbox.configure(name, **FAST | readings)
        return name

    return make


@pytest.fixture
def namespace(new_namespace, ipu_sandbox):
    yield (name := new_namespace())
    ipu_sandbox.heal()
    ipu_sandbox.configure(name, finalizer_seconds=0, answer_seconds=0)
    ipu_sandbox.kubectl("delete", "ipujobs", "--all", "-n", name)
