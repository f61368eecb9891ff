"""A mapped task's arguments, masked, for the view of its trials. A stored format."""

from __future__ import annotations

from airflow_ipu.lifecycle.records.stored import Stored

ARGUMENTS_XCOM = "ipu_arguments"


class Arguments(Stored):
    # By a dotted name, such as env.RATE.
    values: dict[str, str] = {}
