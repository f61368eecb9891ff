"""Trials whose loss is their number, and that pass their rungs when they are let."""

from airflow.sdk import DAG, task

from airflow_ipu import IPUTrainingOperator, Prune
from tests.support import IMAGE

JOB = {"namespace": "{{ dag_run.conf.namespace }}", "image": IMAGE, "storage": {"claim": "models"}}

with DAG("trials", default_args=JOB | {"retries": 1}):

    @task.ipu(prune=Prune("loss", first_step=1), env={"GATE": "{{ dag_run.conf.gate }}"})
    def trial(loss):
        import os
        import signal
        import sys
        import time
        from pathlib import Path

        def save(*_):
            Path(os.environ["IPU_CHECKPOINT_DIR"], "saved").touch()
            sys.exit(0)

        signal.signal(signal.SIGTERM, save)
        for step in (1, 3, 4):
            while not Path(f"{os.environ['GATE']}-{loss}-{step}").exists():
                time.sleep(0.1)
            print(f"step {step} loss={loss}", flush=True)
        return loss

    trial.expand(loss=[0, 1, 2])

with DAG("many_trials", default_args=JOB):
    IPUTrainingOperator.partial(task_id="trial", command="true", pool="closed").expand(ipus=[1] * 200)
