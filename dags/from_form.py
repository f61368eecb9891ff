"""Takes its IPU count, image and restart policy from the trigger form. Its job crashes once."""

from airflow.sdk import DAG, Asset, Param

from airflow_ipu import IPUTrainingOperator, Storage

FORM = {
    "ipus": Param(4, type="integer", enum=[1, 2, 4, 8, 16, 32, 64], title="IPUs"),
    "image": Param("sandbox.invalid/python", type="string", title="Image"),
    "restart": Param("OnFailure", type="string", enum=["OnFailure", "Never"], title="Restart policy"),
    "limit": Param(3, type="integer", minimum=0, title="Restarts at most"),
}

with DAG("ipu_from_form", params=FORM, doc_md=__doc__):
    IPUTrainingOperator(
        task_id="train",
        image="{{ params.image }}",
        ipus="{{ params.ipus }}",
        restart_policy={"type": "{{ params.restart }}", "back_off_limit": "{{ params.limit }}"},
        code="programs/digits",
        command="python train.py",
        env={"CRASH_AFTER_EPOCH": 3},
        storage=Storage(claim="models"),
        outlets=[Asset("digits_model")],
    )
