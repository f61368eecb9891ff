"""The usage report: device-hours and goodput, by DAG or by label, over time."""

from __future__ import annotations

import csv
import io
import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime

from airflow_ipu.lifecycle.usage import JobUsage

HOUR = 3600
# The shortest of these that gives no more periods than that is used.
PERIOD_LENGTHS = (60, 600, HOUR, 6 * HOUR, 24 * HOUR, 7 * 24 * HOUR, 28 * 24 * HOUR)
MOST_PERIODS = 31
LONGEST_REPORT = 2 * 366 * 24 * HOUR
BY_DAG = "dag"


@dataclass
class Line:
    # A DAG's id or a label's value. None for jobs without that label.
    group: str | None
    accelerator: str
    jobs: int = 0
    hours: float = 0
    # The hours of jobs that something followed. Of others, the useful share is unknown.
    followed_hours: float = 0
    useful_hours: float = 0
    goodput: float | None = None
    share_of_cluster: float | None = None


@dataclass
class Period:
    start: float
    end: float
    lines: list[Line]


@dataclass
class Report:
    kubernetes_conn_id: str
    since: float
    until: float
    by: str
    cluster_ipus: int | None
    ipu_hours: float
    totals: list[Line]
    periods: list[Period]
    # What else it could be made for.
    labels: list[str]
    connections: list[str]
    notes: list[str] = field(default_factory=list)


def report(
    jobs: Collection[JobUsage], conn_id: str, since: float, until: float, by: str, cluster_ipus: int | None
) -> Report:
    recent = [job for job in jobs if job.seen_at >= since]
    here = [job for job in recent if job.conn_id == conn_id]
    length = next((each for each in PERIOD_LENGTHS if (until - since) / each <= MOST_PERIODS), PERIOD_LENGTHS[-1])
    spans = [
        (max(start, since), min(start + length, until))
        for start in range(int(since // length) * length, math.ceil(until), length)
    ]
    totals = _lines(here, since, until, by, cluster_ipus)
    return Report(
        conn_id,
        since,
        until,
        by,
        cluster_ipus,
        ipu_hours=sum(line.hours for line in totals if line.accelerator == "ipu"),
        totals=totals,
        periods=[Period(start, end, _lines(here, start, end, by, cluster_ipus)) for start, end in spans],
        labels=sorted({name for job in here for name in job.labels}),
        connections=sorted({conn_id, *(job.conn_id for job in recent)}),
    )


def _lines(jobs: Sequence[JobUsage], since: float, until: float, by: str, cluster_ipus: int | None) -> list[Line]:
    groups: dict[tuple[str | None, str], list[JobUsage]] = defaultdict(list)
    for job in jobs:
        if job.owner and job.submitted_at < until and job.seen_at > since:
            groups[job.owner.dag_id if by == BY_DAG else job.labels.get(by), job.accelerator].append(job)
    lines = [_summed(Line(*key), its_jobs, since, until) for key, its_jobs in groups.items()]
    for line in lines:
        if cluster_ipus and line.accelerator == "ipu":
            line.share_of_cluster = line.hours * HOUR / (cluster_ipus * (until - since))
    return sorted((line for line in lines if line.jobs), key=lambda line: (line.accelerator != "ipu", -line.hours))


def _summed(line: Line, jobs: Sequence[JobUsage], since: float, until: float) -> Line:
    for job in jobs:
        if hours := job.device_seconds(since, until) / HOUR:
            line.jobs, line.hours = line.jobs + 1, line.hours + hours
            if (useful := job.useful_device_seconds) is not None:
                line.followed_hours += hours
                # A job's useful time is spread evenly over its life.
                line.useful_hours += hours * useful / job.device_seconds()
    line.goodput = line.useful_hours / line.followed_hours if line.followed_hours else None
    return line


def moment(at: float) -> str:
    return f"{datetime.fromtimestamp(at, UTC):%Y-%m-%d %H:%M}"


def as_csv(usage: Report) -> str:
    """A row for each period and group."""
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow(
        [
            "start_utc",
            "end_utc",
            _as_text_cell(usage.by),
            "accelerator",
            "jobs",
            "hours",
            "useful_hours",
            "goodput",
            "cluster_ipus",
        ]
    )
    for period in usage.periods:
        for line in period.lines:
            numbers = (line.jobs, line.hours, line.useful_hours, line.goodput, usage.cluster_ipus)
            writer.writerow(
                [
                    moment(period.start),
                    moment(period.end),
                    _as_text_cell(line.group or ""),
                    _as_text_cell(line.accelerator),
                    *("" if number is None else f"{number:.6f}".rstrip("0").rstrip(".") for number in numbers),
                ]
            )
    return text.getvalue()


def _as_text_cell(text: str) -> str:
    """A spreadsheet takes a cell that starts with one of these for a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
