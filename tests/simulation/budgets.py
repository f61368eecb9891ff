"""Whether what befell a task's pods was more than the manual says that it survives."""

POLICY_LIMIT = INFRA_RESTARTS = FRUITLESS_STARTS = 3
OWN_FAULTS = ("crash", "disk full", "hang", "hang and chatter")


def leaves_no_evidence(world, run):
    """It finished and was removed, and if nobody saw that, nothing can show it. No lie comes before no waste."""
    scenario = world.scenario
    # With a sidecar the controller never says Completed, and a batch needs its report.
    has_no_witness = scenario.readings.injects_sidecar or scenario.shards
    return run.finished and not run.exists and bool(has_no_witness or "expire the events" in world.faults)


def is_beyond_budgets(world, runs, was_watched):
    struck = [run for run in runs if run.failed_at or run.hung_at]
    own = [
        run
        for run in struck
        if run.fate in OWN_FAULTS or (run.fate == "worker deleted" and not world.scenario.launcher)
    ]
    infra = len(struck) - len(own) + sum(leaves_no_evidence(world, run) for run in runs)
    limit = 0 if world.scenario.policy == "Never" else POLICY_LIMIT
    if world.scenario.policy == "ExitCode" and any(run.fate == "disk full" for run in own):
        return True  # Its exit code is not listed.
    if sum(bool(run.hung_at) for run in own) >= FRUITLESS_STARTS:
        return True
    # A restart whose cause nobody saw is charged to the policy.
    unseen = 0 if was_watched or not own else infra
    return len(own) + unseen > limit or infra > INFRA_RESTARTS
