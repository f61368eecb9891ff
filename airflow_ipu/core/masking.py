"""Hides a job's secrets from its output.

Only the worker knows which values are secret. It notes their places in the spec, so that a triggerer can read
them back from the job and no secret has to travel in trigger arguments.
"""

from __future__ import annotations

import functools
import json
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from airflow_ipu.core.naming import SECRETS_ANNOTATION

MASK = "***"
# Masking anything shorter would shred the log and hide nothing.
SHORTEST_SECRET = 4

Path = list[str | int]
Redact = Callable[[str, str | None], str]


def _texts(node: Any, path: Path) -> Iterator[tuple[Path, str, str | None]]:
    children = node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
    for key, child in children:
        if isinstance(child, str):
            yield [*path, key], child, node.get("name") if key == "value" else None
        else:
            yield from _texts(child, [*path, key])


def secret_places(spec: Mapping[str, Any], redact: Redact) -> str:
    """Where `redact(text, variable_name)` hides something in `spec`, as an annotation's value."""
    places = []
    for path, stored, name in _texts(spec, []):
        for unescape in {False, "$$" in stored}:
            text = stored.replace("$$", "$") if unescape else stored
            hidden = redact(text, name)
            if hidden != text and (found := re.fullmatch("(.+?)".join(map(re.escape, hidden.split(MASK))), text, re.S)):
                places += [[path, unescape, *found.span(group + 1)] for group in range(len(found.groups()))]
    return json.dumps(places, separators=(",", ":"))


def secrets_of(body: Mapping[str, Any]) -> tuple[str, ...]:
    places = body["metadata"].get("annotations", {}).get(SECRETS_ANNOTATION)
    if not places:
        return ()
    found: set[str] = set()
    try:
        for path, unescape, start, end in json.loads(places):
            stored: Any = functools.reduce(operator.getitem, path, body["spec"])
            secret = (stored.replace("$$", "$") if unescape else stored)[start:end]
            found |= {secret, secret.replace("$", "$$"), json.dumps(secret)[1:-1], *secret.splitlines()}
    except (LookupError, TypeError, ValueError, AttributeError):
        pass  # Someone edited the job; what was found still counts.
    return tuple(sorted((text for text in found if len(text) >= SHORTEST_SECRET), key=len, reverse=True))


def masked(text: str, secrets: Iterable[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, MASK)
    return text
