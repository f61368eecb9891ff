"""The shards of busy.py as mapped KubernetesPodOperator tasks, four at a time, each standing for four IPUs."""

from airflow.providers.cncf.kubernetes.operators.pod import KubernetesPodOperator
from airflow.sdk import DAG

with DAG("stock", max_active_tasks=4):
    KubernetesPodOperator.partial(
        task_id="score", image="sandbox.invalid/python", namespace="default", cmds=["sh", "-c", "sleep 5; sleep 5"]
    ).expand(env_vars=[{"SHARD": str(shard)} for shard in range(96)])
