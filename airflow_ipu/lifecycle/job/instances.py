"""A job as a list of instances, each with its own attempts and its own end."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

from airflow_ipu.kinds.base import JobStatus
from airflow_ipu.lifecycle.job.history import History, PodRun


@dataclass
class Instance:
    # For each of its workers, and for its launcher if it has one: the pods that have had that role, oldest first.
    roles: dict[int | None, list[PodRun]]

    @property
    def latest(self) -> list[PodRun]:
        return [pods[-1] for pods in self.roles.values() if pods]

    @property
    def _deciding_roles(self) -> list[list[PodRun]]:
        return [self.roles[None]] if None in self.roles else list(self.roles.values())

    @property
    def deciding(self) -> list[PodRun]:
        return [pods[-1] for pods in self._deciding_roles if pods]

    @property
    def attempts(self) -> int:
        return max(sum(1 + pod.restarts_in_place for pod in pods if not pod.preempted) for pods in self._deciding_roles)

    @property
    def each_attempt(self) -> list[list[PodRun]]:
        """The deciding pods of each, oldest first."""
        return [list(filter(None, pods)) for pods in itertools.zip_longest(*self._deciding_roles)]

    @property
    def was_disrupted(self) -> bool:
        """In an attempt before the latest."""
        return any(pod.cut_short or pod.vanished for pods in self.roles.values() for pod in pods[:-1])

    @property
    def succeeded(self) -> bool:
        return all(pods and pods[-1].succeeded for pods in self._deciding_roles)

    @property
    def is_ready(self) -> bool:
        return all(pods and pods[-1].ready for pods in self.roles.values())

    @property
    def may_have_succeeded(self) -> bool:
        """Nothing that was seen says otherwise."""
        return all(pod.succeeded or pod.vanished for pod in self.deciding)

    @property
    def ran_to_its_end(self) -> bool:
        """Something shows that none of its last pods was stopped early."""
        return all(pods and (pods[-1].succeeded or pods[-1].was_left_alone) for pods in self._deciding_roles)

    @property
    def own_failures(self) -> int:
        """How many of its earlier attempts ended by the program's own fault."""
        attempts = list(itertools.zip_longest(*self.roles.values()))[: self.attempts - 1]
        failed = ([pod for pod in pods if pod and pod.ended and not pod.succeeded] for pods in attempts)
        causes = [first_to_fail(pods).cause for pods in failed if pods]
        in_place = sum(pod.restarts_in_place for pod in self.deciding)
        return in_place + sum(cause is not None and cause.action != "restart" for cause in causes)

    def pods_of_a_later_attempt(self, than: PodRun) -> list[PodRun]:
        attempts = {pods[-1].uid: sum(not pod.preempted for pod in pods) for pods in self.roles.values() if pods}

        def is_later(pod: PodRun) -> bool:
            # A late observer may have missed the pod before it. Times tell then, though only to the second.
            was_made_later = than.started_at is not None and pod.created_at > than.started_at
            return attempts[pod.uid] > attempts[than.uid] or was_made_later

        return [pod for pod in self.latest if not pod.ended and is_later(pod)]


class Instances(list[Instance]):
    def __init__(self, job: JobStatus, history: History) -> None:
        roles = [*([None] if job.launcher_command is not None else []), *range(job.workers)]
        super().__init__(Instance({role: [] for role in roles}) for _ in range(job.instances))
        pods = sorted(history.pods.values(), key=_age)
        for pod in pods:
            if pod.instance is not None and pod.instance < len(self):
                self[pod.instance].roles.setdefault(pod.worker, []).append(pod)
            elif places := self._places_for(pod):
                min(places, key=_need_of_a_pod).append(pod)
        self.job = job
        self.all_identified = all(pod.instance is not None for pod in pods if pod.decides)
        self.latest = [pod for instance in self for pod in instance.latest]
        self.deciding = [pod for pod in self.latest if pod.decides]
        self.live = [pod for pod in self.latest if not pod.ended]
        self.running = [pod for pod in self.live if pod.decides]
        self.attempts = max((instance.attempts for instance in self), default=0)
        self.restarts = max(job.restart_count, self.attempts - 1)

    @property
    def infra_restarts(self) -> int:
        """Those of the controller's restarts that were seen to follow a fault of the infrastructure."""
        return max(self.attempts - 1 - sum(instance.own_failures for instance in self), 0)

    @property
    def preemptions(self) -> int:
        return max((sum(pod.preempted for pod in pods) for each in self for pods in each.roles.values()), default=0)

    def _places_for(self, pod: PodRun) -> list[list[PodRun]]:
        """The roles that a pod of no known instance might have."""
        is_launcher = pod.worker is None
        return [pods for instance in self for role, pods in instance.roles.items() if (role is None) == is_launcher]

    def latest_at_end_of(self, ended: PodRun) -> list[PodRun]:
        """Without those that have replaced them since."""

        def was_there(pod: PodRun) -> bool:
            return pod.created_at < (ended.ended_at or math.inf) or pod.created_at <= ended.created_at

        roles = (list(filter(was_there, pods)) for instance in self for pods in instance.roles.values())
        return [pods[-1] for pods in roles if pods]

    def of(self, pod: PodRun) -> Instance:
        return next(instance for instance in self if any(pod is each for each in instance.latest))


def _age(pod: PodRun) -> tuple[float, bool, float]:
    """Within one second, a pod that has gone wrong is older than one that has not."""
    return pod.created_at, pod.succeeded or not pod.ended, pod.ended_at or math.inf


def _need_of_a_pod(pods: list[PodRun]) -> tuple[int, float]:
    """Least for a role that has had no pod, then one whose pod failed, then one whose pod succeeded."""
    if not pods:
        return 0, 0
    return 3 if not pods[-1].ended else 2 if pods[-1].succeeded else 1, pods[-1].created_at


def first_to_fail(pods: list[PodRun]) -> PodRun:
    """The cause. Within one second: the one we saw first, then one that was evicted, then a launcher."""

    def order(pod: PodRun) -> tuple[float, float, bool, bool]:
        at = (pod.stop_asked_at if pod.cut_short else None) or pod.ended_at or 0
        return at, pod.noticed_at or 0, not pod.disruption, not pod.decides

    first = min(pods, key=order)
    if first.cause and first.cause.is_symptom:
        # The rank at fault may take longer to exit than its peers take to notice. A stopped one is not it.
        at_fault = (
            pod for pod in pods if (pod.disruption or not pod.cut_short) and not (pod.cause and pod.cause.is_symptom)
        )
        return min(at_fault, key=order, default=first)
    return first
