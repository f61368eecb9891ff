"""Plays scenarios of the simulation. A scenario that fails prints its story."""

import argparse
import multiprocessing
import os
import sys

from tests.simulation import scenario
from tests.simulation.old_faults import OLD_FAULTS
from tests.simulation.world import simulating

BATCH = 250


def story_of(world):
    lines = [f"{at:9.3f}  {text}" for at, text in world.story]
    return "\n".join([repr(world.scenario), *lines[:300], *world.audit.wrongs])


def failures(scenarios):
    with simulating() as play:
        worlds = (play(scenario.drawn(each) if isinstance(each, int) else each) for each in scenarios)
        return [(world.scenario.seed, world.audit.wrongs[0], story_of(world)) for world in worlds if world.audit.wrongs]


def small_cases():
    with simulating() as play:
        faults = list(scenario.every_fault_at_every_step(lambda plain: play(plain).steps))
    restarts = [*scenario.every_reading_of_every_fate(), *scenario.every_slow_restart()]
    return [*scenario.every_fate_of_two_instances(), *restarts, *faults]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=0)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--small", action="store_true", help="play the enumerated cases")
    parser.add_argument("--put-back", type=int, choices=OLD_FAULTS, help="stop at the first failure")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    asked = parser.parse_args()
    cases = [*(small_cases() if asked.small else ()), *range(asked.first, asked.first + asked.seeds)]
    size, failed, played = 10 if asked.put_back else BATCH, [], 0
    if asked.put_back:
        OLD_FAULTS[asked.put_back]()
    batches = [cases[start : start + size] for start in range(0, len(cases), size)]
    with multiprocessing.get_context("fork").Pool(asked.processes, maxtasksperchild=20) as pool:
        for batch, found in zip(batches, pool.imap(failures, batches), strict=False):
            for seed, wrong, story in found:
                print(f"Seed {seed}: {wrong.splitlines()[-1]}" if failed else story, flush=True)
                failed.append(seed)
            played += len(batch)
            if failed and asked.put_back:
                break
    print(f"{played - len(failed)} of {played} scenarios kept every promise")
    return bool(failed)


if __name__ == "__main__":
    if os.environ.get("PYTHONHASHSEED") != "0":  # The order of a set is part of a seed's story.
        os.execve(sys.executable, sys.orig_argv, os.environ | {"PYTHONHASHSEED": "0"})
    sys.exit(main())
