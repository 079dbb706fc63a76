"""Counts a server's calls in flight, and limits the memory that they hold."""

import contextlib
import math
from collections.abc import Callable, Iterator

from ..config.limits import MAX_PROMPTS
from ..tenancy.shares import Shares
from ..tenancy.tenants import current_tenant
from ..utils.async_utils import until
from ..utils.errors import overloaded
from ..utils.heap import MemoryReclaimer
from .reply_budget import OpenReply, ReplyBudget, current_reply

_SMALL_BYTES = 4096  # always admitted, since it may be an abort that makes room
_LARGE_BYTES = 1 << 20


class InflightLimiter:
    def __init__(self, max_bytes: float = math.inf, max_reply_bytes: float = math.inf) -> None:
        self.num_inflight = 0
        self.replies = ReplyBudget(max_reply_bytes)
        self._max_bytes = max_bytes
        self._bodies = Shares()  # in bytes
        self._preparing = Shares()  # in prompts
        self._reclaimer = MemoryReclaimer()

    async def wait_until_empty(self) -> None:
        await until(lambda: not self.num_inflight)

    @contextlib.contextmanager
    def preparing(self, num_prompts: int, max_queued: int) -> Iterator[None]:
        """Count a list's prompts until they are queued. If there is any room, all are admitted."""
        if num_prompts == 1:
            yield
            return
        tenant, maximum = current_tenant.get(), max(max_queued, MAX_PROMPTS)
        if not self._preparing.has_room(tenant, maximum):
            raise overloaded(f"Lists with {maximum} prompts in all are on their way to the queue.")
        self._preparing.add(tenant, num_prompts)
        try:
            yield
        finally:
            self._preparing.remove(tenant, num_prompts)

    @contextlib.contextmanager
    def enter(self, is_endless: bool = False) -> Iterator[Callable[[int], None]]:
        """Wraps a call, and yields a function that counts its request's bytes as they arrive.

        Its reply counts until the call ends, so the call should wait for the client to read it. An
        endless call is not counted as in flight, since a drain would wait for it forever.
        """
        tenant, bodies, own_bytes = current_tenant.get(), self._bodies, 0

        def count_bytes(size_bytes: int) -> None:
            nonlocal own_bytes
            is_admitted = own_bytes + size_bytes <= _SMALL_BYTES or own_bytes == bodies.total
            if not is_admitted and not bodies.has_room(tenant, self._max_bytes, size_bytes):
                limit = f"max_open_request_bytes ({self._max_bytes})"
                raise overloaded(f"The open requests' bodies are at {limit}.")
            own_bytes += size_bytes
            bodies.add(tenant, size_bytes)

        current_reply.set(reply := OpenReply(self.replies))
        self.num_inflight += not is_endless
        try:
            yield count_bytes
        finally:
            self.num_inflight -= not is_endless
            bodies.remove(tenant, own_bytes)
            reply.close()
            if (size_bytes := own_bytes + reply.peak_bytes) >= _LARGE_BYTES:
                self._reclaimer.add(size_bytes)
