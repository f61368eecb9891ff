"""The real Accelerate, Trainer and Lightning. `make trainers` installs them and runs this."""

import os

import pytest

from tests.cluster.harness import Task
from tests.support import ROOT


@pytest.fixture
def train(ipu_sandbox, namespace, tmp_path):
    env = {"PATH": f"{os.environ['IPU_TRAINERS']}:/usr/bin:/bin", "PYTHONPATH": "", "HF_HUB_OFFLINE": 1}
    env |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1}
    given = {"env": env, "accelerator": "cpu", "storage": {"claim": "models"}, "code": ROOT / "tests/trainers"}
    return lambda command, **more: Task(ipu_sandbox, namespace, tmp_path, command, **given, **more).start()


@pytest.mark.parametrize(
    "command",
    [
        "python with_accelerate.py",
        "accelerate launch with_accelerate.py",
        "python with_trainer.py",
        "torchrun with_trainer.py",
        "python with_lightning.py",
    ],
)
def test_89_two_workers_train_one_model_lose_a_rank_and_resume(train, command):
    job = train(command, workers=2)
    [result] = job.results
    first, second = result["weights"]
    assert (first, result["first_step"], job.ledger.restarts) == (second, 20, 1)
    assert any(line.startswith("Pod ") and "RuntimeError: the rank is lost" in line for line in job.lines), job.lines
