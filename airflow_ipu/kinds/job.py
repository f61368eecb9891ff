"""Kubernetes' own Indexed Job, for every device but the IPU Operator's. Each index is a worker, or an instance.

The workers of one instance are a gang: with no restart allowed, the Job's controller stops them all when one fails,
and we submit the Job again. Instances do not depend on each other, so there the controller restarts each by itself.
"""

from __future__ import annotations

import re
from typing import Any

from airflow_ipu.kinds.base import JobPhase, JobStatus, Json, PodStatus, Restart, Role
from airflow_ipu.kinds.kueue import QUEUE_LABEL
from airflow_ipu.kinds.objects import devices_of, job_metadata, seconds
from airflow_ipu.spec import build
from airflow_ipu.spec.masking import masked
from airflow_ipu.spec.naming import JOB_LABEL, JOB_NAME, Owner, working_containers
from airflow_ipu.spec.options import RestartPolicy
from airflow_ipu.spec.ranks import rank_env
from airflow_ipu.spec.validation import InvalidSpec
from airflow_ipu.spec.workload import Workload


class Job:
    name, api_version = "Job", "batch/v1"
    waits_for, admitted_text = "its devices", "Devices found"
    controller, controller_hint = "the Job's controller", "Is Kubernetes' controller manager running?"
    uses_partitions, scalable, evictable = False, False, False
    is_in_every_role = False

    def build(self, workload: Workload, owner: Owner, policy: RestartPolicy) -> Json:
        pod, count = (
            build.accelerator_pod(workload, owner, rank_env(workload, owner)),
            workload.workers * workload.instances,
        )
        if pod["spec"]["restartPolicy"] != "Never":
            raise InvalidSpec("pod_template.spec.restartPolicy: must be Never; give the task a restart_policy")
        if workload.workers > 1:
            pod["spec"]["subdomain"] = JOB_NAME
            if pod["spec"].get("hostNetwork"):
                # Or it would ask the node's resolver, which does not know the other workers.
                pod["spec"].setdefault("dnsPolicy", "ClusterFirstWithHostNet")
        spec = {"completionMode": "Indexed", "completions": count, "parallelism": count, "backoffLimit": 0}
        # Or a new pod would start while the one before it is still saving.
        spec["podReplacementPolicy"] = "Failed"
        body: Json = {
            "apiVersion": self.api_version,
            "kind": self.name,
            "metadata": {},
            "spec": spec | {"template": pod},
        }
        if queue := workload.placement.queue:
            body["metadata"]["labels"], body["spec"]["suspend"] = {QUEUE_LABEL: queue}, True
        return body

    def limit_restarts(self, body: Json, policy: RestartPolicy, left: int) -> None:
        spec = body["spec"]
        if not _is_gang(body) and spec["completions"] > 1:
            each = left if policy.type == "OnFailure" else 0
            spec |= {"backoffLimitPerIndex": each, "backoffLimit": spec["completions"] * (each + 1)}

    def set_name(self, body: Json, name: str) -> None:
        body["metadata"]["name"], body["spec"] = name, _with_name(body["spec"], name)

    def companions(self, body: Json) -> list[Json]:
        if not _is_gang(body):
            return []
        # Ranks must find each other before any of them is ready.
        spec = {
            "clusterIP": "None",
            "publishNotReadyAddresses": True,
            "selector": {JOB_LABEL: body["metadata"]["name"]},
        }
        return [{"apiVersion": "v1", "kind": "Service", "metadata": {"name": body["metadata"]["name"]}, "spec": spec}]

    def pod_template(self, body: Json) -> Json:
        return body["spec"]["template"]

    def make_idle(self, body: Json, name: str, idle: list[str]) -> list[str]:
        spec, old_name = body["spec"], body["metadata"]["name"]
        if not _is_gang(body):
            spec |= {"completions": 1, "parallelism": 1, "backoffLimit": 0}
            spec.pop("backoffLimitPerIndex", None)
        body["metadata"]["name"], body["spec"] = name, _with_name(spec, name, old_name)
        return build.make_idle(self.pod_template(body), idle)

    def status(self, raw: Json) -> JobStatus | None:
        if JOB_LABEL not in raw["metadata"].get("labels", {}):
            return None
        spec, status, metadata = raw["spec"], raw.get("status") or {}, job_metadata(raw)
        conditions = {each["type"]: each for each in status.get("conditions", ())}
        holding = {name: each for name, each in conditions.items() if each["status"] == "True"}
        end: Json = holding.get("Complete") or holding.get("Failed") or {}
        phases = {"Complete": JobPhase.COMPLETED, "Failed": JobPhase.FAILED}
        has_answered = spec.get("suspend") or conditions or status.get("startTime")
        accelerator, devices = devices_of(spec["template"]["spec"])
        workers, each = spec["completions"] if _is_gang(raw) else 1, spec.get("backoffLimitPerIndex")
        return JobStatus(
            self,
            **metadata,
            accelerator=accelerator,
            devices=max(devices, 1) * workers,
            instances=spec["completions"] // workers,
            workers=workers,
            containers=tuple(container["name"] for container in working_containers(spec["template"])),
            restart_spec={"type": "OnFailure", "backOffLimit": each} if each else None,
            phase=phases.get(end.get("type", ""), JobPhase.ACTIVE if has_answered else JobPhase.UNANSWERED),
            status_text=end.get("type", ""),
            message="It is suspended" if spec.get("suspend") else masked(end.get("message", ""), metadata["secrets"]),
            has_run=bool(status.get("succeeded") or status.get("failed")),
            succeeded_roles=frozenset(
                Role(*divmod(index, workers)) for index in _indexes(status.get("completedIndexes", ""))
            ),
            finished_at=seconds(end.get("lastTransitionTime")),
            is_suspended=bool(spec.get("suspend")) and not end,
            suspension_changed_at=seconds(conditions.get("Suspended", {}).get("lastTransitionTime")),
        )

    def role_of(self, pod: PodStatus, job: JobStatus) -> Role:
        found = re.match(r"-([0-9]+)-", pod.name.removeprefix(job.name))
        return Role(*divmod(int(found[1]), job.workers)) if found else Role(None, 0)

    def names_its_pod(self, job: JobStatus, name: str) -> bool:
        return re.fullmatch(rf"{job.name}-[0-9]+-[a-z0-9]+", name) is not None

    def expected_restart(self, job: JobStatus, attempts: int, exit_code: int | None, disrupted: bool) -> Restart:
        if job.ended or attempts > job.policy.limit:
            return Restart.NONE
        # It may take an evicted pod that exited 0 for a success. For any other, it backs off for up to six minutes.
        # It never replaces a pod whose node is lost.
        return Restart.DUE if exit_code == 0 or (exit_code is None and disrupted) else Restart.UNDER_WAY


def _is_gang(body: Json) -> bool:
    return body["spec"]["template"]["spec"].get("subdomain") in (JOB_NAME, body["metadata"].get("name", JOB_NAME))


def _indexes(text: str) -> list[int]:
    """Kubernetes writes them as in `0,2-4`."""
    spans = (span.split("-") for span in text.split(",") if span)
    return [index for span in spans for index in range(int(span[0]), int(span[-1]) + 1)]


def _with_name(node: Any, name: str, placeholder: str = JOB_NAME) -> Any:
    if isinstance(node, dict):
        return {key: _with_name(item, name, placeholder) for key, item in node.items()}
    if isinstance(node, list):
        return [_with_name(item, name, placeholder) for item in node]
    return node.replace(placeholder, name) if isinstance(node, str) else node
