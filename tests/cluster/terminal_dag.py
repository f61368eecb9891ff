"""The DAG file that test_run.py runs from a terminal."""

from airflow.sdk import DAG, Param, task, task_group

from airflow_ipu import IPUInferenceOperator, IPUJobSensor, IPUServeOperator, IPUTrainingOperator

JOB = {"image": "sandbox.invalid/python", "storage": {"claim": "models"}}

with DAG("laptop", default_args=JOB, params={"lr": 0.1, "version": "1.0", "do": Param("true", type="string")}):

    @task
    def prepare():
        return {"rows": 3}

    prepared = prepare()
    train = IPUTrainingOperator(
        task_id="train",
        command="echo rows $ROWS lr {{ params.lr * 2 }} v{{ params.version }}; echo 7 > $IPU_RESULT_FILE",
        env={"ROWS": prepared["rows"], "HF_TOKEN": "hf_hunter2hunter2"},
    )
    IPUJobSensor(task_id="follow", job=train.output)
    IPUTrainingOperator(task_id="any", command="{{ params.do }}", timeouts={"back_off": 0.1})
    IPUTrainingOperator(task_id="queued", command="true", ipu_priority=1, ipus=64)
    IPUTrainingOperator(task_id="needs", command="echo {{ dag_run.conf.colour }} {{ var.value.shade }} {{ ds }}")
    IPUInferenceOperator(task_id="score", command="echo $IPU_SHARD > $IPU_RESULT_FILE", shards=[4, 5, 6], instances=2)
    IPUServeOperator(task_id="serve", command="echo new > version; python -m http.server 8000", port=8000, name="model")

    @task.ipu
    def double(number, params):
        print("doubling", number)
        return {"twice": 2 * number, "lr": params["lr"]}

    @task.ipu
    def total(parts):
        return sum(part["twice"] for part in parts)

    total(double.expand(number=[10, 20]))

    @task_group
    def each(word):
        IPUTrainingOperator(task_id="say", command=["echo", word])

    each.expand(word=["one", "two"])
