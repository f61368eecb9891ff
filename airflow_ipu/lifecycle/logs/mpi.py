r"""Puts the lines of Open MPI's ranks together again.

With --tag-output, mpirun tags each chunk that it reads, and not each line. So a long line comes in pieces, with other
ranks' output between them:

    [1,0]<stdout>:the first 4 KiB[1,1]<stdout>:another rank's line\n[1,0]<stdout>:the rest\n

The container runtime adds a second layer: it passes on a long line of standard output in pieces too, and a line of
standard error may come between two of those, even in the middle of a tag.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator

from airflow_ipu.lifecycle.logs.output import DAMAGE, RESULT_MARK, append_bounded

_TAG = re.compile(rb"(\[\d+,\d+\]<std(?:out|err)>:)")
_STREAM = slice(-5, -2)
# containerd's pieces are 16 KiB by default.
SHORTEST_PIECE = 8192
# Past this, the oldest unfinished line is given up.
MAX_HELD_BYTES = 8 * 1024 * 1024


class RankLines:
    """Takes a pod's lines, and gives them back whole, each with one tag. Those of other programs pass unchanged."""

    def __init__(self) -> None:
        # By stream: output that the runtime has broken off.
        self._broken_off: dict[bytes, bytearray] = {}
        self._may_be_broken_off: set[bytes] = set()
        # By tag: a rank's line that has no end yet.
        self._unfinished: dict[bytes, bytearray] = {}
        # The streams and tags whose text may not be all their own.
        self._in_doubt: set[bytes] = set()

    @property
    def holds_a_result(self) -> bool:
        return any(RESULT_MARK in held for held in (*self._broken_off.values(), *self._unfinished.values()))

    def feed(self, line: bytes) -> Iterator[bytes]:
        if not (self._broken_off or _TAG.match(line)):
            yield line
            return
        runs = self._runs(line)
        is_in_doubt = self._may_be_mixed(line, runs) or DAMAGE in line
        for stream, text in runs:
            append_bounded(self._broken_off.setdefault(stream, bytearray()), text)
        if is_in_doubt:
            self._in_doubt |= self._broken_off.keys() | self._unfinished.keys()
        yield from self._split(runs[-1][0])

    def flush(self) -> Iterator[bytes]:
        """What is left when the log has ended."""
        while self._broken_off:
            yield from self._split(next(iter(self._broken_off)))
        for tag in list(self._unfinished):
            yield self._take(tag)

    def _runs(self, line: bytes) -> list[tuple[bytes, bytes]]:
        """The line in parts, each from one of the two streams."""
        untagged, pieces = _pieces(line)
        parts = [(next(iter(self._broken_off)), untagged)] if untagged or not pieces else []
        parts += [(tag[_STREAM], tag + text) for tag, text in pieces]
        runs = itertools.groupby(parts, key=lambda part: part[0])
        return [(stream, b"".join(text for _, text in run)) for stream, run in runs]

    def _may_be_mixed(self, line: bytes, runs: list[tuple[bytes, bytes]]) -> bool:
        """A stream goes on with no tag from where it broke off, so that can be told only at a line's start."""
        mixed = len(self._may_be_broken_off) > 1 and not _TAG.match(line)
        for index, (stream, text) in enumerate(runs):
            mixed |= index > 0 and stream in self._may_be_broken_off
            mixed |= len(text) >= SHORTEST_PIECE and bool(self._may_be_broken_off - {stream})
            self._may_be_broken_off.add(stream)
        if not mixed:
            self._may_be_broken_off.remove(runs[-1][0])
        return mixed

    def _split(self, stream: bytes) -> Iterator[bytes]:
        """The stream has come to a newline, which ends only the last piece before it."""
        line = bytes(self._broken_off.pop(stream))
        is_in_doubt = stream in self._in_doubt or DAMAGE in line
        self._in_doubt.discard(stream)
        untagged, pieces = _pieces(line)
        if untagged or not pieces:
            yield untagged
        for tag, text in pieces:
            if text.startswith(RESULT_MARK) and RESULT_MARK not in self._unfinished.get(tag, RESULT_MARK):
                yield self._take(tag)
            append_bounded(self._unfinished.setdefault(tag, bytearray()), text)
            if is_in_doubt:
                self._in_doubt.add(tag)
        if pieces:
            yield self._take(pieces[-1][0])
        while sum(map(len, self._unfinished.values())) > MAX_HELD_BYTES:
            oldest = next(iter(self._unfinished))
            self._in_doubt.add(oldest)
            yield self._take(oldest)

    def _take(self, tag: bytes) -> bytes:
        line = tag + self._unfinished.pop(tag)
        if tag not in self._in_doubt:
            return line
        self._in_doubt.remove(tag)
        # A result that has lost or gained a piece may still be valid JSON, so it is marked.
        return line.replace(RESULT_MARK, RESULT_MARK + DAMAGE, 1)


def _pieces(line: bytes) -> tuple[bytes, list[tuple[bytes, bytes]]]:
    """What comes before the first tag, and each tag with its text."""
    untagged, *rest = _TAG.split(line)
    return untagged, list(zip(rest[::2], rest[1::2], strict=True))
