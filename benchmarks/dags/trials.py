"""A sweep of the digits example over 27 learning rates, in a fixed random order, with and without pruning."""

import random
from pathlib import Path

from airflow.sdk import DAG

import airflow_ipu
from airflow_ipu import IPUTrainingOperator, Prune

RATES = [10 ** (-5 + index / 4) for index in range(27)]
random.Random(0).shuffle(RATES)
JOB = {
    "image": "sandbox.invalid/python",
    "code": Path(airflow_ipu.__file__).parents[1] / "dags/programs/digits",
    "command": "python train.py",
    "storage": {"claim": "models"},
    "ipu_priority": 0,
}

for name, prune in {"unpruned": None, "pruned": Prune("loss", first_step=10)}.items():
    with DAG(name, default_args=JOB):
        IPUTrainingOperator.partial(task_id="trial", prune=prune).expand(
            env=[{"RATE": rate, "EPOCHS": 26, "STEP_SECONDS": 0.1} for rate in RATES]
        )
