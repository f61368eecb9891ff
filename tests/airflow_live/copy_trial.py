"""Gives each of the 200 trials of a run of `many_trials` the ledger of a real trial.

python -m tests.airflow_live.copy_trial REAL_RUN_ID RUN_ID
"""

import json
import sys

from airflow_ipu.integration import xcoms
from airflow_ipu.spec.naming import TaskKey
from tests.airflow_live.raw_xcoms import push

real_run_id, run_id = sys.argv[1:]
ledger = json.loads(xcoms.of_last_try(TaskKey("trials", real_run_id, "trial", 0), ["ipu_ledger"])["ipu_ledger"])
ledger["owner"]["max_tries"] = 0
for index in range(200):
    place = {"dag_id": "many_trials", "run_id": run_id, "task_id": "trial", "map_index": index}
    push("ipu_ledger", ledger, **place)
    arguments = {"format": 1, "values": {"env.NAME": f"<b>{index}</b>"}}
    push("ipu_arguments", arguments, **place)
