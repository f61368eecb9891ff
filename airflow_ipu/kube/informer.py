"""One list and one watch of a collection, shared by any number of listeners."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import json
import logging
import random
import time
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Generic, Literal, TypeVar

from airflow_ipu.kube.client import Client, Json
from airflow_ipu.kube.errors import ApiError, KubeError

log = logging.getLogger(__name__)

T = TypeVar("T")
# "missed": it went while the watch was down, so its last state is unknown.
Change = Literal["present", "deleted", "missed"]
Listener = Callable[[T, Change], None]

# The server is asked to end each watch after a minute, so a longer silence means a dead connection.
WATCH_SECONDS = 60
SILENCE_SECONDS = 75
# How long a refusal is taken for a passing one, before a watch has ever been allowed.
FIRST_REFUSAL_SECONDS = 45


class Informer(Generic[T]):
    def __init__(
        self,
        client: Client,
        path: str,
        read: Callable[[Json], T | None],
        key: Callable[[T], str],
        needles: tuple[bytes, ...] = (),
        selector: str | None = None,
    ) -> None:
        """`read` keeps what matters of an object, or nothing. Events with none of `needles` are not even parsed."""
        self._client, self._path, self._read, self._key = client, path, read, key
        self._needles = (*needles, b'"BOOKMARK"', b'"ERROR"') if needles else ()
        self._selector = selector
        self._by_uid: dict[str, T] = {}
        self._by_key: dict[str, dict[str, T]] = {}
        self._listeners: dict[str | None, list[Listener[T]]] = {}
        self._listed = asyncio.Event()
        self._broken = self._has_watched = False
        self.error: KubeError | None = None
        # Called when the watch has begun again from a new list, or has been given up.
        self.on_gap: set[Callable[[], None]] = set()
        # An empty context, or the triggerer would send these logs to whichever task came first.
        self._task = asyncio.create_task(self._run(), context=contextvars.Context())

    async def close(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])

    async def listed(self) -> None:
        await self._listed.wait()
        self.check()

    def check(self) -> None:
        """Raises if the server has refused us for too long. An outage is waited out."""
        if self._broken and self.error:
            raise self.error

    def all(self) -> list[T]:
        return list(self._by_uid.values())

    def get(self, key: str) -> list[T]:
        return list(self._by_key.get(key, {}).values())

    def add_listener(self, key: str | None, listener: Listener[T]) -> None:
        """Tells `listener` of the objects under `key` (None for all), as they are now and as they change."""
        self._listeners.setdefault(key, []).append(listener)
        for item in self.all() if key is None else self.get(key):
            listener(item, "present")

    def remove_listener(self, key: str | None, listener: Listener[T]) -> None:
        if listener in self._listeners.get(key, ()):
            self._listeners[key].remove(listener)
            if not self._listeners[key]:
                del self._listeners[key]

    @contextlib.contextmanager
    def listening(self, key: str | None, listener: Listener[T]) -> Iterator[None]:
        try:
            self.add_listener(key, listener)
            yield
        finally:
            self.remove_listener(key, listener)

    async def _run(self) -> None:
        failures, refused_since = 0, None
        while True:
            try:
                version = await self._list()
                while True:
                    began = time.monotonic()
                    async for event in self._watch(version):
                        version = event["object"]["metadata"]["resourceVersion"]
                        if event["type"] != "BOOKMARK":
                            self._store(event["object"], "deleted" if event["type"] == "DELETED" else "present")
                        failures, refused_since = 0, None
                    failures = 0
                    await asyncio.sleep(max(0, began + 1 - time.monotonic()))
            except Exception as error:
                self.error = error if isinstance(error, KubeError) else KubeError(f"Watching {self._path}: {error!r}")
                failures += 1
                if self.error.transient or (isinstance(error, ApiError) and error.status == 410):
                    refused_since = None
                else:
                    refused_since = refused_since or time.monotonic()
                    self._give_up_after(refused_since)
                if failures % 10 == 3:
                    log.warning("%s. Trying again.", self.error)
                pause = random.uniform(0.5, 1) * min(0.2 * 2 ** min(failures, 6), 10)
                await asyncio.sleep(max(pause, getattr(error, "retry_after", 0)))

    def _give_up_after(self, refused_since: float) -> None:
        if time.monotonic() - refused_since >= (self._client.retry_for if self._has_watched else FIRST_REFUSAL_SECONDS):
            self._broken = True
            self._announce_gap()

    def _announce_gap(self) -> None:
        self._listed.set()
        for wake in list(self.on_gap):
            wake()

    async def _list(self) -> str:
        missed = set(self._by_uid)
        async for page in self._client.pages(self._path, retry_for=0, labelSelector=self._selector):
            for raw in page.pop("items"):
                missed.discard(raw["metadata"]["uid"])
                self._store(raw, "present")
        for uid in missed:
            self._tell(uid, self._by_uid[uid], "missed")
        self._announce_gap()
        return page["metadata"]["resourceVersion"]

    async def _watch(self, version: str) -> AsyncIterator[Json]:
        params = {
            "watch": "true",
            "resourceVersion": version,
            "allowWatchBookmarks": "true",
            "labelSelector": self._selector,
        }
        params["timeoutSeconds"] = str(WATCH_SECONDS)
        async with self._client.open("GET", self._path, params, silence=SILENCE_SECONDS) as content:
            self.error, self._broken, self._has_watched = None, False, True
            rest = b""
            async for chunk in content.iter_any():
                *lines, rest = (rest + chunk).split(b"\n")
                for line in lines:
                    if self._needles and not any(needle in line for needle in self._needles):
                        continue
                    event = json.loads(line)
                    if event["type"] == "ERROR":
                        raise ApiError(
                            f"WATCH {self._path}",
                            event["object"].get("code", 500),
                            json.dumps(event["object"]).encode(),
                        )
                    yield event

    def _store(self, raw: Json, change: Change) -> None:
        uid, item = raw["metadata"]["uid"], self._read(raw)
        old = self._by_uid.get(uid)
        if old is not None and (item is None or self._key(old) != self._key(item)):
            self._tell(uid, old, "missed")
        if item is not None:
            self._tell(uid, item, change)

    def _tell(self, uid: str, item: T, change: Change) -> None:
        key = self._key(item)
        if change == "present":
            self._by_uid[uid] = self._by_key.setdefault(key, {})[uid] = item
        elif self._by_uid.pop(uid, None) is not None:
            del self._by_key[key][uid]
            if not self._by_key[key]:
                del self._by_key[key]
        for listener in (*self._listeners.get(key, ()), *self._listeners.get(None, ())):
            listener(item, change)
