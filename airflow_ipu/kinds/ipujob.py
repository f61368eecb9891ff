"""Graphcore's IPUJob. Its controller is closed source, and every guess about it is here; see docs/assumptions.md."""

from __future__ import annotations

import re

from airflow_ipu.kinds.base import JobPhase, JobStatus, Json, PodStatus, Restart, Role
from airflow_ipu.kinds.objects import job_metadata, seconds, whole_number
from airflow_ipu.spec import build
from airflow_ipu.spec.masking import masked
from airflow_ipu.spec.naming import JOB_NAME, Owner, working_containers
from airflow_ipu.spec.options import RestartPolicy
from airflow_ipu.spec.schema import API_VERSION
from airflow_ipu.spec.workload import Workload

# `Pending` and `Completed` are the only statuses known from a real operator. These patterns never prove success.
FAILED = re.compile(r"fail|error|abort", re.I)
ACTIVE = re.compile(r"^$|pending|wait|queue|creat|start|run|provision|schedul", re.I)
# A longer number would be a random suffix.
NUMBER = re.compile(r"-([0-9]{1,4})(?=-|$)")


class IPUJob:
    name, api_version = "IPUJob", API_VERSION
    waits_for, admitted_text = "a partition", "Partition ready"
    controller, controller_hint = "the IPU Operator", "Is the IPU Operator installed and running?"
    uses_partitions, scalable, evictable = True, True, False
    is_in_every_role = True

    def build(self, workload: Workload, owner: Owner, policy: RestartPolicy) -> Json:
        body = build.ipu_job(workload, owner)
        body["spec"]["restartPolicy"] = policy.as_spec()
        return body

    def limit_restarts(self, body: Json, policy: RestartPolicy, left: int) -> None:
        if policy.type != "Never" and left < max(policy.limit, 1):
            body["spec"]["restartPolicy"]["backOffLimit"] = left
            # What a limit of 0 means to the operator is unknown; Never is plain.
            if not left and policy.type != "Always":
                body["spec"]["restartPolicy"] = {"type": "Never"}

    def set_name(self, body: Json, name: str) -> None:
        body["metadata"]["name"] = name
        if launcher := body["spec"].get("launcher"):
            launcher["command"] = [word.replace(JOB_NAME, name) for word in launcher["command"]]

    def companions(self, body: Json) -> list[Json]:
        return []

    def pod_template(self, body: Json) -> Json:
        return body["spec"]["workers"]["template"]

    def make_idle(self, body: Json, name: str, idle: list[str]) -> list[str]:
        spec, old_name = body["spec"], body["metadata"]["name"]
        spec |= {"jobInstances": 1, "restartPolicy": {"type": "Never"}}
        body["metadata"]["name"] = name
        if launcher := spec.get("launcher"):
            command, launcher["command"] = launcher["command"], idle
            return [word.replace(old_name, name) for word in command]
        return build.make_idle(self.pod_template(body), idle)

    def status(self, raw: Json) -> JobStatus:
        spec, status, metadata = raw.get("spec", {}), raw.get("status") or {}, job_metadata(raw)
        launcher, workers, phase = spec.get("launcher"), spec.get("workers", {}), _phase(status)
        return JobStatus(
            self,
            **metadata,
            devices=whole_number(spec.get("ipusPerJobInstance"), 0),
            instances=spec.get("jobInstances", 1),
            workers=max(whole_number(spec.get("workersPerJobInstance")), workers.get("replicas", 1)),
            launcher_command=hash(tuple(launcher["command"])) if launcher else None,
            containers=tuple(each.get("name", "") for each in working_containers(workers.get("template", {}))),
            restart_spec=spec.get("restartPolicy"),
            cleans_pods=spec.get("cleanPodPolicy", "None") != "None",
            phase=phase,
            status_text=status.get("launcherStatus", ""),
            message=masked(status.get("lastMessage", ""), metadata["secrets"]),
            admitted=bool(status.get("iPUPartitionCreated")),
            has_run=phase is JobPhase.COMPLETED or any((status.get("workersStatus") or {}).values()),
            restart_count=status.get("restartCount", 0),
            finished_at=seconds(status.get("completionTime")),
        )

    def role_of(self, pod: PodStatus, job: JobStatus) -> Role:
        """Names end in one number that counts through the instances, or in the instance's and then the worker's."""
        suffix = pod.name.removeprefix(job.name)
        numbers = [int(number) for number in NUMBER.findall(suffix)]
        instance: int | None
        worker: int | None
        if _is_launcher(pod, suffix, job):
            instance, worker = numbers[0] if numbers else 0 if suffix.startswith("-launcher") else None, None
        elif len(numbers) > 1 and job.workers > 1:
            instance, worker = numbers[:2]
        elif numbers:
            instance, worker = divmod(numbers[0], job.workers)
        else:
            instance, worker = None, 0
        if job.instances == 1 and (worker is None or job.workers == 1):
            instance = 0
        fits = instance is not None and instance < job.instances and (worker or 0) < job.workers
        return Role(instance if fits else None, worker)

    def names_its_pod(self, job: JobStatus, name: str) -> bool:
        return name.startswith((f"{job.name}-worker", f"{job.name}-launcher"))

    def expected_restart(self, job: JobStatus, attempts: int, exit_code: int | None, disrupted: bool) -> Restart:
        if job.completed:
            return Restart.NONE
        allowed, covered = max(attempts, job.restart_count) <= job.policy.limit, job.policy.covers(exit_code)
        # The count may rise before the new pod is made, and the status say that the job has failed meanwhile.
        if allowed and (covered or disrupted) and job.restart_count >= attempts and not job.finished_at:
            return Restart.UNDER_WAY
        if allowed and covered:
            return Restart.DUE
        return Restart.POSSIBLE if disrupted else Restart.NONE


def _phase(status: Json) -> JobPhase:
    text = status.get("launcherStatus", "")
    if not status:
        return JobPhase.UNANSWERED
    if text == "Completed":
        return JobPhase.COMPLETED
    if status.get("completionTime") or FAILED.search(text):
        return JobPhase.FAILED
    return JobPhase.ACTIVE if ACTIVE.search(text) else JobPhase.UNKNOWN


def _is_launcher(pod: PodStatus, suffix: str, job: JobStatus) -> bool:
    runs_its_command = any(container.command == job.launcher_command for container in pod.containers)
    return job.launcher_command is not None and ("launcher" in suffix or (runs_its_command and "worker" not in suffix))
