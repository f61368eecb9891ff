"""Trains a model that crashes once and hangs once, resuming from its checkpoint each time, then scores it in shards."""

from airflow.sdk import DAG, task

from airflow_ipu import IPUInferenceOperator, IPUTrainingOperator, Progress, RestartPolicy, Storage

JOB = {
    "deferrable": True,
    "image": "sandbox.invalid/python",
    "code": "programs/digits",
    "storage": Storage(claim="models"),
}

with DAG("ipu_train_and_score", default_args=JOB, doc_md=__doc__):
    train = IPUTrainingOperator(
        task_id="train",
        ipus=16,
        command="python train.py",
        env={"CRASH_AFTER_EPOCH": 3, "HANG_AT_STEP": 46, "STEP_SECONDS": 0.15},
        progress=Progress(pattern=r"step (?P<step>\d+) loss (?P<loss>\S+)", total=60, stall_after=10),
        labels={"team": "vision"},
        restart_policy=RestartPolicy(type="OnFailure", back_off_limit=3),
    )
    model = "{{ ti.xcom_pull('train', key='checkpoint_dir') }}"
    score = IPUInferenceOperator.partial(task_id="score", ipus=1, env={"MODEL": model}).expand(
        command=[f"python score.py {shard}" for shard in range(3)]
    )

    @task
    def report(scores):
        return sum(each["result"][0]["accuracy"] for each in scores) / len(scores)

    train >> score
    report(score.output)
