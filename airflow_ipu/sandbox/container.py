"""One container of the stand-in node: a process group, its log and its status."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import os
import signal
import time

from airflow_ipu.kube.client import Json
from airflow_ipu.sandbox import warden
from airflow_ipu.sandbox.pod_setup import Launch
from airflow_ipu.sandbox.world import Signal, timestamp

MESSAGE_BYTES = 4096


def _kill_group(group: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)


class Container:
    def __init__(self, spec: Json) -> None:
        self.spec = spec
        self.state: Json = {"waiting": {"reason": "ContainerCreating"}}
        self.ready = False
        self.launch: Launch | None = None
        # Each line with the time at which it was complete, in nanoseconds.
        self.lines: list[tuple[int, bytes]] = []
        self.wrote = Signal()
        self.forced_end: Json = {}
        self._main: asyncio.subprocess.Process | None = None
        # Only groups that still exist, since the id of one that has ended may be given to a stranger.
        self._groups: dict[int, asyncio.Task[None]] = {}

    @property
    def status(self) -> Json:
        facts = {"name": self.spec["name"], "image": self.spec["image"], "imageID": "", "restartCount": 0}
        return facts | {"state": self.state, "ready": self.ready, "started": "running" in self.state}

    def write(self, line: bytes) -> None:
        self.lines.append((time.time_ns(), line))
        self.wrote.fire()

    async def spawn(self, argv: list[str], output: int) -> asyncio.subprocess.Process:
        assert self.launch
        process = await asyncio.create_subprocess_exec(
            *argv,
            env=self.launch.env,
            cwd=self.launch.folder,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=output,
            stderr=asyncio.subprocess.STDOUT,
            start_new_session=True,
        )
        self._groups[process.pid] = asyncio.create_task(self._end_group_with(process))
        warden.end_with_us(process.pid)
        return process

    async def _end_group_with(self, process: asyncio.subprocess.Process) -> None:
        await process.wait()
        _kill_group(process.pid)
        del self._groups[process.pid]

    async def start(self, launch: Launch) -> None:
        self.launch = launch
        # A pipe of our own, so that a child left behind cannot delay the news of the exit.
        read_end, write_end = os.pipe()
        try:
            self._main = await self.spawn(launch.argv, write_end)
            self.state = {"running": {"startedAt": timestamp()}}
        except OSError as error:
            why = "executable file not found in $PATH" if error.errno == errno.ENOENT else str(error.strerror).lower()
            message = f'unable to start container process: exec: "{launch.argv[0]}": {why}'
            self._end(128, reason="StartError", message=message, startedAt="1970-01-01T00:00:00Z")
        finally:
            os.close(write_end)
        self._copying = asyncio.create_task(self._copy_output(read_end))

    async def wait(self) -> None:
        if "running" in self.state:
            assert self.launch
            assert self._main
            code = await self._main.wait()
            self.kill()
            await asyncio.wait([self._copying], timeout=5)
            # A real container's first process ignores a SIGTERM that it does not handle, and is killed later.
            code = 137 if code == -signal.SIGTERM else 128 - code if code < 0 else code
            message = self.launch.termination_log.read_bytes()[-MESSAGE_BYTES:].decode(errors="replace")
            self._end(code, message=message, startedAt=self.state["running"]["startedAt"])

    def _end(self, code: int, **facts: str) -> None:
        ending = {"exitCode": code, "reason": "Error" if code else "Completed", "finishedAt": timestamp()}
        self.state, self.ready = {"terminated": ending | facts | self.forced_end}, False
        self.wrote.fire()

    def terminate(self) -> None:
        if self._main and self._main.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._main.pid, signal.SIGTERM)

    def kill(self) -> None:
        for group in self._groups:
            _kill_group(group)

    async def _copy_output(self, descriptor: int) -> None:
        reader, held = asyncio.StreamReader(), bytearray()
        with os.fdopen(descriptor, "rb", buffering=0) as pipe:
            transport, _ = await asyncio.get_running_loop().connect_read_pipe(
                lambda: asyncio.StreamReaderProtocol(reader), pipe
            )
            with contextlib.closing(transport):
                # Output is held back until its newline, as a real kubelet's is.
                while chunk := await reader.read(65536):
                    *whole, rest = chunk.split(b"\n")
                    for part in whole:
                        self.write(bytes(held) + part + b"\n")
                        held.clear()
                    held += rest
        if held:
            self.write(bytes(held))
