"""Host buffers for the blocks that a transport cannot move straight from pool to pool.

That is a GPU's blocks over gRPC, and any block whose layout or size must change on the way.
Copies need no lock against the compute stream, because a block is leased, freed or given to a pull
only after the host has waited for the last step that touched it.
"""

import asyncio
import itertools
import math
from collections.abc import AsyncGenerator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from splitserve.v1.kv_transfer_pb2 import KvLayout

from ...kernels.interface import Kernels
from ...kernels.memory import allocate_staging, if_gpu_is_full
from ...kernels.paged_kv import LAYOUTS, CacheGroup, PagedKv
from ...kernels.streams import SideStream, to_device
from .plan import Piece, Region
from .transport import TransferError, Transport, wait_for_write

# Lane 0 sends, and the others receive. If they shared, two workers that pull from each other could
# each fill all lanes and wait for the other to send.
_NUM_LANES = 4


class BlockForm(NamedTuple):
    """What may differ between two workers' blocks of one group. The destination converts it."""

    layout: KvLayout
    tokens_per_block: int


class Staging:
    """Holds `max_tokens` in all, divided into lanes of at least one block each."""

    def __init__(self, kv: list[PagedKv], kernels: Kernels, max_tokens: int) -> None:
        self._kv = kv
        self._kernels = kernels
        lane_tokens = max_tokens // _NUM_LANES
        self._lane_blocks = [max(1, lane_tokens // each.spec.tokens_per_block) for each in kv]
        self.regions: list[Region] = []
        hint = "Lower cache_transceiver_config.max_tokens_in_buffer."
        with if_gpu_is_full("pinning host memory for staging", hint):
            for each, count in zip(kv, self._lane_blocks, strict=True):
                shape = _NUM_LANES * count, each.group.block_size_bytes
                self.regions.append(allocate_staging(math.prod(shape), kernels.device).view(shape))
        self._free_lanes = asyncio.Queue[int]()
        for lane in range(1, _NUM_LANES):
            self._free_lanes.put_nowait(lane)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="staging")
        self._stream = SideStream(kernels.device, is_for_copies=True)
        self._is_closed = False
        if kernels.device.type != "cpu":
            self._warm_up()

    async def set_closed(self, is_closed: bool) -> None:
        """Close it while the pool has no memory, so that a late read does not touch the pool."""
        self._is_closed = is_closed
        await asyncio.wrap_future(self._thread.submit(lambda: None))

    async def export(self, group: int, block_ids: Sequence[int]) -> AsyncGenerator[Tensor]:
        """Each block's bytes, copied out of the lane so that no slow peer can hold it up."""
        for start in range(0, len(block_ids), self._lane_blocks[group]):
            if self._is_closed:
                raise TransferError("the owner's pool is released")
            batch = block_ids[start : start + self._lane_blocks[group]]
            for block in await asyncio.wrap_future(self._thread.submit(self._gather, group, batch)):
                yield block

    def batches(self, pieces: list[Piece], form: BlockForm) -> Iterator[list[Piece]]:
        """Split one group's pieces by as many source blocks as fit in a lane, but at least one."""
        group = pieces[0].group
        lane_tokens = self._lane_blocks[group] * self._kv[group].spec.tokens_per_block
        by_block = (list(run) for _, run in itertools.groupby(pieces, lambda p: p.source_block))
        count = max(1, lane_tokens // form.tokens_per_block)
        while runs := list(itertools.islice(by_block, count)):
            yield list(itertools.chain(*runs))

    async def receive(
        self, transport: Transport, lease_id: bytes, batch: list[Piece], form: BlockForm
    ) -> None:
        """Read a batch into a free lane, and copy it from there into the pool."""
        group, lane = batch[0].group, await self._free_lanes.get()
        try:
            first = lane * self._lane_blocks[group]
            if form.tokens_per_block != self._kv[group].spec.tokens_per_block:
                await self._receive_resized(transport, lease_id, batch, form, first)
                return
            staged = [piece._replace(destination_block=first + i) for i, piece in enumerate(batch)]
            await transport.read(lease_id, staged)
            await wait_for_write(self._thread.submit(self._scatter, first, batch, form.layout))
        finally:
            self._free_lanes.put_nowait(lane)

    async def _receive_resized(
        self, transport: Transport, lease_id: bytes, batch: list[Piece], form: BlockForm, first: int
    ) -> None:
        """The source's blocks move whole, since a token's bytes lie all over its block."""
        group, block_ids = batch[0].group, list(dict.fromkeys(p.source_block for p in batch))
        theirs = self._kv[group].group.with_spec(**form._asdict())
        lane = self.regions[group][first:][: self._lane_blocks[group]].view(-1)
        size = theirs.block_size_bytes
        if size <= len(lane):
            wholes = [Piece(group, b, 0, first, i * size, size) for i, b in enumerate(block_ids)]
            await transport.read(lease_id, wholes)
            data = lane[: len(block_ids) * size]
        else:
            data = torch.empty(size, dtype=torch.uint8)
            for start in range(0, size, len(lane)):
                part = data[start:][: len(lane)]
                piece = Piece(group, block_ids[0], start, first, 0, len(part))
                await transport.read(lease_id, [piece])
                part.copy_(lane[: len(part)])
        await wait_for_write(self._thread.submit(self._resize, theirs, data, block_ids, batch))

    def _resize(
        self, theirs: CacheGroup, data: Tensor, block_ids: list[int], batch: list[Piece]
    ) -> None:
        pool, device = self._kv[batch[0].group], self._kernels.device
        token_bytes = theirs.block_size_bytes // theirs.tokens_per_block
        with self._stream.synchronized():
            staged = PagedKv(theirs, data.to(device).view(len(block_ids), -1))
            for piece in batch:
                start = piece.destination_offset // token_bytes
                tokens = slice(start, start + piece.size_bytes // token_bytes)
                source = (block_ids.index(piece.source_block), piece.source_offset // token_bytes)
                pool.copy_tokens(piece.destination_block, tokens, staged, *source)

    def _warm_up(self) -> None:
        """Compile the kernels now, on a block that nothing uses yet, and not under load."""
        for group in range(len(self._kv)):
            self._gather(group, [0])
            for layout in LAYOUTS:
                self._scatter(0, [Piece(group, 0, 0, 0, 0, 0)], layout)

    def _gather(self, group: int, block_ids: Sequence[int]) -> Tensor:
        lane, device = self.regions[group][: len(block_ids)], self._kernels.device
        with self._stream.synchronized():
            ids = to_device(block_ids, np.int32, device)
            self._kernels.gather_blocks(self._kv[group], ids, lane)
        return lane.clone()

    def _scatter(self, first: int, pieces: list[Piece], layout: KvLayout) -> None:
        group, device = pieces[0].group, self._kernels.device
        lane = self.regions[group][first : first + len(pieces)]
        with self._stream.synchronized():
            ids = to_device([piece.destination_block for piece in pieces], np.int32, device)
            self._kernels.scatter_blocks(self._kv[group], ids, lane, layout)


class StagedTransport:
    """A transport whose bytes, in the source's `forms`, go through staging into the pool."""

    def __init__(self, transport: Transport, staging: Staging, forms: Sequence[BlockForm]) -> None:
        self.name = transport.name
        self._transport = transport
        self._staging = staging
        self._forms = forms
        self._one_lane = asyncio.Lock()  # so that a frozen source leaves lanes for the others

    async def read(self, lease_id: bytes, pieces: list[Piece]) -> None:
        staging = self._staging
        for group, run in itertools.groupby(pieces, key=lambda piece: piece.group):
            for batch in staging.batches(list(run), self._forms[group]):
                async with self._one_lane:
                    await staging.receive(self._transport, lease_id, batch, self._forms[group])

    async def close(self) -> None:
        await self._transport.close()
