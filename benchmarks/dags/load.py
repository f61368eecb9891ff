from datetime import timedelta

from airflow.sdk import DAG

from airflow_ipu import IPUTrainingOperator

JOB = {"image": "sandbox.invalid/python", "deferrable": True}

with DAG("chaos", default_args=JOB | {"retries": 20, "retry_delay": timedelta(seconds=1)}, max_active_tasks=128):
    # Exiting 0 on SIGTERM is what makes an eviction look like success.
    work = {
        "command": "trap 'exit 0' TERM; for step in $(seq $LENGTH); do echo step $step; sleep 1 & wait; done",
        # Shorter than some of the outages, and than a triggerer's failover.
        "progress": {"pattern": r"step (?P<step>\d+)", "stall_after": 5, "start_within": 5},
        "infra_restarts": 20,
        "timeouts": {"back_off": 1, "silence": 5},
    }
    IPUTrainingOperator.partial(task_id="deferred", **work).expand(
        env=[{"LENGTH": 10 + index % 30} for index in range(60)]
    )
    IPUTrainingOperator.partial(task_id="gang", accelerator="nvidia", workers=2, **work).expand(
        env=[{"LENGTH": 15 + index} for index in range(15)]
    )
    IPUTrainingOperator.partial(
        task_id="blocking", deferrable=False, max_active_tis_per_dag=4, priority_weight=2, **work
    ).expand(env=[{"LENGTH": 8 + index % 8} for index in range(25)])

with DAG("swarm", default_args=JOB, max_active_tasks=256):
    IPUTrainingOperator.partial(
        task_id="job", ipu_pool="ipus", command="until [ -e {{ dag_run.conf.gate }} ]; do sleep 1; done; sleep $LENGTH"
    ).expand(env=[{"LENGTH": 5 + index % 20} for index in range(250)])

for count in (200, 1000):
    # The pool has no slots, so no worker ever runs these. benchmarks/defer.py defers them.
    with DAG(f"waiting_{count}", default_args=JOB):
        IPUTrainingOperator.partial(task_id="job", command="true", pool="closed").expand(env=[{}] * count)
