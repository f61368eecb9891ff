"""Whether stopping a job does any good, from what the cluster really holds."""

import time

from airflow_ipu.lifecycle.queue.tickets import read_ticket

# A waiter acts on what it has just read. After a fault, it may finish what was decided before that.
LAG_SECONDS, LAG_AFTER_FAULTS = 2, 600

# A pod on a lost node is waited for.
PROMPT_SECONDS = 60


def size(ticket):
    return ticket.request.ipus * ticket.request.instances


class Preemptions:
    def __init__(self, world):
        self.world = world
        # By job: until when a waiting task needed its IPUs.
        self._needed_until, self._needed_now, self._could_start_since = {}, set(), {}
        for plural in ("configmaps", "ipujobs"):
            world.api.listeners[plural].append(self._look)

    def is_needed(self, uid):
        lag = LAG_AFTER_FAULTS if self.world.faults else LAG_SECONDS
        return uid in self._needed_now or time.time() < self._needed_until.get(uid, 0) + lag

    def check_promptness(self):
        """With no fault, the first in line does not wait for jobs that could be stopped."""
        for name, since in self._could_start_since.items():
            assert self.world.faults or time.time() < since + PROMPT_SECONDS, f"unfair: nothing gives way to {name}"

    def _look(self, *_):
        if not self.world.scenario.preemptible:
            return
        tickets = list(filter(None, map(read_ticket, self.world.api.objects["configmaps"].values())))
        jobs = {
            raw["metadata"]["uid"]: int(raw["spec"]["ipusPerJobInstance"]) * raw["spec"]["jobInstances"]
            for raw in self.world.api.objects["ipujobs"].values()
            if not ("deletionTimestamp" in raw["metadata"] or raw.get("status", {}).get("completionTime"))
        }
        first = min(
            (each for each in tickets if each.state != "done" and each.job_uid not in jobs),
            key=lambda each: each.rank,
            default=None,
        )
        room = first and self._room_for(first, tickets, jobs) - self._held_by_ended_jobs()
        could_start = first and first.state == "waiting" and room >= size(first)
        names = [first.request.job] if could_start and self.world.scenario.trigger_delays == (1,) else []
        self._could_start_since = {name: self._could_start_since.get(name, time.time()) for name in names}
        self._needed_until |= dict.fromkeys(self._needed_now, time.time())
        self._needed_now = {each.job_uid for each in tickets if self._is_in_the_way(each, tickets, jobs)}

    def _held_by_ended_jobs(self):
        """Nothing is left to stop. Their tasks wait a while for a restart, and then delete them."""
        ended = {
            raw["metadata"]["uid"]
            for raw in self.world.api.objects["ipujobs"].values()
            if raw.get("status", {}).get("completionTime") and "deletionTimestamp" not in raw["metadata"]
        }
        return sum(ipus for (uid, _), (_, ipus) in self.world.cluster.pool._partitions.items() if uid in ended)

    def _is_in_the_way(self, victim, tickets, jobs):
        if not (victim.request.is_preemptible and victim.job_uid in jobs):
            return False
        ahead = [
            each for each in tickets if each.rank < victim.rank and each.state != "done" and each.job_uid not in jobs
        ]
        if not any(each.state == "waiting" for each in ahead):
            return False
        leaving = {each.job_uid for each in tickets if each.state == "stopping" and each is not victim}
        staying = {uid: ipus for uid, ipus in jobs.items() if uid not in leaving}
        first = min(ahead, key=lambda each: each.rank)
        could_be_enough = min(map(size, ahead)) <= self._room_for(first, tickets, staying)
        return could_be_enough and sum(map(size, ahead)) > self._ipus - sum(staying.values())

    @property
    def _ipus(self):
        return self.world.cluster.pool.size - self.world.cluster.hogged

    def _room_for(self, ticket, tickets, jobs):
        """If all that may give way to it did."""
        behind = {each.job_uid for each in tickets if each.request.is_preemptible and each.rank > ticket.rank}
        return self._ipus - sum(ipus for uid, ipus in jobs.items() if uid not in behind)
