"""A task that is run again from a terminal, with a past run's inputs."""

from airflow.sdk import DAG, task

from airflow_ipu import IPUTrainingOperator
from tests.support import IMAGE, ROOT

with DAG("like", params={"lr": 0.1}):

    @task
    def prepare(rows):
        return {"rows": rows}

    first = prepare.override(task_id="first")(3)
    prepare.expand(rows=[3, 4]) >> IPUTrainingOperator(
        task_id="job",
        namespace="{{ dag_run.conf.namespace }}",
        image=IMAGE,
        code=ROOT / "dags/programs/pi",
        storage={"claim": "models"},
        ipus=2,
        labels={"team": "vision"},
        timeouts={"shutdown": 50},
        env={"ROWS": first, "KEY": "{{ var.value.db_password }}"},
        command="echo lr {{ params.lr }} on {{ dag_run.run_after.date() }} "
        "{{ ti.xcom_pull('prepare', map_indexes=1) }}",
    )
