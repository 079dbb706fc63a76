"""A port that opens once a router has accepted the worker, for a supervisor that replaces workers.

A worker that has loaded may still be refused, or have the fleet's weights to fetch. Until it can
serve, the one that it replaces must stay.
"""

import asyncio
import logging

from ...core.utils.network import listen
from ..worker import Worker

logger = logging.getLogger(__name__)


async def open_once_accepted(worker: Worker, host: str, port: int, flag: str) -> None:
    """Until cancelled. It only takes connections, so a probe needs no key or certificate."""
    await worker.health.was_accepted.wait()
    logger.info("A router has accepted %s.", worker.info.id)
    server = await asyncio.start_server(lambda _, to: to.close(), sock=listen(host, port, flag))
    try:
        await asyncio.Future()
    finally:
        server.close()
