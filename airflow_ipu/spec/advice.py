"""Warnings about a workload that is valid, but is unlikely to do what was meant."""

from __future__ import annotations

import re
from collections.abc import Iterator

from airflow_ipu.spec.shell import ShellCommand
from airflow_ipu.spec.workload import Workload

# Not `${NAME:-default}`, whose writer knows that the variable may be missing.
_FOLDER_VARIABLE = re.compile(r"\$\{?(IPU_(?:CHECKPOINT|LOG)_DIR)\b(?!:?-)")


def warnings_for(workload: Workload) -> Iterator[str]:
    if isinstance(workload.command, ShellCommand) and not workload.storage:
        for name in _FOLDER_VARIABLE.findall(workload.command[-1]):
            if name not in workload.env and name not in workload.env_sources:
                yield f"The command uses ${name}, which the job gets only with storage=Storage(claim=...)."
