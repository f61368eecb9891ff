"""Tasks whose pages must say only what is so."""

from airflow.sdk import DAG

from airflow_ipu import IPUInferenceOperator, IPUJobSensor, IPUServeOperator, IPUTrainingOperator
from tests.support import GATED, IMAGE

JOB = {"namespace": "{{ dag_run.conf.namespace }}", "image": IMAGE, "env": {"GATE": "{{ dag_run.conf.gate }}"}}
REPORT = """echo '::ipu-progress::{"tokens": 2500000}'; python -c 'print("::ipu-result::\\"" + "x" * 30000 + "\\"")'"""

with DAG("pages", default_args=JOB | {"deferrable": False}):
    IPUTrainingOperator(task_id="job", command=f'seq -f "Step %g/1000 loss=2500000" 10; {GATED}')
    IPUTrainingOperator(task_id="once", command=REPORT)
    IPUTrainingOperator(task_id="fails", command="seq 50; echo out of luck; exit 3", restart_policy="Never")
    shards = {"shards": 12, "max_failed_shards": 2, "shard_retries": 0, "storage": {"claim": "models"}}
    IPUInferenceOperator(task_id="shards", command="[ $IPU_SHARD != 7 ] || exit 9", **shards)
    submit = IPUTrainingOperator(task_id="submit", command="echo 5 > $IPU_RESULT_FILE", wait=False)
    IPUJobSensor(task_id="follow", job=submit.output)

with DAG("secret_service", default_args=JOB | {"deferrable": False}):
    IPUServeOperator(task_id="job", name="hush", command="python -m http.server 8000", port=8000)
