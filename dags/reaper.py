"""Deletes jobs whose task ended while nothing was watching, and services past their max_lifetime."""

from datetime import datetime, timedelta

from airflow.sdk import DAG

from airflow_ipu import IPUReapOperator

with DAG(
    "ipu_reaper",
    schedule=timedelta(minutes=5),
    start_date=datetime(2025, 1, 1),
    catchup=False,
    max_active_runs=1,
    doc_md=__doc__,
):
    # One task for each connection and namespace that runs jobs.
    IPUReapOperator(task_id="reap")
