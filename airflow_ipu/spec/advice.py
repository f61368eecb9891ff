"""Warnings about a workload that is valid, but is unlikely to do what was meant."""

from __future__ import annotations

import re
from collections.abc import Iterator

from airflow_ipu.spec.shell import ShellCommand, hides_failures
from airflow_ipu.spec.workload import Workload

HIDDEN_FAILURES = (
    "The command has several lines and no `set -e`, so the task succeeds if its last line does, "
    "even after an earlier one has crashed. Start it with `set -e`."
)
# Not `${NAME:-default}`, whose writer knows that the variable may be missing.
_FOLDER_VARIABLE = re.compile(r"\$\{?(IPU_(?:CHECKPOINT|LOG)_DIR)\b(?!:?-)")


def warnings_for(workload: Workload) -> Iterator[str]:
    if hides_failures(workload.command):
        yield HIDDEN_FAILURES
    if isinstance(workload.command, ShellCommand) and not workload.storage:
        for name in _FOLDER_VARIABLE.findall(workload.command[-1]):
            if name not in workload.env and name not in workload.env_sources:
                yield f"The command uses ${name}, which the job gets only with storage=Storage(claim=...)."
