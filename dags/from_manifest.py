"""Submits a YAML manifest without waiting, and follows the job with sensors."""

from airflow.sdk import DAG

from airflow_ipu import IPUJobOperator, IPUJobSensor, IPUPartitionSensor

with DAG("ipu_from_manifest", params={"greeting": "hello"}, doc_md=__doc__):
    submit = IPUJobOperator(task_id="submit", manifest="greet.yaml", wait=False)
    IPUPartitionSensor(task_id="partition", job=submit.output) >> IPUJobSensor(task_id="finished", job=submit.output)
