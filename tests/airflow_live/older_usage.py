"""Stores usage as version 1.1 did, for the task instances of one DAG run.

    python -m tests.airflow_live.older_usage DAG_ID RUN_ID TASK_ID BEGAN_AT

Its two jobs held 2 IPUs for an hour each. Each is in two of that version's three places.
"""

import json
import sys

from airflow.models import Variable

from tests.airflow_live import raw_xcoms
from tests.support import ROOT

dag_id, run_id, task_id = sys.argv[1:4]
sample = json.loads((ROOT / "tests/golden/format-2.json").read_text())["xcoms"]["ipu_usage"]["jobs"][0]
began = float(sys.argv[4])


def job(uid, seconds, **fields):
    owner = sample["owner"] | {"installation": Variable.get("airflow_ipu_installation"), "dag_id": "older"}
    held = {"submitted_at": began, "sizes": [[began, 2]], "seen_at": began + seconds, "times": None}
    return sample | {"uid": uid, "conn_id": "kubernetes_default", "owner": owner} | held | fields


def push(key, record):
    raw_xcoms.push(key, record, dag_id=dag_id, run_id=run_id, task_id=task_id)


push("ipu_usage", {"format": 1, "jobs": [job(uid, 0, is_released=False) for uid in ("reaped", "cut-off")]})
push("ipu_history", {"format": 1, "usage": job("cut-off", 3600, is_released=False)})
Variable.set("airflow_ipu_usage_20260101T000000_reaped", json.dumps(job("reaped", 3600)))
