"""Removes objects whose owner has gone, which a bare API server never does."""

from __future__ import annotations

from functools import partial

from airflow_ipu.kube.client import Json
from airflow_ipu.sandbox.world import World


class Collector:
    def __init__(self, world: World) -> None:
        self._world = world
        self._gone: set[str] = set()
        self._owned = {
            "pods": world.pods,
            "configmaps": world.watch("/api/v1/configmaps"),
            "services": world.watch("/api/v1/services"),
        }
        world.listen(world.jobs, self._on_owner)
        world.listen(world.pods, self._on_owner)
        for plural, informer in self._owned.items():
            world.listen(informer, partial(self._on_owned, plural))

    def _on_owner(self, raw: Json, exists: bool) -> None:
        if not exists:
            self._gone.add(raw["metadata"]["uid"])
            for plural, informer in self._owned.items():
                for owned in informer.all():
                    self._on_owned(plural, owned, True)

    def _on_owned(self, plural: str, raw: Json, exists: bool) -> None:
        owners = {owner["uid"] for owner in raw["metadata"].get("ownerReferences", ())}
        if exists and owners and owners <= self._gone and not raw["metadata"].get("deletionTimestamp"):
            self._world.spawn(self._world.delete(raw, plural))
