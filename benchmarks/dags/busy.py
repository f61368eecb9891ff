"""The DAGs of benchmarks/utilisation.py, for a cluster of 16 IPUs."""

from airflow.sdk import DAG, task

from airflow_ipu import IPUTrainingOperator, Storage

JOB = {"image": "sandbox.invalid/python", "deferrable": True}
GATE = 'until [ -e "$GATE" ]; do sleep 0.2; done'
SHARDS, LOAD_SECONDS, SHARD_SECONDS = 96, 5, 5

with DAG("shards", default_args=JOB):

    @task.ipu_batch(ipus=4, instances=4, storage=Storage(claim="models"))
    def score(shards, load_seconds, shard_seconds):
        import time

        time.sleep(load_seconds)
        for shard in shards:
            time.sleep(shard_seconds)
            yield shard

    score(list(range(SHARDS)), LOAD_SECONDS, SHARD_SECONDS)

with DAG("mixed", default_args=JOB, max_active_tasks=64):
    IPUTrainingOperator.partial(task_id="trial", ipu_priority=0, env={"GATE": "{{ dag_run.conf.gate }}"}).expand_kwargs(
        [
            {"ipus": ipus, "command": f"{GATE}; sleep {2 + index % 5}"}
            for index, ipus in enumerate([2, 4, 8, 4, 2, 8] * 4)
        ]
    )

with DAG("urgent", default_args=JOB):
    IPUTrainingOperator(task_id="urgent", ipus=16, ipu_priority=10, command="sleep 3")
