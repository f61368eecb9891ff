"""What the API server and the command line read from Airflow's database. Tasks and triggers never import this."""

from __future__ import annotations

import json
from collections.abc import Collection
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import Text, cast, select

from airflow_ipu.integration import compat, internals
from airflow_ipu.integration.internals import DagRun, Pool, TaskInstance, XComModel, create_session
from airflow_ipu.integration.store import is_own_record
from airflow_ipu.lifecycle.ownership import ENDED, TaskFacts
from airflow_ipu.spec.naming import TaskRef

Place = tuple[str, str, str, int]


def place_of(task: TaskRef) -> Place:
    return task.dag_id, task.run_id, task.task_id, task.map_index


def task_facts(places: Collection[Place]) -> dict[Place, TaskFacts]:
    ti, facts = TaskInstance, dict[Place, TaskFacts]()
    columns = (ti.dag_id, ti.run_id, ti.task_id, compat.map_index_column(), ti.state, DagRun.state, ti.max_tries)
    query = select(*columns).join(ti.dag_run)
    for index, column in enumerate(columns[:3]):
        query = query.where(column.in_({place[index] for place in places}))
    with create_session() as session:
        for dag_id, run_id, task_id, map_index, state, run_state, max_tries in session.execute(query):
            place = (dag_id, run_id, task_id, map_index)
            # A task in a loop has a row for each iteration, and counts as ended only when all have.
            if other := facts.get(place):
                facts[place] = TaskFacts(state if other.state in ENDED else other.state, run_state)
            else:
                facts[place] = TaskFacts(state, run_state, max_tries)
    return facts


def look_up(task: TaskRef) -> TaskFacts | None:
    return task_facts([place_of(task)]).get(place_of(task))


def _is_xcom(place: Place, keys: Collection[str]) -> list[Any]:
    columns = (XComModel.dag_id, XComModel.run_id, XComModel.task_id, XComModel.map_index)
    return [XComModel.key.in_(keys), *(column == value for column, value in zip(columns, place, strict=True))]


def xcoms(place: Place, keys: Collection[str]) -> dict[str, Any]:
    with create_session() as session:
        return {row.key: _value_of(row) for row in session.scalars(select(XComModel).where(*_is_xcom(place, keys)))}


def own_xcoms(
    key: str, *, places: Collection[Place] | None = None, since: float = 0, mentioning: str = ""
) -> dict[Place, str]:
    """One of the provider's own XComs, of many task instances."""
    columns = (XComModel.dag_id, XComModel.run_id, XComModel.task_id, XComModel.map_index)
    query = select(*columns, XComModel.value).where(XComModel.key == key)
    query = query.where(XComModel.timestamp >= datetime.fromtimestamp(max(since, 0), UTC))
    if mentioning:
        query = query.where(cast(XComModel.value, Text).contains(mentioning, autoescape=True))
    for index, column in enumerate(columns[:3] if places is not None else ()):
        query = query.where(column.in_({place[index] for place in places or ()}))
    with create_session() as session:
        rows = (((dag, run, task, index), value) for dag, run, task, index, value in session.execute(query))
        return {place: value for place, value in rows if is_own_record(value) and (places is None or place in places)}


def variables(prefix: str, *, from_key: str = "", suffix: str = "") -> list[str]:
    """The values of those whose keys match."""
    model = internals.VariableModel
    query = select(model).where(model.key.startswith(prefix, autoescape=True), model.key.endswith(suffix))
    with create_session() as session:
        # Compared here, since a database may sort text in another way.
        return [row.val for row in session.scalars(query) if row.key >= from_key]


def ended_at(place: Place) -> float | None:
    ti = TaskInstance
    columns = (ti.dag_id, ti.run_id, ti.task_id, compat.map_index_column())
    query = select(ti.end_date).where(*(column == value for column, value in zip(columns, place, strict=True)))
    with create_session() as session:
        return max((end.timestamp() for end in session.scalars(query) if end), default=None)


def has_xcom(place: Place, key: str) -> bool:
    with create_session() as session:
        return session.scalars(select(XComModel.key).where(*_is_xcom(place, [key]))).first() is not None


def _value_of(row: Any) -> Any:
    return row.value if is_own_record(row.value) else internals.XCom.deserialize_value(row)


def task_state(place: Place, key: str) -> str | None:
    """None too where a backend holds the value, or this version of Airflow has no such store."""
    if not compat.HAS_STATE_STORES:
        return None
    state = internals.TaskState
    columns = (state.dag_id, state.run_id, state.task_id, compat.state_index_column(), state.key)
    query = select(state.value).where(*(column == value for column, value in zip(columns, (*place, key), strict=True)))
    with create_session() as session:
        value = json.loads(session.scalars(query).first() or "null")
    return value if is_own_record(value) else None


def size_pool(name: str, slots: int) -> None:
    # A deferred task holds its IPUs, so it must hold its slots too.
    Pool.create_or_update_pool(name, slots, "One slot for each IPU", include_deferred=True)
