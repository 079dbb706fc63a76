"""Leases: a prompt's blocks, held for a generation server until it pulls them or time runs out."""

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import dataclass, field

from splitserve.v1.inference_pb2 import ContextPhaseParams

from ..core.tenancy.shares import Shares
from ..core.tenancy.tenants import EVERYONE, Tenant
from ..engine.types.kv_connector import NO_BLOCK, BlockTables

GRACE_S = 0.5  # for a new lease to be claimed, before requests that lack blocks may evict it
GONE = "the lease has expired, or was used already"


@dataclass(eq=False)
class Lease:
    request_id: int
    prompt_hash: bytes
    num_tokens: int
    blocks: BlockTables
    id: bytes = field(default_factory=lambda: secrets.token_bytes(16))
    is_claimed: bool = False
    dp_rank: int = 0  # whose blocks they are
    tenant: Tenant = EVERYONE
    router: object = None  # it ends with this router's stream, unless it is claimed

    # Only a generation-first lease has these.
    num_unready: int = 0
    """Tokens still to be computed. While there are any, its request holds the blocks."""
    attempt: int = 0
    earlier_blocks: set[tuple[int, int]] = field(default_factory=set)
    params: ContextPhaseParams | None = None

    def readable(self) -> set[tuple[int, int]]:
        """The group and id of each block that the destination has been offered."""
        tables = enumerate(self.blocks)
        return self.earlier_blocks | {(g, b) for g, t in tables for b in t if b != NO_BLOCK}


class Leases:
    """Lives on the event loop, so leases expire on time whatever the engine is doing."""

    def __init__(
        self,
        timeout_ms: int,
        release: Callable[[BlockTables, int], None],
        get_clock: Callable[[], asyncio.AbstractEventLoop] = asyncio.get_running_loop,
    ) -> None:
        """Only the clock's `time` and `call_later` are used, so a test can give a virtual one."""
        self.timeout_ms = timeout_ms
        self._release = release
        self._get_clock = get_clock
        self._by_id: dict[bytes, Lease] = {}
        self._by_request: dict[int, Lease] = {}
        self._timers: dict[Lease, asyncio.TimerHandle] = {}

    def __len__(self) -> int:
        return len(self._by_id)

    def grant(self, lease: Lease) -> None:
        """Its timeout starts once it is ready. Until then it may be granted repeatedly."""
        self._by_id[lease.id] = self._by_request[lease.request_id] = lease
        self.renew(lease)

    def unclaimed(self) -> list[Lease]:
        return [lease for lease in self._timers if not lease.is_claimed]

    def find(self, lease_id: bytes) -> Lease | None:
        return self._by_id.get(lease_id)

    def holds(self, lease: Lease) -> bool:
        return self._by_id.get(lease.id) is lease

    def renew(self, lease: Lease) -> None:
        self._stop_timer(lease)
        if not lease.num_unready:
            clock = self._get_clock()
            self._timers[lease] = clock.call_later(self.timeout_ms / 1000, self.end, lease)

    def end(self, lease: Lease) -> None:
        """Free its blocks. It does no harm to end a lease twice."""
        if self.holds(lease):
            blocks = self.take(lease)
            if not lease.num_unready:
                self._release(blocks, lease.dp_rank)

    def evict(self, num_blocks: int) -> bool:
        """End unclaimed leases to free so many blocks. Their prompts will be recomputed.

        It takes the oldest of the tenant that holds most. Returns whether some were too new.
        """
        leases, shares = self.unclaimed(), Shares()
        last_deadline = self._get_clock().time() + self.timeout_ms / 1000 - GRACE_S
        old = [lease for lease in leases if self._timers[lease].when() <= last_deadline]
        for lease in old:
            shares.add(lease.tenant, len(lease.blocks[0]))
        has_new = len(old) < len(leases)
        while num_blocks > 0 and shares:
            heaviest = shares.heaviest()
            old.remove(lease := next(each for each in old if each.tenant == heaviest))
            shares.remove(heaviest, len(lease.blocks[0]))
            num_blocks -= len(lease.blocks[0])
            self.end(lease)
        return num_blocks > 0 and has_new

    def end_all(self) -> None:
        for lease in list(self._by_id.values()):
            self.end(lease)

    def take(self, lease: Lease) -> BlockTables:
        """Forget a lease. Its blocks are now the caller's to free."""
        self._stop_timer(lease)
        del self._by_id[lease.id]
        if self._by_request.get(lease.request_id) is lease:
            del self._by_request[lease.request_id]
        return lease.blocks

    def end_for_request(self, request_id: int, tenant: str | None = None) -> None:
        """With a tenant's name, only if it is that one's."""
        if (lease := self._by_request.get(request_id)) and tenant in (None, lease.tenant.name):
            self.end(lease)

    def _stop_timer(self, lease: Lease) -> None:
        if timer := self._timers.pop(lease, None):
            timer.cancel()
