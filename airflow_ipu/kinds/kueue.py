"""What Kueue's Workload says of the Job that it holds back."""

from __future__ import annotations

from typing import NamedTuple

from airflow_ipu.kinds.base import Json

WORKLOAD = "Workload"
API_VERSION = "kueue.x-k8s.io/v1beta2"
QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
JOB_UID_LABEL = "kueue.x-k8s.io/job-uid"
# The reasons that no other job's end can cure.
HOPELESS = ("Misconfigured", "ExceedsMaxQuota", "NoMatchingFlavor", "Deactivated")
# Before it had those, Kueue told them only in its message.
HOPELESS_WORDS = ("doesn't exist", "maximum capacity", "unavailable in ClusterQueue")


class Admission(NamedTuple):
    job_uid: str
    reason: str
    is_hopeless: bool


def admission_in(workload: Json) -> Admission | None:
    job_uid = workload["metadata"].get("labels", {}).get(JOB_UID_LABEL)
    if job_uid is None:
        return None
    if workload["spec"].get("active") is False:
        return Admission(job_uid, "Deactivated: its Workload has been deactivated", True)
    for each in workload.get("status", {}).get("conditions", ()):
        if (each["type"], each["status"]) == ("QuotaReserved", "False"):
            message = each.get("message", "")[:500].rstrip(".")
            is_vague = each["reason"] in ("Pending", "Inadmissible")
            is_hopeless = each["reason"] in HOPELESS or (is_vague and any(words in message for words in HOPELESS_WORDS))
            return Admission(job_uid, f"{each['reason']}: {message}", is_hopeless)
    return Admission(job_uid, "", False)
