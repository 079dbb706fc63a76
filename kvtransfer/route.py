"""How one rank reads its share of a source's KV, whatever the parallel layouts and block sizes."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

import grpc

from splitserve.v1.kv_transfer_pb2 import AgentState, BlockRange, Obstacle
from splitserve.v1.kv_transfer_pb2_grpc import KvTransferStub

from ..core.config.parallel import Shard
from ..core.protocol.cache_state import layout_of, on_dp_rank
from ..kernels.paged_kv import LAYOUTS
from .backends.composite import ReshapedTransport
from .layout.plan import BlockTable, plan_pull
from .layout.reshape import plan_reshape
from .layout.staging import BlockForm, StagedTransport
from .layout.transport import TransferError, Transport, gather_all
from .obstacles import explain_staging
from .transports import Transports


class Route:
    """Serves every lease of the attention-DP rank that made the `offer`."""

    def __init__(
        self, transports: Transports, source: AgentState, stub: KvTransferStub, offer: BlockRange
    ) -> None:
        """`stub` leads to the `source`, which is the rank that answers claims."""
        self._transports = transports
        self._pool = pool = transports.pool
        self._forms = [BlockForm(group.layout, group.tokens_per_block) for group in offer.groups]
        if any(form.layout not in LAYOUTS for form in self._forms):
            raise TransferError("the owner's KV has a layout that this version does not know")
        self.dp_rank = Shard(layout_of(pool.cache_state), pool.rank).dp_rank
        ours = on_dp_rank(pool.cache_state, self.dp_rank)
        self._runs = plan_reshape(offer.cache_state, ours)[pool.rank]
        self._channels: list[grpc.aio.Channel] = []
        self._sources: dict[int, tuple[AgentState, KvTransferStub]] = {}
        for rank in sorted({run.source_rank for runs in self._runs for run in runs}):
            self._sources[rank] = source, stub
            if rank != offer.comm_state.self_idx:
                agent = offer.comm_state.ranks[rank].agent_state
                self._channels.append(transports.channels.open(agent.connection_info))
                self._sources[rank] = agent, KvTransferStub(self._channels[-1])
        self._by_rank: dict[int, Transport] = {}
        self._transport: Transport | None = None
        self._source_gpu = offer.gpu_state if offer.HasField("gpu_state") else None
        self.host_staging: Obstacle | None = None
        """Once it is open: why bytes go through host memory, if both pools are on GPUs."""

    async def open(self) -> str:
        """Returns the transport's name. Close the route even if this fails."""
        pool, is_staged = self._pool, self._forms != self._pool.forms
        if len(staged := set(await self._open_ranks(is_staged))) > 1:  # all must land in one place
            await self._close_ranks()
            await self._open_ranks(is_staged=True)
        cell_sizes = [
            replace(group.spec, **form._asdict()).head_bytes
            for group, form in zip(pool.groups, self._forms, strict=True)
        ]
        self._transport = ReshapedTransport(self._by_rank, self._runs, cell_sizes)
        if True in staged:
            self._transport = StagedTransport(self._transport, pool.staging, self._forms)
            self.host_staging = self._explain_staging()
        return self._transport.name

    async def read(
        self, lease_id: bytes, offer: BlockRange, tables: Sequence[Sequence[int]], first_token: int
    ) -> int:
        """Fill these blocks, as far as they are on offer. Returns the bytes read."""
        assert self._transport is not None
        pool = self._pool
        source = [BlockTable(group.block_ids[:], group.tokens_per_block) for group in offer.groups]
        destination = [
            BlockTable(table, group.tokens_per_block)
            for table, group in zip(tables, pool.groups, strict=True)
        ]
        pieces = plan_pull(source, destination, range(first_token, offer.num_tokens), pool.regions)
        # A stage may have none of a group's layers.
        if pieces := [piece for piece in pieces if self._runs[piece.group]]:
            await self._transport.read(lease_id, pieces)
        return sum(piece.size_bytes for piece in pieces)

    async def close(self) -> None:
        await asyncio.gather(*(channel.close() for channel in self._channels))
        await self._close_ranks()

    def _explain_staging(self) -> Obstacle | None:
        ours, theirs = self._transports.gpu_state, self._source_gpu
        if ours is None or theirs is None:
            return None
        reasons = (self._transports.paths.reason_for(rank) for rank, _ in self._sources.values())
        forms = list(zip(self._pool.forms, self._forms, strict=True))
        return explain_staging(ours, theirs, forms, next(filter(None, reasons), ""))

    async def _open_ranks(self, is_staged: bool) -> list[bool]:
        async def open_one(rank: int) -> bool:
            opening = self._transports.open_transport(*self._sources[rank], is_staged)
            self._by_rank[rank], lands_in_staging = await opening
            return lands_in_staging

        return await gather_all(map(open_one, self._sources))

    async def _close_ranks(self) -> None:
        transports, self._by_rank = self._by_rank, {}
        await asyncio.gather(*(transport.close() for transport in transports.values()))
