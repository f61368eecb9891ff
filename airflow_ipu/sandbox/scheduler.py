"""A stand-in scheduler. It knows node selectors, host ports and extended resources, and nothing else."""

from __future__ import annotations

import contextlib

from airflow_ipu.kube.client import Json
from airflow_ipu.kube.errors import ApiError
from airflow_ipu.sandbox.world import Signal, World, has_ended, path_of


def _ports(pod: Json) -> set[int]:
    return {
        port["hostPort"] for each in pod["spec"]["containers"] for port in each.get("ports", ()) if port.get("hostPort")
    }


def _devices(pod: Json, resource: str) -> int:
    return sum(int(each.get("resources", {}).get("limits", {}).get(resource, 0)) for each in pod["spec"]["containers"])


def _obstacle(pod: Json, node: Json, neighbours: list[Json]) -> str | None:
    if node["spec"].get("unschedulable"):
        return "node(s) were unschedulable"
    if not pod["spec"].get("nodeSelector", {}).items() <= node["metadata"].get("labels", {}).items():
        return "node(s) didn't match Pod's node affinity/selector"
    if any(_ports(pod) & _ports(other) for other in neighbours):
        return "node(s) didn't have free ports for the requested pod ports"
    for resource in {
        name
        for each in pod["spec"]["containers"]
        for name in each.get("resources", {}).get("limits", {})
        if "/" in name
    }:
        if sum(_devices(each, resource) for each in (pod, *neighbours)) > int(
            node["status"].get("allocatable", {}).get(resource, 0)
        ):
            return f"Insufficient {resource}"
    return None


class Scheduler:
    def __init__(self, world: World) -> None:
        self._world, self._nodes = world, world.watch("/api/v1/nodes")
        self._bound: dict[str, str] = {}
        self._changes, self._changed = 0, Signal()
        for informer in (world.pods, self._nodes):
            world.listen(informer, self._on_change)
        world.spawn(self._run())

    def _on_change(self, raw: Json, exists: bool) -> None:
        self._changes += 1
        self._changed.fire()
        if not exists:
            self._bound.pop(raw["metadata"]["uid"], None)

    def _node_of(self, pod: Json) -> str | None:
        return pod["spec"].get("nodeName") or self._bound.get(pod["metadata"]["uid"])

    async def _run(self) -> None:
        while True:
            await self._changed.until(lambda: self._changes)
            self._changes = 0
            for pod in self._world.pods.all():
                if not self._node_of(pod):
                    with contextlib.suppress(ApiError):
                        await self._place(pod)

    async def _place(self, pod: Json) -> None:
        loads: dict[str | None, list[Json]] = {}
        for other in self._world.pods.all():
            if not has_ended(other):
                loads.setdefault(self._node_of(other), []).append(other)
        nodes = sorted(self._nodes.all(), key=lambda node: len(loads.get(node["metadata"]["name"], ())))
        obstacles = {
            node["metadata"]["name"]: _obstacle(pod, node, loads.get(node["metadata"]["name"], [])) for node in nodes
        }
        if name := next((name for name, obstacle in obstacles.items() if not obstacle), None):
            binding = {
                "metadata": {"name": pod["metadata"]["name"], "uid": pod["metadata"]["uid"]},
                "target": {"kind": "Node", "name": name},
            }
            await self._world.client.request("POST", f"{path_of(pod, 'pods')}/binding", body=binding)
            self._bound[pod["metadata"]["uid"]] = name
            return
        message = f"0/{len(nodes)} nodes are available: {', '.join(sorted(set(map(str, obstacles.values()))))}."
        condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": message}
        if all(known.get("message") != message for known in pod["status"].get("conditions", ())):
            await self._world.patch(pod, "pods", {"status": {"conditions": [condition]}}, "/status")
