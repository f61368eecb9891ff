"""A plain pod, for a fallback to another accelerator. It is its own one instance, and nothing restarts it but us."""

from __future__ import annotations

from airflow_ipu.kinds.base import JobStatus, Json, PodStatus, Restart, Role
from airflow_ipu.kinds.objects import STOP_SLACK, devices_of, job_metadata, read_pod
from airflow_ipu.spec import build
from airflow_ipu.spec.naming import OWNER_ANNOTATION, Owner, working_containers
from airflow_ipu.spec.options import RestartPolicy
from airflow_ipu.spec.ranks import rank_env
from airflow_ipu.spec.workload import Workload


class Pod:
    name, api_version = "Pod", "v1"
    waits_for, admitted_text = "a node", "Node found"
    controller, controller_hint = "its node", ""
    uses_partitions, scalable, evictable = False, False, True
    is_in_every_role = True

    def build(self, workload: Workload, owner: Owner, policy: RestartPolicy) -> Json:
        pod = build.accelerator_pod(workload, owner, rank_env(workload, owner))
        return {"apiVersion": self.api_version, "kind": self.name, "metadata": {}} | pod

    def limit_restarts(self, body: Json, policy: RestartPolicy, left: int) -> None:
        """It has no controller to limit."""

    def set_name(self, body: Json, name: str) -> None:
        body["metadata"]["name"] = name

    def companions(self, body: Json) -> list[Json]:
        return []

    def pod_template(self, body: Json) -> Json:
        return body

    def make_idle(self, body: Json, name: str, idle: list[str]) -> list[str]:
        self.set_name(body, name)
        return build.make_idle(body, idle)

    def status(self, raw: Json) -> JobStatus | None:
        pod = read_pod(raw) if OWNER_ANNOTATION in raw["metadata"].get("annotations", {}) else None
        if pod is None or pod.job_key != pod.name:
            return None
        accelerator, devices = devices_of(raw["spec"])
        return JobStatus(
            self,
            **job_metadata(raw),
            accelerator=accelerator,
            devices=max(devices, 1),
            containers=tuple(each["name"] for each in working_containers(raw)),
            message=pod.message,
            admitted=pod.scheduled_at is not None,
            gone_at=pod.stop_due_at + STOP_SLACK if pod.stop_due_at and not raw["metadata"].get("finalizers") else None,
        )

    def role_of(self, pod: PodStatus, job: JobStatus) -> Role:
        return Role(instance=0, worker=0)

    def names_its_pod(self, job: JobStatus, name: str) -> bool:
        return name == job.name

    def expected_restart(self, job: JobStatus, attempts: int, exit_code: int | None, disrupted: bool) -> Restart:
        return Restart.NONE
