"""Apart from scenes.py, which version 1.0 must be able to import."""

from airflow.sdk import DAG

from airflow_ipu import IPUTrainingOperator
from tests.support import IMAGE

with DAG("queued_deferred"):
    IPUTrainingOperator(
        task_id="job",
        deferrable=True,
        namespace="{{ dag_run.conf.namespace }}",
        image=IMAGE,
        command="true",
        ipus=64,
        ipu_priority=7,
    )

with DAG("together", default_args={"deferrable": False, "namespace": "{{ dag_run.conf.namespace }}", "image": IMAGE}):
    IPUTrainingOperator.partial(task_id="job").expand(command=["true"] * 4)
