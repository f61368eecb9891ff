from airflow.sdk import DAG

from airflow_ipu import IPUReapOperator

with DAG("ipu_reaper"):
    IPUReapOperator(task_id="reap")
