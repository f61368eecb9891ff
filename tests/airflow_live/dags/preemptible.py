"""Apart from queued.py, which version 1.1 must be able to import."""

from airflow.sdk import DAG

from airflow_ipu import IPUTrainingOperator
from tests.support import IMAGE

with DAG("preemption", default_args={"namespace": "{{ dag_run.conf.namespace }}", "image": IMAGE}):
    SAVES = """cd $IPU_CHECKPOINT_DIR; [ ! -e saved ] || exit 0
    trap 'sleep 1; touch saved; exit 0' TERM; echo started; sleep 600 & wait"""
    long = {"command": SAVES, "ipus": 32, "storage": {"claim": "models"}, "restart_policy": "Never"}
    IPUTrainingOperator.partial(task_id="job", timeouts={"shutdown": 60}, **long).expand(preemptible=[True, "true"])
