"""Asks Airflow's health route, from a worker or a triggerer."""

from __future__ import annotations

import functools

import aiohttp

from airflow_ipu.integration import compat
from airflow_ipu.runtime.task.health import Health, HealthWatch

TIME_LIMIT = aiohttp.ClientTimeout(total=30, connect=5)


async def ask() -> Health | None:
    # Nothing is read but whether Airflow is up, and the site may have a certificate authority of its own.
    try:
        async with (
            aiohttp.ClientSession(timeout=TIME_LIMIT) as session,
            session.get(compat.health_url(), ssl=False) as reply,
        ):
            if reply.status != 200:
                # A server with only the execution API has no such route.
                return Health(is_up=reply.status < 500)
            parts = await reply.json(content_type=None)
            return Health(
                is_up=parts["metadatabase"]["status"] == "healthy",
                has_triggerer=parts["triggerer"]["status"] == "healthy",
                scheduler_heartbeat=parts["scheduler"]["latest_scheduler_heartbeat"],
            )
    except (aiohttp.ClientError, OSError, ValueError, LookupError, TypeError):
        return None


async def has_triggerer() -> bool:
    health = await ask()
    return health is not None and health.has_triggerer


@functools.cache
def triggerers_watch() -> HealthWatch:
    return HealthWatch(ask)
