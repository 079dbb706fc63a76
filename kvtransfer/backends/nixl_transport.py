"""The NIXL backend: one-sided UCX reads, straight from pool to pool.

A read cannot be cancelled, so the blocks of an overdue one must not be reused until it ends.
"""

import asyncio
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

from ..layout.plan import Piece, Region
from ..layout.transport import wait_for_write
from .nixl_agent import NixlAgent, Remote

_LONGEST_POLL_S = 0.005


class NixlTransport:
    name = "nixl"

    def __init__(self, agent: NixlAgent, remote: Remote, destinations: list[Region]) -> None:
        self._agent = agent
        self._remote = remote
        self._destinations = destinations
        # Posting can block, so each peer has a thread and a slow one holds up no other.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix=f"pull-{remote.name}")

    async def read(self, lease_id: bytes, pieces: list[Piece]) -> None:
        await wait_for_write(self._thread.submit(self._read, pieces))

    async def close(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self._agent.disconnect, self._remote))
        self._thread.shutdown(wait=False)

    def _read(self, pieces: list[Piece]) -> None:
        for group, run in itertools.groupby(pieces, key=lambda piece: piece.group):
            handle = self._agent.post_read(self._remote, self._destinations[group], list(run))
            start = time.monotonic()
            try:
                while not self._agent.is_done(handle):
                    time.sleep(min((time.monotonic() - start) / 10, _LONGEST_POLL_S))
            finally:
                self._agent.release(handle)
