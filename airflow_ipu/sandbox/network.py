"""The sandbox's plumbing between sockets: the door to the API server, its way out, and Services."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
from collections.abc import Awaitable
from functools import partial
from pathlib import Path

from airflow_ipu.kube.client import Json
from airflow_ipu.sandbox.node import Nodes
from airflow_ipu.sandbox.world import World, key_of

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]
# The API server refuses to proxy to loopback. Nothing is ever sent to this address: it is a name on the egress socket.
VIPU_ADDRESS = "192.0.2.10"


async def join(near: Streams, opening: Awaitable[Streams], flowing: asyncio.Event | None = None) -> None:
    async def pump(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError):
            while data := await reader.read(65536):
                if flowing:
                    await flowing.wait()
                writer.write(data)
                await writer.drain()
            if flowing:
                await flowing.wait()
            writer.write_eof()
            return
        writer.transport.abort()

    with contextlib.closing(near[1]), contextlib.suppress(OSError):
        far = await opening
        with contextlib.closing(far[1]):
            await asyncio.gather(pump(near[0], far[1]), pump(far[0], near[1]))


class Door:
    """Users reach the API server through this, so that it can be cut for them while the cluster carries on."""

    def __init__(self, world: World, port: int, api_port: int) -> None:
        self._world, self._port, self._api_port = world, port, api_port
        self._server: asyncio.Server | None = None
        self._flowing = asyncio.Event()
        self._visitors: set[asyncio.StreamWriter] = set()

    async def open(self) -> None:
        self._server = self._server or await asyncio.start_server(self._admit, "127.0.0.1", self._port, backlog=1024)
        self._flowing.set()

    def silence(self) -> None:
        self._flowing.clear()

    def refuse(self) -> None:
        if self._server:
            self._server.close()
        self._server = None
        for visitor in self._visitors:
            visitor.transport.abort()

    def _admit(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._visitors.add(writer)
        visit = self._world.spawn(
            join((reader, writer), asyncio.open_connection("127.0.0.1", self._api_port), self._flowing)
        )
        visit.add_done_callback(lambda _: self._visitors.discard(writer))


async def serve_egress(sockets: Path, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    target = (await reader.readuntil(b"\r\n\r\n")).split()[1].decode()
    writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
    await join(
        (reader, writer),
        asyncio.open_unix_connection(sockets / ("vipu" if target.startswith(VIPU_ADDRESS) else "kubelet")),
    )


async def register_vipu_proxy(world: World) -> None:
    """The Service that Graphcore's chart makes, with the pod that the API server wants to see behind it."""
    name = {"namespace": "ipu-operator", "name": "ipu-operator-vipu-proxy"}
    await world.client.request("POST", "/api/v1/namespaces", body={"metadata": {"name": name["namespace"]}})
    pod = await world.create(
        "pods",
        {"metadata": name, "spec": {"nodeName": "control", "containers": [{"name": "proxy", "image": "stand-in"}]}},
    )
    await world.patch(
        pod,
        "pods",
        {"status": {"phase": "Running", "podIP": VIPU_ADDRESS, "podIPs": [{"ip": VIPU_ADDRESS}]}},
        "/status",
    )
    ports = [{"name": "http", "port": 80}]
    await world.create("services", {"metadata": name, "spec": {"ports": ports}})
    address = {"ip": VIPU_ADDRESS, "targetRef": name | {"kind": "Pod"}}
    await world.create("endpoints", {"metadata": name, "subsets": [{"addresses": [address], "ports": ports}]})


class Services:
    """Listens at each Service's loopback address, and hands connections to its ready pods in turn."""

    def __init__(self, world: World, nodes: Nodes) -> None:
        self._world, self._nodes, self._turn = world, nodes, itertools.count()
        self._services, self._listeners = world.watch("/api/v1/services"), dict[tuple[str, int], asyncio.Task[None]]()
        world.listen(self._services, self._on_service)

    def _on_service(self, service: Json, exists: bool) -> None:
        uid, spec = service["metadata"]["uid"], service["spec"]
        for key in [key for key in self._listeners if key[0] == uid and not exists]:
            self._listeners.pop(key).cancel()
        for port in (
            spec.get("ports", ())
            if exists and spec.get("selector") and spec.get("clusterIP", "").startswith("127.")
            else ()
        ):
            if (uid, port["port"]) not in self._listeners:
                self._listeners[uid, port["port"]] = self._world.spawn(self._listen(service, port))

    async def _listen(self, service: Json, port: Json) -> None:
        server = await asyncio.start_server(
            partial(self._forward, key_of(service), port["targetPort"]), service["spec"]["clusterIP"], port["port"]
        )
        with contextlib.closing(server):
            await asyncio.Event().wait()

    def _forward(self, key: str, port: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        ready = [
            pod
            for service in self._services.get(key)
            for pod in self._nodes.pods.values()
            if pod.ready
            and pod.raw["metadata"]["namespace"] == service["metadata"]["namespace"]
            and service["spec"]["selector"].items() <= pod.raw["metadata"].get("labels", {}).items()
        ]
        if ready:
            self._world.spawn(
                join((reader, writer), asyncio.open_connection(ready[next(self._turn) % len(ready)].address, port))
            )
        else:
            writer.transport.abort()
