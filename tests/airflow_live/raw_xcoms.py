"""For the scripts that write to Airflow's database."""

import json
from unittest import mock

from airflow.models.xcom import XComModel


def push(key, record, **place):
    """As a task's own push arrives. Airflow 3.1 has no argument that leaves a value as it is."""
    with mock.patch.object(XComModel, "serialize_value", lambda value, **_: value):
        XComModel.set(key, json.dumps(record), **place)
