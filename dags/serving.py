"""Trains a model, serves it, asks it a question, scales it, and takes it down."""

from datetime import timedelta
from urllib.request import urlopen

from airflow.sdk import DAG, task

from airflow_ipu import IPUDeleteOperator, IPUScaleOperator, IPUServeOperator, IPUTrainingOperator, Storage

JOB = {
    "image": "sandbox.invalid/python",
    "code": "programs/digits",
    "storage": Storage(claim="models"),
}

with DAG("ipu_serving", default_args=JOB, doc_md=__doc__):
    train = IPUTrainingOperator(task_id="train", ipus=4, command="python train.py")
    serve = IPUServeOperator(
        task_id="serve",
        command="python serve.py",
        env={"MODEL": train.output["checkpoint_dir"]},
        port=8000,
        # Airflow skips teardowns when a DAG run times out; the reaper then ends the service.
        max_lifetime=timedelta(hours=1),
    )

    @task
    def ask(url):
        with urlopen(f"{url}/1110000") as reply:
            return int(reply.read())

    scale = IPUScaleOperator(task_id="scale", job=serve.output, instances=3)
    stop = IPUDeleteOperator(task_id="stop", job=serve.output)

    ask(serve.output["url"]) >> scale >> stop.as_teardown(setups=serve)
