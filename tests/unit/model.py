"""Raw Kubernetes objects for the pure tests, at times given in seconds."""

from datetime import UTC, datetime

from airflow_ipu.kinds import IPU_JOB, POD, observe
from airflow_ipu.lifecycle.records.outcome import JobRef
from airflow_ipu.lifecycle.records.waits import OwnJobFinished

T0 = 1_800_000_000


def stamp(at):
    return None if at is None else datetime.fromtimestamp(int(T0 + at), UTC).strftime("%Y-%m-%dT%H:%M:%SZ")


def wait():
    return OwnJobFinished(job=JobRef(conn_id="c", namespace="n", name="job", uid="uid"), since=T0, keep="never")


read_job = IPU_JOB.status


def read_pod(raw):
    return observe(POD, raw).pod


def job(status=None, **spec):
    template = {"spec": {"containers": [{"name": "main"}]}}
    spec = {"jobInstances": 1, "ipusPerJobInstance": "1", "workers": {"template": template}, **spec}
    return {"metadata": {"name": "job", "uid": "uid", "creationTimestamp": stamp(0)}, "spec": spec, "status": status}


def pod(name, uid, created, code=None, finished=None, evicted=None, container="main"):
    state = {"running": {"startedAt": stamp(created)}}
    if code is not None:
        state = {
            "terminated": {
                "exitCode": code,
                "startedAt": stamp(created),
                "finishedAt": stamp(finished),
                "reason": "Error" if code else "Completed",
            }
        }
    metadata = {
        "name": name,
        "uid": uid,
        "creationTimestamp": stamp(created),
        "ownerReferences": [{"kind": "IPUJob", "uid": "uid"}],
    }
    status = {
        "phase": {None: "Running", 0: "Succeeded"}.get(code, "Failed"),
        "containerStatuses": [{"name": container, "state": state}],
    }
    if evicted is not None:
        metadata |= {"deletionTimestamp": stamp(evicted + 30), "deletionGracePeriodSeconds": 30}
        status["conditions"] = [
            {
                "type": "DisruptionTarget",
                "status": "True",
                "reason": "EvictionByEvictionAPI",
                "lastTransitionTime": stamp(evicted),
            }
        ]
    return {
        "metadata": metadata,
        "spec": {"restartPolicy": "Never", "nodeName": "node", "containers": [{"name": container}]},
        "status": status,
    }
