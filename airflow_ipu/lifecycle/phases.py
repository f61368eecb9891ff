"""The life cycle: from a phase and an event to the next phase and what to do. docs/architecture.md draws it.

The worker saves each ledger before it acts, and every action is safe to repeat, so it may die anywhere.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from airflow_ipu.lifecycle import actions, waits
from airflow_ipu.lifecycle.actions import Action, Event
from airflow_ipu.lifecycle.budget import Sequel, back_off, judged, sequel_to
from airflow_ipu.lifecycle.ledger import Ledger
from airflow_ipu.lifecycle.ownership import is_kept, keep_of_detached, kept_until
from airflow_ipu.lifecycle.plan import Choice, Plan, Purpose
from airflow_ipu.lifecycle.records import Failure, JobRef, Moment, Outcome, Stage
from airflow_ipu.lifecycle.totals import Totals

NODES_AVOIDED = 16
SEQUELS = {
    "policy": "Submitting the job again, under its restart policy",
    "infrastructure": "Submitting the job again, as an infrastructure restart",
    "queue": "Queueing again",
    "fallback": "Falling back",
}
OWNERS_WAITS: dict[Purpose, type[waits.OwnerWait]] = {
    Purpose.FINISH: waits.OwnJobFinished,
    Purpose.SERVE: waits.ServiceReady,
    Purpose.DETACH: waits.TurnTaken,
}


@dataclass
class Step:
    ledger: Ledger
    plan: Plan
    now: float
    action: Action = field(init=False)
    # New lines of the task's story.
    news: list[Moment] = field(default_factory=list)
    # If a job has ended: how, and what follows it.
    ending: tuple[Outcome, Sequel] | None = None

    @property
    def job(self) -> JobRef:
        assert self.ledger.job
        return self.ledger.job

    @property
    def choice(self) -> Choice:
        return self.plan.choices[min(self.ledger.choice, len(self.plan.choices) - 1)]

    @property
    def queue_limit(self) -> float | None:
        limit = self.choice.queue_limit
        return self.plan.options.timeouts.partition if limit is None else limit

    def tell(self, stage: Stage, text: str, at: float | None = None) -> None:
        self.news.append(Moment(at=at or self.now, stage=stage, text=text))


def advance(ledger: Ledger, event: Event | None, plan: Plan, now: float) -> Step:
    """Pure: `ledger` is left as it is. With no event, it says what is to be done in the present phase."""
    step = Step(ledger.model_copy(update={"story": list(ledger.story)}), plan, now)
    step.action = _react(step, event) or _next_action(step)
    return step


def _react(step: Step, event: Event | None) -> Action | None:
    """Changes the phase. Returns an action only where the event decides it, and not the phase alone."""
    ledger, timeouts = step.ledger, step.plan.options.timeouts
    match ledger.phase, event:
        case "preparing", actions.Prepared(job, leftovers):
            known = {each.uid for each in ledger.retiring}
            ledger.retiring = [*ledger.retiring, *(each for each in leftovers if each.uid not in known)]
            ledger.phase, ledger.job, ledger.submissions = "submitting", job, ledger.submissions + 1
            ledger.submitted = step.plan.summary(step.choice, ledger)
        case "submitting", actions.Packed(snapshot):
            ledger.snapshots = ledger.snapshots | {step.choice.code_of: snapshot}
        case "submitting", actions.Created(uid, usage):
            ledger.note_usage(usage)
            ledger.phase, ledger.job = "running", step.job.beside(step.job.name, uid)
            # Again: the DAG may have changed during a back-off.
            ledger.submitted = step.plan.summary(step.choice, ledger)
            step.tell("submitted", f"Submitted {step.job}, for {step.choice}")
        case "submitting", actions.Queued():
            ledger.phase, ledger.submitted = "running", step.plan.summary(step.choice, ledger)
            step.tell("waiting", f"Queued {step.job}, for {step.choice}, with priority {step.choice.priority}")
        case _, actions.Withdrawn(uid) if ticket := ledger.ticket:
            started = ticket.beside(ticket.name, uid)
            ledger.ticket, ledger.retiring = (
                None,
                [started if job == ticket and uid else job for job in ledger.retiring],
            )
        case "submitting", actions.QuotaFull(message):
            ledger.not_before = step.now + back_off(timeouts.back_off or 1, min(ledger.times_turned_away, 4))
            ledger.times_turned_away += 1
            step.tell("waiting", f"Waiting for quota: {message}")
        case "submitting", actions.NameTaken():
            ledger.phase, ledger.job = "preparing", None
        case "attaching", actions.Found() as found if step.plan.purpose is Purpose.SENSE:
            _start_sensing(step, found)
        case "attaching", actions.Found() as found:
            _take_over(step, found)
        case "running", actions.WaitEnded(outcome, history) if _is_sensors_timeout(step, outcome):
            ledger.history = history
            return outcome
        case "running", actions.WaitEnded(outcome) if outcome.goal == step.plan.goal:
            ledger.job, ledger.history = step.job.beside(step.job.name, step.job.uid or outcome.uid), None
            ledger.ticket = ledger.ticket and ledger.job
            _end_job(step, outcome)
        case "releasing", actions.Found() as found:
            return _release(step, found)
        case "releasing", actions.Released(url, displaced):
            ledger.phase, ledger.url, ledger.retiring = "deleting", url, [*ledger.retiring, *displaced]
        case "submitting" | "deleting", actions.Deleted(still_going, looks):
            ledger.note_usage(*looks)
            ledger.retiring = still_going
            deadline = ledger.deadline if ledger.phase == "submitting" else None
            if still_going:
                return waits.JobGone(job=still_going[0], since=step.now, timeouts=timeouts, deadline=deadline)
        case "submitting", actions.WaitEnded(Outcome(goal="gone", failure=Failure()) as outcome):
            _end_job(step, outcome)
            ledger.phase = "done"  # Its predecessor would not go, and has been waited for once already.
        case "submitting" | "deleting", actions.WaitEnded(Outcome(goal="gone", failure=failure)):
            if failure:
                step.tell("waiting", failure.message)
            ledger.retiring = ledger.retiring[1:]
            if not ledger.times_turned_away:
                ledger.waiting_since = max(ledger.waiting_since, step.now)
        case phase, Failure() as failure if phase not in ("deleting", "done"):
            _end_job(step, Outcome(goal=step.plan.goal, failure=failure))
    return None


def _next_action(step: Step) -> Action:
    """What the phase calls for. A phase that has nothing left to do leads on to the next."""
    ledger = step.ledger
    match ledger.phase:
        case "preparing":
            return actions.Prepare(step.choice)
        case "submitting" if not step.plan.has_work:
            # The job too: an earlier try, which had shards, may have died just after creating it.
            ledger.retiring, ledger.job = [*ledger.retiring, step.job], None
            ledger.phase, ledger.outcome = "deleting", Outcome(goal=step.plan.goal)
            step.tell("done", "There are no shards, so no job is needed")
            return _next_action(step)
        case "submitting":
            return _submit(step)
        case "attaching" | "releasing":
            return actions.Find(step.job)
        case "running" if step.plan.purpose is Purpose.DETACH and step.job.uid:
            ledger.phase, ledger.outcome = "releasing", Outcome(goal=step.plan.goal, uid=step.job.uid)
            return _next_action(step)
        case "running":
            return _wait_for_job(step)
        case "deleting" | "done" if ledger.ticket:
            return actions.Withdraw(ledger.ticket)
        case "deleting" if ledger.retiring:
            return actions.Delete(ledger.retiring)
    assert ledger.outcome
    ledger.phase = "done"
    return ledger.outcome


def _submit(step: Step) -> Action:
    ledger, limit = step.ledger, step.queue_limit
    give_up_at = ledger.waiting_since + limit if ledger.times_turned_away and limit is not None else float("inf")
    if ledger.deadline is not None and step.now >= ledger.deadline:
        failure = Failure(code="deadline", message="The task's execution_timeout passed before its job could start.")
    elif step.plan.problem:
        failure = Failure(code="bad_spec", message=step.plan.problem, action="fail")
    elif ledger.ticket and not _keeps_its_place(step, ledger.ticket):
        return actions.Withdraw(ledger.ticket)
    elif ledger.retiring:
        return actions.Delete(ledger.retiring)
    elif step.choice.code and not step.choice.snapshot_in(ledger):
        return actions.Pack(step.job, step.choice)
    elif step.now >= give_up_at:
        message = f"After {limit:g} s, the cluster still has no room for {step.choice}."
        failure = Failure(code="partition_timeout", message=message)
    elif step.now < ledger.not_before:
        return waits.Pause(until=min(ledger.not_before, give_up_at), deadline=ledger.deadline)
    elif step.choice.priority is not None:
        ledger.ticket = step.job
        return actions.Enqueue(step.job, step.choice)
    else:
        return actions.Create(step.job, step.choice)
    return _react(step, failure) or _next_action(step)


def _keeps_its_place(step: Step, held: JobRef) -> bool:
    """A ticket whose job has been started can start no other, so it may stay until it is given the next one."""
    is_same_queue = (held.conn_id, held.namespace) == (step.job.conn_id, step.job.namespace)
    return step.choice.priority is not None and is_same_queue and (held.uid is not None or held.name == step.job.name)


def _take_over(step: Step, found: actions.Found) -> None:
    """A retry finds what has become of the job that an earlier try was waiting for."""
    ledger, status, saved = step.ledger, found.status, found.handed_over
    ledger.job, ledger.ticket = found.job, ledger.ticket and found.job
    if status and (not status.deleting_since or (status.completed and not saved)):
        ledger.phase = "running"
        step.tell("submitted", f"Taking over {step.job}")
    elif saved and (not saved.failure or saved.failure.is_final):
        _end_job(step, saved)
    else:
        if saved:
            ledger.totals = ledger.totals.including(saved, ledger.waiting_since)
            ledger.note_usage(saved.usage)
        ledger.phase, ledger.retiring, ledger.job = "preparing", [*ledger.retiring, step.job], None
        ledger.waiting_since = step.now


def _start_sensing(step: Step, found: actions.Found) -> None:
    ledger, is_gone = step.ledger, found.status is None or found.status.deleting_since
    if ledger.outcome and is_gone and found.job.uid in (None, ledger.outcome.uid):
        ledger.phase, ledger.job = "done", found.job.beside(found.job.name, ledger.outcome.uid)
    else:
        ledger.phase, ledger.job, ledger.outcome, ledger.totals = "running", found.job, None, Totals()


def _is_sensors_timeout(step: Step, outcome: Outcome) -> bool:
    """It ends the try or the poke, and says nothing of the job."""
    return step.plan.purpose is Purpose.SENSE and outcome.failure is not None and outcome.failure.code == "deadline"


def _wait_for_job(step: Step) -> waits.RunWait:
    ledger, plan, options = step.ledger, step.plan, step.plan.options
    common = {"job": step.job, "since": ledger.waiting_since, "deadline": ledger.deadline}
    common |= {"rules": options.failure_rules, "logs": plan.logs, "progress": options.progress}
    if plan.purpose is Purpose.SENSE:
        return waits.JobFinished(**common, timeouts=options.timeouts)  # type: ignore[arg-type]
    attempts = ledger.policy_restarts + ledger.infra_restarts
    return OWNERS_WAITS[plan.purpose](
        **common,  # type: ignore[arg-type]
        timeouts=options.timeouts.model_copy(update={"partition": step.queue_limit}),
        keep=options.keep,
        ticket=ledger.owner.ticket_name if ledger.ticket else None,
        batch=ledger.submitted.batch if ledger.submitted else None,
        earlier_attempts=attempts,
        allowed_attempts=attempts + 1 + ledger.restarts_left(plan.policy),
        times_turned_away=ledger.times_turned_away,
        earlier_seconds=ledger.totals.on_devices,
        best_step=ledger.totals.metrics.best_step,
    )


def _end_job(step: Step, outcome: Outcome) -> None:
    """Charges the job's restarts and time to the ledger. Then the task concludes, or prepares another job."""
    ledger, plan = step.ledger, step.plan
    infra_left = max(plan.options.infra_restarts - ledger.infra_restarts, 0)
    by_policy = min(outcome.restarts - min(outcome.infra_restarts, infra_left), ledger.restarts_left(plan.policy))
    ledger.policy_restarts += by_policy
    # The controller may replace a deleted pod, whatever the policy says.
    ledger.infra_restarts += outcome.restarts - by_policy
    ledger.restarts += outcome.restarts
    ledger.ipu_seconds += outcome.ipu_seconds
    ledger.story = [*ledger.story, *outcome.story]
    ledger.totals = ledger.totals.including(outcome, ledger.waiting_since)
    ledger.note_usage(outcome.usage)
    failure = judged(outcome.failure, ledger, plan)
    if failure and failure.bad_node:
        ledger.bad_nodes = [*ledger.bad_nodes, failure.bad_node][-NODES_AVOIDED:]
    sequel = sequel_to(failure, ledger, plan)
    step.ending = (outcome, sequel)
    if sequel == "queue" and outcome.ipu_seconds:
        # It has had its devices, so this is a new wait for them.
        ledger.waiting_since, ledger.times_turned_away = step.now, 0
    if failure and sequel != "conclude":
        return _prepare_sequel(step, failure, sequel)
    brief: dict[str, object] = {"failure": failure, "story": [], "metrics": None, "usage": None}
    ledger.phase, ledger.outcome = "releasing" if ledger.job else "deleting", outcome.model_copy(update=brief)
    if failure and failure.action == "skip":
        step.tell("done", f"Skipped by a failure rule: {failure.message}", outcome.ended_at)
    elif failure:
        step.tell("failed", f"Failed: {failure.message}", outcome.ended_at)
    else:
        step.tell("done", "Every instance is ready" if plan.serving else "Done", outcome.ended_at)


def _prepare_sequel(step: Step, failure: Failure, sequel: Sequel) -> None:
    ledger, now, first_pause = step.ledger, step.now, step.plan.options.timeouts.back_off
    ledger.retiring = [*ledger.retiring, *([ledger.job] if ledger.job else [])]
    ledger.phase, ledger.job = "preparing", None
    if sequel == "queue":
        ledger.not_before = now + back_off(first_pause, ledger.times_turned_away)
        ledger.times_turned_away += 1
    elif sequel == "fallback":
        ledger.choice, ledger.times_turned_away, ledger.waiting_since, ledger.not_before = ledger.choice + 1, 0, now, 0
    else:
        ledger.not_before = now + back_off(first_pause, ledger.policy_restarts + ledger.infra_restarts)
        ledger.waiting_since, ledger.restarts = ledger.not_before, ledger.restarts + 1
        ledger.policy_restarts += sequel == "policy"
        ledger.infra_restarts += sequel == "infrastructure"
    # The story has told of a failed pod already.
    why = "" if failure.code in ("job_failed", "hung") and failure.pod else f"{failure.message} "
    where = f" to {step.choice} on {step.choice.conn_id}" if sequel == "fallback" else ""
    step.tell("restarting" if sequel in ("policy", "infrastructure") else "waiting", f"{why}{SEQUELS[sequel]}{where}")


def _release(step: Step, found: actions.Found) -> Action | None:
    """The outcome is known, so the job is published, retained or deleted."""
    ledger, plan, status = step.ledger, step.plan, found.status
    assert ledger.outcome
    failure, is_gone = ledger.outcome.failure, status is None or status.deleting_since
    if plan.purpose in (Purpose.SERVE, Purpose.DETACH) and not failure:
        if is_gone:
            return _react(step, Failure(code="deleted", message=f"{step.job} was deleted by someone else."))
        serving = ledger.submitted and ledger.submitted.serving
        return actions.Publish(step.job, serving) if serving else actions.Retain(step.job, "detached")
    # A sensor does for a detached job what its task would have done, and leaves any other alone.
    keep = keep_of_detached(status, ledger.owner) if plan.purpose is Purpose.SENSE else plan.options.keep
    if keep and status and not is_gone and is_kept(keep, failure):
        return actions.Retain(found.job, "kept", kept_until(status, step.now))
    ledger.phase, ledger.retiring = "deleting", [*ledger.retiring, *([found.job] if keep else [])]
    return None
