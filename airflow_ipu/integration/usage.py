"""Gathers what Airflow's database knows of jobs' usage. Tasks and triggers never import this."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterable, Iterator

from pydantic import ValidationError

from airflow_ipu.integration import database
from airflow_ipu.lifecycle.history import History
from airflow_ipu.lifecycle.usage import JobUsage, merged
from airflow_ipu.runtime.accounting import USAGE_PREFIX, first_key_at
from airflow_ipu.runtime.store import HISTORY_XCOM, USAGE_XCOM, Usages
from airflow_ipu.spec.naming import TaskKey


def jobs_since(since: float, in_cluster: Collection[JobUsage]) -> dict[str, JobUsage]:
    """By UID. `in_cluster` are the jobs that are still there."""
    recent = database.own_xcoms(USAGE_XCOM, since=since)
    looks = [*in_cluster, *_in_variables(database.variables(USAGE_PREFIX, from_key=first_key_at(since)))]
    # The task of a service may have ended long before.
    older = database.own_xcoms(USAGE_XCOM, places=_places_of(looks) - recent.keys())
    looks += _in_ledgers([*recent.values(), *older.values()])
    cut_off = [job for job in merged(looks).values() if job.times is None or job.times.going_on]
    return merged([*looks, *_in_histories(_places_of(cut_off))])


def jobs_of(place: TaskKey, history: History) -> dict[str, JobUsage]:
    """Those that the task instance has made or followed, over all its tries."""
    looks = [*_in_ledgers(database.own_xcoms(USAGE_XCOM, places={place}).values()), *filter(None, [history.usage])]
    uids = {look.uid for look in looks}
    for job in merged(looks).values():
        if not job.is_released:
            # Another task, or the reaper, may have ended it.
            looks += _in_ledgers(database.own_xcoms(USAGE_XCOM, since=job.seen_at, mentioning=job.uid).values())
            looks += _in_variables(database.variables(USAGE_PREFIX, suffix=job.uid))
    return merged(look for look in looks if look.uid in uids)


def _places_of(jobs: Iterable[JobUsage]) -> set[TaskKey]:
    return {job.owner.key for job in jobs if job.owner}


def _in_ledgers(texts: Iterable[str]) -> Iterator[JobUsage]:
    for text in texts:
        yield from Usages.model_validate_json(text).jobs


def _in_variables(texts: Iterable[str]) -> Iterator[JobUsage]:
    for text in texts:
        # Anyone who may edit Variables may have changed one.
        with contextlib.suppress(ValidationError):
            yield JobUsage.model_validate_json(text or "")


def _in_histories(places: set[TaskKey]) -> Iterator[JobUsage]:
    for text in database.own_xcoms(HISTORY_XCOM, places=places).values():
        if usage := History.model_validate_json(text).usage:
            yield usage
