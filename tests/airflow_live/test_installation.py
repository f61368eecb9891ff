"""Tasks that each made an id for their Airflow would take one another's jobs for a stranger's, and never free them."""

import subprocess
import sys

import pytest

from airflow_ipu.sandbox.local_airflow import LocalAirflow

LOSE_THE_RACE = """
from airflow_ipu.integration import lookups, settings

made = settings.known_installation()
assert made, "The scheduler made no id"
lookups.add_variable_if_missing(settings.INSTALLATION_VARIABLE, "late", "")
assert settings.known_installation() == made
"""


@pytest.mark.slow
def test_the_scheduler_makes_the_id_before_any_task_and_a_late_rival_cannot_replace_it(tmp_path):
    airflow = LocalAirflow(tmp_path, tmp_path / "no-dags", {"AIRFLOW__CORE__PARALLELISM": "1"})
    airflow.run("airflow", "db", "migrate")
    airflow.run("airflow", "scheduler", "--num-runs", "1", "--skip-serve-logs")
    rival = subprocess.run([sys.executable, "-c", LOSE_THE_RACE], env=airflow.env, capture_output=True, text=True)
    assert rival.returncode == 0, rival.stderr
