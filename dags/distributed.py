"""One program as four ranks over two workers, started by poprun from a launcher."""

from pathlib import Path

from airflow.sdk import DAG

from airflow_ipu import IPUTrainingOperator, PopRun, Storage

with DAG("ipu_distributed", doc_md=__doc__):
    IPUTrainingOperator(
        task_id="train",
        image="sandbox.invalid/python",
        command=["python", "-c", (Path(__file__).parent / "programs/estimate_pi.py").read_text()],
        ipus=16,
        workers=2,
        poprun=PopRun(replicas=8, ipus_per_replica=2, instances=4, interface="eth0"),
        storage=Storage(claim="models"),
        deferrable=True,
    )
