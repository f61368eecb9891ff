"""Trains with three learning rates, behind any more urgent work, then scores the models and picks the best."""

from airflow.sdk import DAG, task

from airflow_ipu import IPUInferenceOperator, IPUTrainingOperator, Storage

JOB = {
    "ipu_priority": 0,
    "image": "sandbox.invalid/python",
    "code": "programs/digits",
    "storage": Storage(claim="models"),
}

with DAG("ipu_sweep", default_args=JOB, doc_md=__doc__):
    train = IPUTrainingOperator.partial(task_id="train", ipus=4, command="python train.py").expand(
        env=[{"RATE": rate} for rate in (0.00001, 0.05, 20)]
    )

    @task
    def models(runs):
        return [run["checkpoint_dir"] for run in runs]

    score = IPUInferenceOperator(task_id="score", command="python score.py", shards=models(train.output), instances=2)

    @task
    def best(scores):
        return max(scores, key=lambda each: each["accuracy"])

    best(score.output["result"])
