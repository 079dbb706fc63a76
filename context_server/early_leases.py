"""Generation-first: leases that can be claimed, and read, while their prompts are computed.

No block is held for one until its prompt is done. What was read before is still valid unless the
request was preempted, since its sequence held the blocks and handed them straight to the lease.
"""

import asyncio
import contextlib
from collections import OrderedDict
from weakref import WeakValueDictionary

from grpc import StatusCode

from ..core.protocol.requests import PARAMS
from ..core.utils.errors import RequestError
from ..engine.types.kv_connector import BlockTables
from .leases import Lease, Leases

_MAX_USED_IDS = 4096


class EarlyLeases:
    def __init__(self, leases: Leases) -> None:
        self._leases = leases
        self._awaited: set[bytes] = set()  # the ids of those whose requests have no blocks yet
        self._used = OrderedDict[bytes, None]()  # so that a late claim is refused at once
        self._changes = WeakValueDictionary[bytes, asyncio.Event]()  # while a claim waits

    def open(self, lease: Lease) -> None:
        if lease.id in self._used or lease.id in self._awaited or self._leases.find(lease.id):
            message = f"{PARAMS}.disagg_id has been used already. Draw a new one for each request."
            raise RequestError(StatusCode.ALREADY_EXISTS, message, f"{PARAMS}.disagg_id")
        self._awaited.add(lease.id)

    def is_live(self, lease: Lease) -> bool:
        return lease.id in self._awaited or self._leases.holds(lease)

    def advance(
        self, lease: Lease, blocks: BlockTables, num_ready: int, attempt: int, dp_rank: int = 0
    ) -> None:
        if self.is_live(lease):
            lease.earlier_blocks = lease.readable()
            lease.blocks, lease.attempt, lease.dp_rank = blocks, attempt, dp_rank
            lease.num_unready = lease.num_tokens - num_ready
            self._leases.grant(lease)
            self._notify(lease.id)

    def close(self, lease: Lease) -> None:
        """Its request has ended. The lease ends with it, unless it is ready."""
        if lease.num_unready:
            self._leases.end(lease)
        self._notify(lease.id)

    def is_unused(self, lease_id: bytes) -> bool:
        return lease_id not in self._used

    async def wait_for_change(self, lease_id: bytes, timeout_ms: int) -> None:
        changed = self._changes.setdefault(lease_id, asyncio.Event())
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(changed.wait(), timeout_ms / 1000)

    def _notify(self, lease_id: bytes) -> None:
        self._awaited.discard(lease_id)
        self._used[lease_id] = None
        if len(self._used) > _MAX_USED_IDS:
            self._used.popitem(last=False)
        if changed := self._changes.pop(lease_id, None):
            changed.set()
