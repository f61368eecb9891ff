"""After a job has failed: submit another, and at whose cost, or conclude."""

from __future__ import annotations

from typing import Literal

from airflow_ipu.lifecycle.ledger import Ledger
from airflow_ipu.lifecycle.plan import Plan, Purpose
from airflow_ipu.lifecycle.records import Failure

MAX_BACK_OFF = 300
FRUITLESS_STARTS = 3

Sequel = Literal["conclude", "policy", "infrastructure", "queue", "fallback"]


def back_off(first: float, times: int) -> float:
    return min(first * 2 ** min(times, 16), max(MAX_BACK_OFF, first))


def judged(failure: Failure | None, ledger: Ledger, plan: Plan) -> Failure | None:
    """The failure, made final if the task has run out of time, or keeps hanging without getting any further."""
    if failure is None or failure.is_final or failure.code not in ("job_failed", "hung"):
        return failure
    totals, limit = ledger.totals, plan.options.timeouts.run
    if limit and totals.on_devices >= limit and plan.purpose is Purpose.FINISH:
        message = f"{failure.message} The task has had its {limit:g} s on the devices (timeouts.run)."
        return failure.model_copy(update={"code": "run_timeout", "action": "fail", "message": message})
    counts_steps = plan.options.progress is not None or totals.metrics.best_step is not None
    if failure.code == "hung" and counts_steps and totals.starts_without_progress >= FRUITLESS_STARTS:
        message = f"{failure.message} It has started {FRUITLESS_STARTS} times without reaching a new step."
        return failure.model_copy(update={"action": "fail", "message": message})
    return failure


def sequel_to(failure: Failure | None, ledger: Ledger, plan: Plan) -> Sequel:
    if failure is None or not plan.choices:
        return "conclude"
    if failure.code in ("partition_timeout", "never_fits", "controller_timeout"):
        return "fallback" if ledger.choice + 1 < len(plan.choices) else "conclude"
    if failure.code == "turned_away":
        return "queue"
    if failure.code not in ("job_failed", "hung") or failure.is_final:
        return "conclude"
    if failure.action == "restart" and ledger.infra_restarts < plan.options.infra_restarts:
        return "infrastructure"
    # A job that we stop ourselves has no exit code for the policy to go by.
    if (failure.is_our_stop or plan.policy.covers(failure.exit_code)) and ledger.restarts_left(plan.policy):
        return "policy"
    return "conclude"
