"""The NIXL backend: one-sided UCX reads, straight from pool to pool."""

import asyncio
import contextlib
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

from .nixl_agent import NixlAgent, Remote
from .plan import Piece

_LONGEST_POLL_S = 0.005


class NixlLink:
    name = "nixl"

    def __init__(self, agent: NixlAgent, remote: Remote) -> None:
        self._agent = agent
        self._remote = remote
        # Posting can block, so each peer has a thread and a slow one holds up no other.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix=f"pull-{remote.name}")

    async def read(self, lease_id: bytes, pieces: list[Piece]) -> None:
        queued = self._thread.submit(self._read, pieces)
        transfer = asyncio.wrap_future(queued)
        try:
            await asyncio.shield(transfer)
        except asyncio.CancelledError:
            if not queued.cancel():  # UCX cannot call back a read that has begun
                with contextlib.suppress(Exception):
                    await transfer
            raise

    async def close(self) -> None:
        await asyncio.wrap_future(self._thread.submit(self._agent.disconnect, self._remote))
        self._thread.shutdown(wait=False)

    def _read(self, pieces: list[Piece]) -> None:
        for group, run in itertools.groupby(pieces, key=lambda piece: piece.group):
            handle = self._agent.post_read(self._remote, group, list(run))
            start = time.monotonic()
            try:
                while not self._agent.is_done(handle):
                    time.sleep(min((time.monotonic() - start) / 10, _LONGEST_POLL_S))
            finally:
                self._agent.release(handle)
