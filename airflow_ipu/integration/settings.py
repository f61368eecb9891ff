"""The `[ipu]` section of Airflow's configuration. Its options are described in `provider_info`."""

from __future__ import annotations

import secrets
import time

from airflow_ipu.exceptions import IPUClusterError, IPUSpecError
from airflow_ipu.integration import compat, lookups
from airflow_ipu.provider_info import OPTIONS

DEFAULT_CONNECTION = "kubernetes_default"
INSTALLATION_VARIABLE = "airflow_ipu_installation"
INSTALLATION_DESCRIPTION = "Marks this Airflow's IPU jobs. Do not change it while any are running."


def text(option: str) -> str:
    return (compat.conf.get("ipu", option, fallback=OPTIONS[option]["default"]) or "").strip()


def max_ipus() -> int:
    return compat.conf.getint("ipu", "max_ipus", fallback=int(OPTIONS["max_ipus"]["default"]))


def default_deferrable() -> bool:
    return compat.conf.getboolean("operators", "default_deferrable", fallback=False)


def copy_trigger_logs() -> str:
    if (choice := text("copy_trigger_logs").lower()) not in ("missing", "always", "never"):
        raise IPUSpecError(f"[ipu] copy_trigger_logs must be missing, always or never, not {choice!r}.")
    return choice


def ui_places() -> list[tuple[str, str | None]]:
    """The listed connections, each with its namespace if one is given."""
    entries = (entry.strip().partition(":") for entry in text("ui_connections").split(",") if entry.strip())
    return list(dict.fromkeys((conn_id.strip(), namespace.strip() or None) for conn_id, _, namespace in entries))


def known_installation() -> str | None:
    return text("installation") or lookups.get_variable(INSTALLATION_VARIABLE)


def make_installation_if_missing() -> None:
    """Called before any task runs, since tasks that race to make the id can each be left with their own."""
    if not (compat.has_teams() or known_installation()):
        lookups.add_variable_if_missing(INSTALLATION_VARIABLE, secrets.token_hex(8), INSTALLATION_DESCRIPTION)


def installation() -> str:
    """What tells this Airflow's jobs from another's in the same namespace."""
    if known := text("installation") or lookups.get_variable_for_certain(INSTALLATION_VARIABLE):
        return known
    if compat.has_teams():
        # One team cannot read another's Variable, but would overwrite it.
        raise IPUSpecError(
            "Airflow runs with several teams, so set [ipu] installation, to one value on every component. "
            f"If the Variable {INSTALLATION_VARIABLE} exists, use its value."
        )
    # No scheduler has made it, as in `dag.test()`.
    lookups.set_variable(INSTALLATION_VARIABLE, secrets.token_hex(8), INSTALLATION_DESCRIPTION)
    # A task has no compare-and-set. Those that write within this pause all take the value written last.
    time.sleep(3)
    if known := lookups.get_variable_for_certain(INSTALLATION_VARIABLE):
        return known
    raise IPUClusterError(f"The Variable {INSTALLATION_VARIABLE} cannot be read back. Set [ipu] installation.")
