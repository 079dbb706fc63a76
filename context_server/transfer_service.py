"""Rank 0's `KvTransfer` service, the source's side of a pull. It adds `Claim` to the reads."""

from grpc import StatusCode
from grpc.aio import ServicerContext

from splitserve.v1.kv_transfer_pb2 import (
    BlockList,
    BlockRange,
    ClaimConfirmation,
    ClaimHeartbeat,
    ClaimOpen,
    ClaimRequest,
    ClaimResponse,
    CommState,
)

from ..core.protocol.cache_state import find_mismatch, on_dp_rank
from ..kvtransfer.transports import Transports
from .early_leases import EarlyLeases
from .leases import GONE, Lease, Leases
from .pool_service import LeaderService, PoolService

_HEARTBEAT = ClaimResponse(heartbeat=ClaimHeartbeat())


class KvTransferService(PoolService):
    def __init__(
        self,
        leases: Leases,
        transports: Transports,
        early_leases: EarlyLeases | None = None,
        ranks: CommState | None = None,
    ) -> None:
        """`ranks` is for a worker that has several."""
        super().__init__(LeaderService(leases).guard_read, transports)
        self._ranks = ranks
        self._leases = leases
        self._early = early_leases or EarlyLeases(leases)
        self._cache_state = transports.pool.cache_state

    async def Claim(self, request_iterator: object, context: ServicerContext) -> None:
        """Answers each of the destination's messages with one."""
        lease = await self._open(context)
        try:
            await context.write(ClaimResponse(blocks=(offer := self._describe(lease))))
            while isinstance(request := await context.read(), ClaimRequest):
                wants_more = request.HasField("more")
                if wants_more and self._leases.holds(lease) and self._describe(lease) == offer:
                    await self._early.wait_for_change(lease.id, request.more.wait_ms)
                if not self._leases.holds(lease):
                    await context.abort(StatusCode.NOT_FOUND, GONE)
                if request.HasField("done"):
                    if offer.num_tokens < lease.num_tokens:
                        await context.abort(StatusCode.FAILED_PRECONDITION, "more is to come")
                    await context.write(ClaimResponse(confirmation=ClaimConfirmation()))
                    return
                self._leases.renew(lease)
                if wants_more and (blocks := self._describe(lease)) != offer:
                    await context.write(ClaimResponse(blocks=(offer := blocks)))
                else:
                    await context.write(_HEARTBEAT)
        finally:
            self._leases.end(lease)

    async def _open(self, context: ServicerContext) -> Lease:
        """A refused claim leaves the lease as it was."""
        while True:
            request = await context.read()
            if not isinstance(request, ClaimRequest) or not request.HasField("open"):
                await context.abort(StatusCode.INVALID_ARGUMENT, "a claim must start with open")
            if self._is_awaited(request.open):
                await self._early.wait_for_change(request.open.lease_id, request.open.wait_ms)
            if not self._is_awaited(request.open):
                break
            await context.write(_HEARTBEAT)
        lease = self._leases.find(request.open.lease_id)
        if lease is None or lease.is_claimed:
            await context.abort(StatusCode.NOT_FOUND, GONE)
        if request.open.prompt_hash != lease.prompt_hash:
            await context.abort(StatusCode.INVALID_ARGUMENT, "the lease is for another prompt")
        if mismatch := find_mismatch(self._cache_state, request.open.cache_state):
            await context.abort(StatusCode.FAILED_PRECONDITION, f"the workers have {mismatch}")
        lease.is_claimed = True
        self._leases.renew(lease)
        return lease

    def _is_awaited(self, claim: ClaimOpen) -> bool:
        is_absent = claim.wait_ms > 0 and self._leases.find(claim.lease_id) is None
        return is_absent and self._early.is_unused(claim.lease_id)

    def _describe(self, lease: Lease) -> BlockRange:
        groups, num_tokens = self._cache_state.groups, lease.num_tokens - lease.num_unready
        if lease.num_unready:  # a part-filled block is still being written
            num_tokens -= num_tokens % groups[0].tokens_per_block
        return BlockRange(
            groups=[
                BlockList(block_ids=table, layout=g.layout, tokens_per_block=g.tokens_per_block)
                for table, g in zip(lease.blocks, groups, strict=True)
            ],
            num_tokens=num_tokens,
            num_prompt_tokens=lease.num_tokens,
            lease_timeout_ms=self._leases.timeout_ms,
            attempt=lease.attempt,
            params=lease.params,
            cache_state=on_dp_rank(self._cache_state, lease.dp_rank),
            comm_state=self._ranks,
            gpu_state=self._transports.gpu_state,
        )
