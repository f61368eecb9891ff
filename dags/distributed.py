"""One program as four ranks over two workers, started by poprun from a launcher."""

from airflow.sdk import DAG

from airflow_ipu import IPUTrainingOperator, PopRun, Storage

with DAG("ipu_distributed", doc_md=__doc__):
    IPUTrainingOperator(
        task_id="train",
        image="sandbox.invalid/python",
        code="programs/pi",
        command=["python", "estimate.py"],
        ipus=16,
        workers=2,
        poprun=PopRun(replicas=8, ipus_per_replica=2, instances=4, interface="eth0"),
        storage=Storage(claim="models"),
    )
