"""Reads a running pod's output for signs of life, for its metrics, and for the rules that act at once."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Sequence

from airflow_ipu.kinds.objects import seconds
from airflow_ipu.lifecycle.job.history import History, PodRun
from airflow_ipu.lifecycle.job.rules import MPI_TAG
from airflow_ipu.lifecycle.logs.output import readable
from airflow_ipu.lifecycle.logs.patterns import PatternTooSlow, search
from airflow_ipu.lifecycle.progress.metrics import (
    STEP,
    Metrics,
    Values,
    highest,
    marked_values,
    numbers_in,
)
from airflow_ipu.lifecycle.records.outcome import Failure
from airflow_ipu.lifecycle.records.waits import RunWait
from airflow_ipu.runtime.logs.task_log import TaskLog
from airflow_ipu.spec.in_pod.marks import PROGRESS as PROGRESS_MARK

LINE_SECONDS = 0.05
# A pattern is given up once its slow matches have taken this long, plus this share of the time that has passed.
SLOW_MATCH_SECONDS = 0.002
ALLOWED_SECONDS = 0.5
ALLOWED_SHARE = 0.01
# Of a progress bar's drawings that arrive together, so many are read.
DRAWINGS_READ = 8
SHARDS_DONE = "shards_done"
# A job may print this many lines as it starts, before its pattern is doubted.
LINES_BEFORE_DOUBT = 500


class Monitor:
    """For one job."""

    def __init__(
        self, wait: RunWait, history: History, log: TaskLog, on_report: Callable[[], None], wake: Callable[[], None]
    ) -> None:
        """`wake` is called when the verdict on the job may have changed."""
        self._history = history
        self._log = log
        self._on_report = on_report
        self._wake = wake
        self._pattern = wait.progress.pattern if wait.progress else None
        self._is_batch = wait.batch is not None
        history.total = wait.batch.count if wait.batch else wait.progress.total if wait.progress else None
        self._rules = [rule for rule in wait.rules if rule.while_running]
        self._began = time.monotonic()
        self._slow_seconds = defaultdict[str, float](float)
        self._given_up: set[str] = set()
        self._has_warned = False
        self._lines_without_report = 0

    def see_output(self, pod: PodRun, stamp: str, text: bytes, secrets: Sequence[str]) -> None:
        """Any new bytes. A line's last drawing is left to `see_line`, since MPI may have split it."""
        activity = pod.activity
        now = time.time()
        at = activity.cluster_time(seconds(stamp) or now, now) if stamp else now
        is_bar = b"\r" in text
        # The end of an ordinary line may simply have come in the next read.
        if stamp or is_bar:
            activity.last_output_at = max(at, activity.last_output_at)
        activity.heard_at = now
        activity.last_line_at = at if stamp else activity.last_line_at
        if self._history.silent_since:
            self._wake()
        if is_bar and (self._pattern or self._rules or PROGRESS_MARK.encode() in text):
            drawings = [each for each in text.split(b"\r")[:-1] if each]
            stride = len(drawings) // DRAWINGS_READ + 1
            for to_come, drawing in zip(range(len(drawings))[::-1], drawings, strict=True):
                if to_come % stride == 0 or PROGRESS_MARK.encode() in drawing:
                    self.see_line(pod, readable(drawing, secrets))

    def see_line(self, pod: PodRun, line: str) -> None:
        if not (self._pattern or self._rules or PROGRESS_MARK in line):
            return
        tag = MPI_TAG.match(line)
        text = MPI_TAG.sub("", line)
        reports = list(filter(None, self._values_in(text)))
        for values in reports:
            self._report(pod, tag[0].partition("<")[0] if tag else "", values)
        if self._history.metrics is None:
            self._lines_without_report += 1
            if self._lines_without_report == LINES_BEFORE_DOUBT:
                self.warn_if_never_matched()
        for rule in () if pod.activity.alarm else self._rules:
            if self._search(rule.log_pattern or "", text) is not None:
                message = f"Pod {pod.name} printed a line that a failure rule matches: {text[:500]!r}. {rule.advice}"
                alarm = Failure(
                    code="job_failed", action=rule.action, reason="LogPattern", pod=pod.name, message=message.strip()
                )
                alarm.bad_node = pod.node if rule.avoid_node else None
                return self.raise_alarm(pod, alarm)

    def raise_alarm(self, pod: PodRun, alarm: Failure) -> None:
        pod.activity.alarm = alarm
        self._wake()

    def warn_if_never_matched(self) -> None:
        history = self._history
        if not self._pattern or history.metrics or history.pattern_is_too_slow or "no match" in history.told:
            return
        history.told.append("no match")
        text = (
            f"Warning: no line has matched the progress pattern {self._pattern!r:.200}. "
            "Until one does, there are no metrics, and stall_after does not apply"
        )
        self._log.tell(history.timeline, "running", text)

    def _values_in(self, text: str) -> list[Values]:
        try:
            if reports := marked_values(text):
                return reports
        except ValueError as error:
            if not self._has_warned:
                self._has_warned = True
                self._log.say(f"Warning: {PROGRESS_MARK} must be followed by a JSON object, but {error}")
            return []
        groups = self._search(self._pattern, text) if self._pattern else None
        return [numbers_in(groups)] if groups else []

    def _report(self, pod: PodRun, rank: str, values: Values) -> None:
        activity = pod.activity
        is_first = pod.activity.last is None
        if self._is_batch:
            values = self._with_shards_as_step(values)
        activity.see_report(rank, values.get(STEP), activity.last_output_at, time.time())
        self._history.metrics = self._history.metrics or Metrics()
        self._history.metrics.add(activity.last_output_at, values)
        self._on_report()
        if is_first:
            self._wake()

    def _with_shards_as_step(self, values: Values) -> Values:
        """Each instance counts all the shards that it knows to be done, and some know sooner than others."""
        done = values.pop(SHARDS_DONE, None)
        own = {name: value for name, value in values.items() if name != STEP}
        known = self._history.metrics.last.get(STEP) if self._history.metrics else None
        return own if done is None else own | {STEP: highest(done, known)}

    def _search(self, pattern: str, text: str) -> dict[str, str | None] | None:
        if pattern in self._given_up:
            return None
        began = time.thread_time()
        try:
            groups = search(pattern, text, LINE_SECONDS)
            took = time.thread_time() - began
        except PatternTooSlow:
            groups = None
            took = LINE_SECONDS
        if took > SLOW_MATCH_SECONDS:
            self._slow_seconds[pattern] += took
            if self._slow_seconds[pattern] > ALLOWED_SECONDS + ALLOWED_SHARE * (time.monotonic() - self._began):
                self._give_up(pattern)
        return groups

    def _give_up(self, pattern: str) -> None:
        self._given_up.add(pattern)
        self._history.pattern_is_too_slow |= pattern == self._pattern
        also = ", and neither are stall_after and start_within" if pattern == self._pattern else ""
        self._log.say(f"Warning: the pattern {pattern!r:.200} is too slow, so it is no longer used{also}")
