"""What git knows of a folder of code. Where there is no repository, or no git, it knows nothing."""

from __future__ import annotations

import os
import re
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from airflow_ipu.spec import in_pod

GIT_SECONDS = 60
SUBMODULE_MODE = "160000"
LFS_POINTER = b"version https://git-lfs.github.com/spec/"
LONGEST_LFS_POINTER = 1024
# A DAGs folder often belongs to another user. Its repository is trusted with no program to run.
_SETTINGS = {"safe.directory": "*", "core.fsmonitor": "false"}


@dataclass
class Tracked:
    # The files, and each folder that holds one.
    paths: set[Path] = field(default_factory=set)
    submodules: set[Path] = field(default_factory=set)


def tracked_in(folder: Path) -> Tracked:
    tracked = Tracked()
    for line in _output_of("git ls-files -z --stage", folder).split("\0")[:-1]:
        path = folder / line.partition("\t")[2]
        if line.startswith(SUBMODULE_MODE):
            tracked.submodules.add(path)
        while path != folder and path not in tracked.paths:
            tracked.paths.add(path)
            path = path.parent
    if (listed := folder / ".gitmodules").is_file():
        names = re.findall(r"^\s*path\s*=\s*(.*\S)", listed.read_text("utf-8", "surrogateescape"), re.M)
        tracked.submodules |= {folder / name for name in names}
    return tracked


def version_file(folder: Path) -> bytes:
    """Empty unless the project takes its version from git."""
    return os.fsencode(_output_of(in_pod.text_of("describe_commit.sh") + "describe_commit", folder))


def is_lfs_pointer(file: Path, size: int) -> bool:
    return len(LFS_POINTER) < size < LONGEST_LFS_POINTER and file.read_bytes().startswith(LFS_POINTER)


def _output_of(script: str, folder: Path) -> str:
    env = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    env["GIT_CONFIG_COUNT"] = str(len(_SETTINGS))
    for number, (key, value) in enumerate(_SETTINGS.items()):
        env |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
    ran = subprocess.run(["/bin/sh", "-c", script], cwd=folder, env=env, capture_output=True, timeout=GIT_SECONDS)
    return os.fsdecode(ran.stdout)
