"""Puts a DAG run's task instances straight into the state `deferred`, each waiting on the job of its number.

    python -m benchmarks.defer RUN_ID ours|pod NAMESPACE quiet|logs

A worker takes seconds for each task, and only the triggerer is being measured.
"""

import sys
import time
from datetime import UTC, datetime

from airflow.models import TaskInstance, Trigger
from airflow.providers.cncf.kubernetes.triggers.pod import KubernetesPodTrigger
from airflow.utils.session import create_session
from sqlalchemy import delete, select, update

from airflow_ipu.lifecycle.records.outcome import JobRef
from airflow_ipu.lifecycle.records.waits import JobFinished
from airflow_ipu.triggers import IPUTrigger

run_id, kind, namespace, output = sys.argv[1:]


def trigger_for(name):
    if kind.startswith("ours"):
        job = JobRef(conn_id="kubernetes_default", namespace=namespace, name=name)
        wait = JobFinished(job=job, since=time.time(), logs="show" if output == "logs" else "off")
        return IPUTrigger(wait.to_json(), has_connection=True)
    return KubernetesPodTrigger(
        pod_name=f"{name}-worker-0",
        pod_namespace=namespace,
        trigger_start_time=datetime.now(UTC),
        base_container_name="main",
        kubernetes_conn_id="kubernetes_default",
        get_logs=output == "logs",
        logging_interval=10 if output == "logs" else None,
    )


with create_session() as session:
    session.execute(
        update(TaskInstance).where(TaskInstance.trigger_id.is_not(None)).values(trigger_id=None, state="failed")
    )
    session.execute(delete(Trigger))
    for ti in session.scalars(select(TaskInstance).where(TaskInstance.run_id == run_id)).unique().all():
        session.add(trigger := Trigger.from_object(trigger_for(f"job-{ti.map_index}")))
        session.flush()
        ti.state, ti.trigger_id, ti.try_number, ti.next_method = "deferred", trigger.id, 1, "execute_complete"
