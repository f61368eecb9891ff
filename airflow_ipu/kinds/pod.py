"""Reads the plain pods that versions before 2.0 made for a fallback, so that they can be followed and deleted."""

from __future__ import annotations

from typing import NoReturn

from airflow_ipu.kinds.base import JobStatus, Json, PodStatus, Restart, Role
from airflow_ipu.kinds.objects import STOP_SLACK, devices_of, job_metadata, read_pod
from airflow_ipu.spec.naming import OWNER_ANNOTATION, working_containers
from airflow_ipu.spec.validation import InvalidSpec


class Pod:
    name, api_version = "Pod", "v1"
    waits_for, admitted_text = "a node", "Node found"
    controller, controller_hint = "its node", ""
    uses_partitions, scalable, evictable = False, False, True
    is_in_every_role = True

    def _is_never_made(self, *_: object) -> NoReturn:
        raise InvalidSpec("This job was a plain pod, which only versions before 2.0 make. Run its task again.")

    build = limit_restarts = set_name = companions = pod_template = make_idle = _is_never_made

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
