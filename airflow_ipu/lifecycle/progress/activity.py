"""What one pod's output has shown of its life. A stored format."""

from __future__ import annotations

from typing import NamedTuple

from pydantic import Field

from airflow_ipu.lifecycle.progress.training import Training
from airflow_ipu.lifecycle.records.outcome import Failure
from airflow_ipu.lifecycle.records.stored import compact_record

# A node whose clock seems this close is taken to be right, since a status has only whole seconds.
CLOCK_TOLERANCE = 3
MAX_RANKS = 1024
OVERDUE_SECONDS = 15


class Advance(NamedTuple):
    at: float
    # None in a report that has no step.
    step: float | None


@compact_record
class Activity:
    # By our own clock, as the output was read. So time in which nobody read it never counts against the job.
    heard_at: float = 0
    advanced_at: float = 0
    # A fresh read has shown all that the pod had written by then.
    checked_at: float = 0
    # The newest step of each MPI rank, by its tag.
    steps: dict[str, float] = Field(default_factory=dict)
    # By the log's own timestamps, set right by `clock_lag`.
    last_output_at: float = 0
    last_line_at: float = 0
    output_at_advance: float = 0
    first: Advance | None = None
    last: Advance | None = None
    advances: int = 0
    longest_gap: float = 0
    training: Training = Field(default_factory=Training)
    # Its step has gone back, as a bar's does in each epoch.
    has_counted_anew: bool = False
    clock_lag: float | None = None
    # From a rule with while_running.
    alarm: Failure | None = None

    def bound_lag(self, at_most: float | None) -> None:
        if at_most is not None and (self.clock_lag is None or at_most < self.clock_lag):
            self.clock_lag = round(at_most, 3)

    def cluster_time(self, stamp: float, now: float) -> float:
        self.bound_lag(now - stamp)
        return stamp + (self.clock_lag if self.clock_lag and abs(self.clock_lag) > CLOCK_TOLERANCE else 0)

    def see_report(self, rank: str, step: float | None, at: float, now: float) -> None:
        """One with no step must have a new value."""
        # Against the step before it, and not the highest: a bar may count from 0 again in each epoch.
        has_advanced = step is None or rank not in self.steps or step > self.steps[rank]
        self.has_counted_anew |= step is not None and step < self.steps.get(rank, step)
        if step is not None and (rank in self.steps or len(self.steps) < MAX_RANKS):
            self.steps[rank] = step
        if not has_advanced:
            return
        self.see_life(at, now)
        if step is not None and self.last and self.last.step is None:
            self.first = self.last = None
            self.advances = 0
        # Ranks may each report the same step.
        if self.last and self.steps and step in (None, self.last.step):
            return
        # Drawings that were held back come at one time, which is that of the last.
        is_of_one_piece = self.last is not None and self.last.at == round(at, 3)
        self.last = Advance(round(at, 3), step)
        self.advances += not is_of_one_piece
        self.first = self.last if self.advances == 1 else self.first

    def see_life(self, at: float, now: float) -> None:
        if self.last:
            self.longest_gap = max(round(at - self.output_at_advance, 3), self.longest_gap)
        self.advanced_at = now
        self.output_at_advance = at

    @property
    def overdue_at(self) -> float | None:
        """When its next report is much later than any before it."""
        return self.advanced_at + 2 * self.longest_gap + OVERDUE_SECONDS if self.last else None

    def reaches(self, total: float) -> float | None:
        """When, at its pace so far."""
        first = self.first
        last = self.last
        if not (first and last) or first.step is None or last.step is None or last.step <= first.step:
            return None
        return last.at + max(total - last.step, 0) * (last.at - first.at) / (last.step - first.step)

    def forget_steps(self) -> None:
        self.steps = {}
        self.first = self.last = None
        self.advances = 0
        self.has_counted_anew = False

    def start_over(self, now: float) -> None:
        """Output may have been missed, so the watchdog counts from here."""
        self.heard_at = self.advanced_at = self.output_at_advance = now
