"""What the provider does when one of Airflow's components starts."""

from __future__ import annotations

from airflow.listeners import hookimpl

from airflow_ipu.integration import compat


@hookimpl
def on_starting(component: object) -> None:
    """The scheduler, the triggerer and the DAG processor reach the database. A task does not."""
    if not compat.in_task_or_trigger():
        from airflow_ipu.integration import settings

        settings.make_installation_if_missing()
