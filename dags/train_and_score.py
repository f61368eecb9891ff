"""Trains a model that crashes once and hangs once, resuming from its checkpoint each time, then scores it in shards."""

from airflow.sdk import DAG, task

from airflow_ipu import IPUTrainingOperator, Progress, RestartPolicy, Storage

JOB = {
    "ipu_priority": 10,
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

    @task.ipu_batch(instances=2)
    def score(shards, checkpoint):
        from model import accuracy, load

        weights = load(checkpoint)["weights"]  # Once for each instance.
        for seed in shards:
            yield accuracy(weights, seed)

    @task
    def report(accuracies):
        return sum(accuracies) / len(accuracies)

    report(score(list(range(100, 112)), train.output["checkpoint_dir"]))
