"""Finds etcd, kube-apiserver and kubectl, installing them from conda-forge on first use."""

from __future__ import annotations

import asyncio
import fcntl
import os
import subprocess
import sys
from pathlib import Path

BIN_VARIABLE = "AIRFLOW_IPU_SANDBOX_BIN"
PACKAGES = ["kubernetes-server 1.34.*", "kubernetes-client 1.34.*", "etcd"]
INSTEAD = (
    f"Instead, put etcd and kube-apiserver in a folder and set {BIN_VARIABLE} to it; "
    "or run `airflow-ipu sandbox controller` against a kind or k3s cluster."
)


class SandboxError(Exception):
    """The sandbox cannot start, or cannot do what was asked."""


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "airflow-ipu"


def bin_folder() -> Path:
    if given := os.environ.get(BIN_VARIABLE):
        if missing := [name for name in ("etcd", "kube-apiserver") if not os.access(Path(given, name), os.X_OK)]:
            raise SandboxError(f"{BIN_VARIABLE} is {given}, which has no {' or '.join(missing)}.")
        return Path(given).resolve()
    prefix = cache_folder() / "kubernetes"
    prefix.mkdir(parents=True, exist_ok=True)
    with (cache_folder() / "install.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (prefix / "installed").exists():
            print("Installing etcd and Kubernetes from conda-forge, once", file=sys.stderr)
            # In a process of its own, because the installer's threads do not survive a fork or a quick exit.
            done = subprocess.run([sys.executable, "-m", __name__, prefix], stdout=subprocess.PIPE, text=True)
            if done.returncode:
                raise SandboxError(f"Cannot install the sandbox's programs: {done.stdout.strip()}\n{INSTEAD}")
            (prefix / "installed").touch()
    return prefix / "bin"


async def _install(prefix: str) -> None:
    try:
        import rattler
    except ImportError:
        raise SandboxError("py-rattler is missing; install airflow-ipu with its [sandbox] extra.") from None
    records = await rattler.solve(["conda-forge"], PACKAGES, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, target_prefix=prefix, show_progress=True)


if __name__ == "__main__":
    try:
        asyncio.run(_install(sys.argv[1]))
    except Exception as error:
        print(error, flush=True)
        os._exit(1)
    os._exit(0)
