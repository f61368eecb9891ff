from airflow.sdk import DAG

from airflow_ipu import IPUInferenceOperator, IPUJobSensor, IPUTrainingOperator, Storage
from tests.support import IMAGE

JOB = {"image": IMAGE, "namespace": "training", "env": {"GATE": "{{ dag_run.conf.get('gate') }}"}}
# Each of two attempts prints 300 lines, and the first then crashes.
TRAIN = """
attempt=$(ls $IPU_CHECKPOINT_DIR | wc -l); touch $IPU_CHECKPOINT_DIR/$attempt
seq -f "line $attempt %g" 300; until [ -e "$GATE" ]; do sleep 0.1; done
[ $attempt = 1 ] && echo 42 > $IPU_RESULT_FILE
"""
COUNT = 'n=0; until [ -e "$GATE" ]; do n=$((n + 1)); echo tick $n; sleep 0.1; done; echo $n > $IPU_RESULT_FILE'

with DAG("main", default_args=JOB):
    IPUTrainingOperator(task_id="job", command=TRAIN, ipus=16, storage=Storage(claim="models"))

with DAG("evicted", default_args=JOB):
    IPUTrainingOperator(task_id="job", command=TRAIN, storage=Storage(claim="models"), restart_policy="Never")

for name in ("gated", "other"):
    with DAG(name, default_args=JOB):
        IPUTrainingOperator(task_id="job", command=COUNT)

with DAG("blocking", default_args=JOB):
    IPUTrainingOperator(task_id="job", command=COUNT, deferrable=False)

with DAG("workers_own_connection", default_args=JOB):
    IPUTrainingOperator(task_id="job", command="echo 42 > $IPU_RESULT_FILE", kubernetes_conn_id="workers_own")

with DAG("sensed", default_args=JOB):
    IPUJobSensor(
        task_id="job", job=IPUTrainingOperator(task_id="submit", command="seq -f 'line %g' 300", wait=False).output
    )

with DAG("flood", default_args=JOB):
    IPUTrainingOperator(task_id="job", command="seq -f 'line %094g' 60000")

with DAG("large_results", default_args=JOB):
    code = "import os; print('::ipu-result::\"' + os.urandom(2**19 - 1).hex() + '\"')"
    IPUInferenceOperator(task_id="job", command=["python", "-c", code], instances=16)
