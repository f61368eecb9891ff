"""Who may start on 16 IPUs, when something holds one of them and an urgent job needs them all."""

from dataclasses import replace

import pytest

from airflow_ipu.kinds import IPU_JOB
from airflow_ipu.kinds.base import JobPhase, JobStatus
from airflow_ipu.lifecycle.queue.order import Counts, Turn, places
from airflow_ipu.lifecycle.queue.tickets import Request, Ticket
from airflow_ipu.spec.naming import OWNER_ANNOTATION, PRIORITY_ANNOTATION, SERVICE_LABEL

ONE_HELD = Counts(total=16, used=1, used_here=1)


def ticket(name, priority, ipus):
    request = Request(job=name, priority=priority, since=0, ipus=ipus, instances=1)
    return Ticket(name, name, "1", request, "waiting", None, None, 0, job(name))


def job(name="holder", **fields):
    usual = {"name": name, "uid": name, "created_at": 0, "admitted": True, "metadata": {OWNER_ANNOTATION: "{}"}}
    return JobStatus(IPU_JOB, **usual | fields)


@pytest.mark.parametrize("fields", [{"phase": JobPhase.COMPLETED, "finished_at": 1000}, {"deleting_since": 1000}])
@pytest.mark.parametrize(("now", "turns"), [(1299, [Turn.NEXT, Turn.LATER]), (1300, [Turn.BLOCKED, Turn.NOW])])
def test_a_job_that_is_over_is_waited_for_only_so_long(fields, now, turns):
    tickets = [ticket("urgent", 9, 16), ticket("small", 0, 1)]
    assert [place.turn for place in places(tickets, [job(**fields)], ONE_HELD, now)] == turns


@pytest.mark.parametrize(("holder", "turn"), [({}, Turn.NEXT), ({"metadata": {SERVICE_LABEL: "digits"}}, Turn.NOW)])
def test_ipus_are_held_for_a_started_job_only_if_it_can_come_to_fit(holder, turn):
    started = job("urgent", admitted=False, devices=16, metadata={PRIORITY_ANNOTATION: "9"})
    assert places([ticket("small", 0, 1)], [started, job(**holder)], ONE_HELD, 1000)[0].turn is turn


@pytest.mark.parametrize("phase", [JobPhase.FAILED, JobPhase.COMPLETED])
@pytest.mark.parametrize(("state", "turn"), [("started", Turn.NEXT), ("done", Turn.NOW)])
def test_the_ipus_of_a_job_that_has_ended_are_held_until_its_task_is_done(phase, state, turn):
    tickets = [replace(ticket("urgent", 9, 16), state=state), ticket("small", 0, 1)]
    ended = job("urgent", devices=16, phase=phase, finished_at=1000)
    assert places(tickets, [ended], Counts(total=16, used=0, used_here=0), 1001)[-1].turn is turn


@pytest.mark.parametrize(("now", "turn"), [(1299, Turn.LATER), (1300, Turn.NOW)])
def test_so_is_a_job_that_has_failed_with_no_time_of_completion(now, turn):
    failed = job(phase=JobPhase.FAILED, status_written_at=1000, metadata={})
    assert places([ticket("urgent", 9, 16), ticket("small", 0, 1)], [failed], ONE_HELD, now)[1].turn is turn
