"""DAG files import triggers, so the client libraries load only when one runs, and then off the event loop."""

from __future__ import annotations

import asyncio
import functools
import importlib
from concurrent.futures import Future, ThreadPoolExecutor


@functools.cache
def _loading() -> Future[object]:
    return ThreadPoolExecutor(1).submit(importlib.import_module, "airflow_ipu.triggers.checkpoint")


async def load_runtime() -> None:
    if not _loading().done():
        await asyncio.shield(asyncio.wrap_future(_loading()))
