"""Real PyTorch, started by torchrun with no flags. It is not collected by default, since it installs PyTorch."""

from airflow_ipu.sandbox.binaries import installed
from tests.cluster.harness import Task
from tests.support import ROOT


def test_68_ddp_loses_a_rank_and_ends_with_the_same_weights(ipu_sandbox, namespace, tmp_path):
    programs = installed("pytorch", ["pytorch-cpu", "python 3.11.*", "numpy"])

    def train(**env):
        env |= {"PATH": f"{programs}:/usr/bin:/bin", "PYTHONPATH": "", "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": 1}
        arguments = {"accelerator": "cpu", "workers": 2, "code": ROOT / "tests/ddp", "storage": {"claim": "models"}}
        progress = {"pattern": r"step (?P<step>\d+) loss (?P<loss>\S+)"}
        return Task(
            ipu_sandbox, namespace, tmp_path, "torchrun train.py", env=env, progress=progress, **arguments
        ).start()

    disturbed = train(DIE_AT_STEP=25)
    (weights, world_size), lines = disturbed.results[0], disturbed.lines
    assert (world_size, disturbed.ledger.restarts, sum("resuming after step 20" in line for line in lines)) == (2, 1, 2)
    blamed = [line.split()[1] for line in lines if line.startswith("Pod ") and " ended with " in line]
    assert blamed[-1].split("-")[-2] == "1", lines
    assert train().results == [[weights, 2]]
