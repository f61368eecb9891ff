"""The causes of faults, to put back one at a time: the simulation must find each."""

from unittest import mock

from airflow_ipu.lifecycle import history, verdict, watchdog
from airflow_ipu.lifecycle.ownership import TaskFacts
from airflow_ipu.runtime.worker import Worker


def count_pods():
    """Successes are counted, and not tied to an instance."""
    success = verdict._success

    def by_count(instances):
        pods = [pod for instance in instances for pods in instance.roles.values() for pod in pods]
        if instances.job.completed and not instances.running and sum(pod.succeeded for pod in pods) >= len(instances):
            return verdict.Reached()
        return success(instances)

    mock.patch.object(verdict, "_success", by_count).start()


def date_a_rejection_anew():
    """A pod that ended with no exit code is judged again at each read, and dated by that read."""
    see_pod = history.History.see_pod

    def again(self, pod, job, now):
        see_pod(self, pod, job, now)
        if (run := self.pods[pod.uid]).ended and run.exit_code is None:
            run.ended_at = now

    mock.patch.object(history.History, "see_pod", again).start()


def take_any_other_state_for_a_cancel():
    """A worker whose task is no longer running deletes its job."""
    stop = Worker.stop

    async def cancelled(self, timed_out=False):
        ask = self.store.airflow.task_facts

        async def misread():
            facts = await ask()
            return facts if facts.state == "running" else TaskFacts("failed")

        self.store.airflow.task_facts = misread
        await stop(self, timed_out)

    mock.patch.object(Worker, "stop", cancelled).start()


def trust_the_nodes_clock():
    """A pod was cut short only if its own node dates its exit after the request to stop."""
    see_stop = history._see_stop

    def by_timestamps(run, pod, main):
        see_stop(run, pod, main)
        run.cut_short = run.stop_asked_at is not None and run.stop_asked_at <= (main.finished_at or run.stop_asked_at)

    mock.patch.object(history, "_see_stop", by_timestamps).start()
    mock.patch("airflow_ipu.kinds.objects._status_written_at", return_value=None).start()


def judge_without_a_fresh_read():
    """No release did this. It shows that the simulation would notice a watchdog that counts its own blindness."""
    mock.patch.object(watchdog.Countdown, "unchecked", []).start()


# By their rows in docs/failures.md.
OLD_FAULTS = {
    29: count_pods,
    31: date_a_rejection_anew,
    32: take_any_other_state_for_a_cancel,
    37: trust_the_nodes_clock,
    63: judge_without_a_fresh_read,
}
