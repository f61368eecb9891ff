"""In a process of its own, since the simulation replaces the clock."""

import subprocess
import sys

import pytest

from tests.support import ROOT


def simulate(*arguments):
    command = [sys.executable, "-m", "tests.simulation", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(19664, id="a pod comes and goes while the watch is stalled"),
        pytest.param(53235, id="a frozen worker meets a later try's job under its own job's name"),
        pytest.param(77190, id="a pod is first known from its events"),
        pytest.param(45428, id="a pod is starting when its job is replaced"),
        pytest.param(47497, id="a sidecar outlives a detached job's work"),
        pytest.param(91673, id="an evicted pod was replaced outside the policy"),
        pytest.param(9426, id="a rank succeeds and is removed while nothing watches"),
        pytest.param(11829, id="a job that the queue started is deleted before its task knows its UID"),
        pytest.param(27376, id="a queued task waits for a job that only the reaper can delete"),
    ],
)
def test_a_seed_that_once_found_a_fault(seed):
    done = simulate("--first", seed, "--seeds", 1)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(
    ("row", "wrong"),
    [
        (29, "lie: instance"),
        (31, "a task never ends"),
        (32, "waste: the healthy"),
        (37, "lie: instance"),
        (63, "waste: the healthy"),
    ],
)
def test_an_old_fault_is_found_when_it_is_put_back(row, wrong):
    done = simulate("--put-back", row, "--seeds", 2000, *["--small"] * (row == 29))
    assert (done.returncode, wrong in done.stdout) == (1, True), done.stdout + done.stderr


@pytest.mark.slow
def test_a_seed_tells_the_same_story_each_time():
    first, second = (simulate("--put-back", 37, "--seeds", 2000).stdout for _ in range(2))
    assert (first, "WRONG" in first) == (second, True)


def test_some_seeds_keep_the_promises():
    done = simulate("--seeds", 250)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.slow
def test_every_small_case_keeps_the_promises():
    done = simulate("--small")
    assert done.returncode == 0, done.stdout + done.stderr
