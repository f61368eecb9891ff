"""Trains a model, and serves it only if it is better than the one in service, and passes its check."""

from urllib.request import urlopen

from airflow.sdk import DAG, Variable, task

from airflow_ipu import IPUServeOperator, IPUTrainingOperator, Storage

JOB = {"image": "sandbox.invalid/python", "code": "programs/digits", "storage": Storage(claim="models")}
IN_SERVICE = "digits_accuracy"


def knows_a_seven(url: str) -> bool:
    with urlopen(f"{url}/1110000", timeout=10) as reply:
        return reply.read() == b"7"


with DAG("ipu_promote", default_args=JOB, params={"rate": 0.05}, doc_md=__doc__):
    train = IPUTrainingOperator(task_id="train", ipus=4, command="python train.py", env={"RATE": "{{ params.rate }}"})

    @task.ipu
    def evaluate(checkpoint):
        from model import accuracy, load

        return accuracy(load(checkpoint)["weights"], seed=100)

    @task.short_circuit
    def is_better(accuracy):
        return accuracy > float(Variable.get(IN_SERVICE, 0))

    @task
    def remember(accuracy):
        Variable.set(IN_SERVICE, str(accuracy))

    serve = IPUServeOperator(
        task_id="serve",
        name="digits",
        command="python serve.py",
        env={"MODEL": train.output["checkpoint_dir"]},
        port=8001,
        instances=2,
        check=knows_a_seven,
        max_surge=1,
        max_lifetime=3600,
    )
    score = evaluate(train.output["checkpoint_dir"])
    is_better(score) >> serve >> remember(score)
