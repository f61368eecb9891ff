"""Whose fault a failed pod is: the built-in failure rules, and matching."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

from airflow_ipu.lifecycle.history import PodRun
from airflow_ipu.lifecycle.patterns import PatternTooSlow, search
from airflow_ipu.lifecycle.records import Failure
from airflow_ipu.spec import delivery
from airflow_ipu.spec.options import FailureRule, is_listed

LINES_SHOWN = 20
MPI_TAG = re.compile(r"\[\d+,\d+\]<std(?:out|err)>: ?")


def _rule(action: str, advice: str, **conditions: Any) -> FailureRule:
    return FailureRule.model_construct(action=action, advice=advice, **conditions)  # type: ignore[arg-type]


DEFAULT_FAILURE_RULES: tuple[FailureRule, ...] = (
    _rule("fail", "Check the image's name.", reasons=["InvalidImageName", "ErrImageNeverPull"]),
    _rule(
        "fail",
        "Check the command against the image.",
        reasons=["StartError"],
        log_pattern=r"executable file not found|no such file or directory|argument list too long",
    ),
    _rule("retry", "The pod ran past its activeDeadlineSeconds.", reasons=["DeadlineExceeded"]),
    _rule("retry", "The pod ran out of host memory. Raise host=Host(memory=...).", reasons=["OOMKilled"]),
    _rule(
        "retry",
        "The pod wrote more to its node's disk than its own limit allows. Raise the limit, or write to storage.",
        reasons=["Evicted"],
        log_pattern=r"ephemeral local storage usage exceeds|exceeded its local ephemeral storage|Usage of EmptyDir vol",
    ),
    _rule("restart", "The pod was stopped from outside.", reasons=["Disrupted", "ContainerStatusUnknown"]),
    _rule(
        "fail",
        "The model does not fit on the IPUs' tiles, so compiling it again cannot help. Lower the micro batch size, "
        "recompute activations, use float16, or pipeline it over more IPUs. profile=True shows what takes memory.",
        log_pattern=r"Out of memory on tile \d+|Cannot fit all variable data onto one or more tiles"
        r"|graph_memory_allocation_error|OutOfMemoryException|Out of memory, the graph profile is available"
        r"|Memory allocation error :",
    ),
    _rule(
        "fail",
        "The program asks for another number of IPUs than the job has. Check ipus.",
        log_pattern=r"No device found on the system with \d+ IPUs|Unsupported number of IPUs requested"
        r"|No device matches the requested configuration",
    ),
    # TensorFlow names a recovery action for application errors too, so these come before the recoverable ones.
    _rule("retry", "Poplar reports an error in the program.", log_pattern=r"application_runtime_error"),
    _rule(
        "retry",
        "Poplar reports a fault that a reset is not known to cure. Tell the cluster's administrator.",
        log_pattern=r"unrecoverable_runtime_error|UnrecoverableError|unknown_runtime_error",
    ),
    _rule(
        "restart",
        "Poplar reports a recoverable hardware fault.",
        log_pattern=r"recoverable_runtime_error|\bRecoverableError|Recovery action required:",
    ),
    _rule(
        "retry",
        "The program could not attach to its IPUs. Check that it does not ask for them twice.",
        log_pattern=r"Failed to acquire (\d+ IPU|device)|(Failed to|Could not) attach to device"
        r"|find an available device",
    ),
)


def diagnose(
    pod: PodRun,
    tail: Sequence[str],
    rules: Sequence[FailureRule],
    *,
    pods_are_cleaned: bool = False,
    pattern_seconds: float = 0.05,
) -> Failure:
    """The first matching rule decides: the user's, then the built-in ones. With none, it is the program's fault."""
    # Where the operator removes ended pods itself, a vanished one may simply have failed.
    disrupted = pod.cut_short or (pod.vanished and not pods_are_cleaned)
    exit_reason = "" if pod.reason in ("Error", "Completed") and disrupted else pod.reason
    reason = (pod.disruption if disrupted else "") or exit_reason or ("Deleted" if disrupted else "Error")
    reasons = {reason, pod.reason, *(["Disrupted"] if disrupted else [])}
    text = MPI_TAG.sub("", "\n".join([*tail, pod.message]))
    rule, warnings = _first_match(rules, pod.exit_code, reasons, text, pattern_seconds)
    if pod.vanished:
        what = "is gone, and nothing tells how it ended"
    elif pod.container == delivery.INIT_CONTAINER and pod.exit_code in delivery.FAILURES and not disrupted:
        what = delivery.FAILURES[pod.exit_code]
    elif pod.exit_code is not None:
        what = f"ended with exit code {pod.exit_code} ({reason})"
    else:
        what = f"was stopped ({reason})" if pod.ended and pod.started_at else f"cannot start ({reason})"
    which = f" (container {pod.blocking_container})" if pod.blocking_container else ""
    detail = f": {pod.message.strip().rstrip('.')[-500:]}" if pod.message.strip() else ""
    return Failure(
        code="job_failed",
        message=" ".join(
            filter(None, (f"Pod {pod.name}{which} {what}{detail}.", rule.advice if rule else "", *warnings))
        ),
        action=rule.action if rule else "retry",
        pod=pod.name,
        exit_code=pod.exit_code,
        reason=reason,
        last_lines=list(tail[-LINES_SHOWN:]),
    )


def _first_match(
    rules: Sequence[FailureRule], exit_code: int | None, reasons: set[str], text: str, seconds: float
) -> tuple[FailureRule | None, list[str]]:
    """The rule, and a warning for each of the user's that had to be skipped."""

    def applies(rule: FailureRule) -> bool:
        has_code = not rule.exit_codes or is_listed(exit_code, rule.exit_codes)
        return has_code and (not rule.reasons or not reasons.isdisjoint(rule.reasons))

    warnings: list[str] = []
    for rule in filter(applies, rules):
        try:
            if rule.log_pattern is None or search(rule.log_pattern, text, seconds) is not None:
                return rule, warnings
        except PatternTooSlow:
            warnings.append(f"Warning: the log_pattern {rule.log_pattern!r:.200} is too slow, so its rule was skipped.")
    built_in = (
        rule for rule in DEFAULT_FAILURE_RULES if applies(rule) and re.search(rule.log_pattern or "", text, re.M)
    )
    return next(built_in, None), warnings
