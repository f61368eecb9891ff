"""Whether stopping a job does any good, from what the cluster really holds."""

import time

from airflow_ipu.lifecycle.queue.tickets import read_ticket

# A waiter acts on what it has just read. After a fault, it may finish what was decided before that.
LAG_SECONDS, LAG_AFTER_FAULTS = 2, 600


def size(ticket):
    return ticket.request.ipus * ticket.request.instances


class Preemptions:
    def __init__(self, world):
        self.world = world
        # By job: until when a waiting task needed its IPUs.
        self._needed_until, self._needed_now = {}, set()
        for plural in ("configmaps", "ipujobs"):
            world.api.listeners[plural].append(self._look)

    def is_needed(self, uid):
        lag = LAG_AFTER_FAULTS if self.world.faults else LAG_SECONDS
        return uid in self._needed_now or time.time() < self._needed_until.get(uid, 0) + lag

    def _look(self, *_):
        if not self.world.scenario.preemptible:
            return
        tickets = list(filter(None, map(read_ticket, self.world.api.objects["configmaps"].values())))
        jobs = {
            raw["metadata"]["uid"]: int(raw["spec"]["ipusPerJobInstance"]) * raw["spec"]["jobInstances"]
            for raw in self.world.api.objects["ipujobs"].values()
            if not ("deletionTimestamp" in raw["metadata"] or raw.get("status", {}).get("completionTime"))
        }
        self._needed_until |= dict.fromkeys(self._needed_now, time.time())
        self._needed_now = {each.job_uid for each in tickets if self._is_in_the_way(each, tickets, jobs)}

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
        room = self.world.cluster.pool.size - self.world.cluster.hogged
        first = min(ahead, key=lambda each: each.rank)
        behind = {each.job_uid for each in tickets if each.request.is_preemptible and each.rank > first.rank}
        could_be_enough = min(map(size, ahead)) <= room - sum(
            ipus for uid, ipus in staying.items() if uid not in behind
        )
        return could_be_enough and sum(map(size, ahead)) > room - sum(staying.values())
