"""Tasks that set only what their test says. A run's conf gives its namespace, and the file that its job waits for."""

from datetime import UTC, datetime, timedelta

from airflow.providers.standard.sensors.date_time import DateTimeSensorAsync
from airflow.sdk import DAG

from airflow_ipu import IPUDeleteOperator, IPUScaleOperator, IPUServeOperator, IPUTrainingOperator
from tests.support import GATED, IMAGE

JOB = {"namespace": "{{ dag_run.conf.namespace }}", "image": IMAGE, "env": {"GATE": "{{ dag_run.conf.gate }}"}}
SERVER = {"command": "python -m http.server 8000", "port": 8000}
ARGUMENTS = {
    "plain": {},
    "blocking": {"deferrable": False},
    "blocking_with_a_retry": {"deferrable": False, "retries": 1, "retry_delay": timedelta(seconds=1)},
    "pooled": {"pool": "mine"},
    "whole_cluster": {"ipus": 64, "ipu_priority": 1, "command": "true"},
    "by_plugin": {"kubernetes_conn_id": "by_plugin"},
    "triggerers_file": {"kubernetes_conn_id": "relative"},
}

for name, arguments in ARGUMENTS.items():
    with DAG(name, default_args=JOB):
        IPUTrainingOperator(task_id="job", **{"command": GATED} | arguments)

for name in ("service", "counted_service"):
    with DAG(name, default_args=JOB):
        IPUServeOperator(task_id="job", **SERVER)

with DAG("short_lived_service", default_args=JOB):
    IPUServeOperator(task_id="job", max_lifetime=1, **SERVER)

with DAG("timed_out", default_args=JOB, dagrun_timeout=timedelta(hours=1)):
    serve = IPUServeOperator(task_id="job", **SERVER)
    scale = IPUScaleOperator(task_id="scale", job=serve.output, instances=1)
    never = DateTimeSensorAsync(task_id="never", target_time=datetime(2999, 1, 1, tzinfo=UTC))
    scale >> never >> IPUDeleteOperator(task_id="stop", job=scale.output).as_teardown(setups=serve)

with DAG("stock_sensor"):
    DateTimeSensorAsync(task_id="job", target_time=datetime(2020, 1, 1, tzinfo=UTC), end_from_trigger=True)
