"""Finding out whether reads between two workers are really one-sided.

Without shared memory or RDMA, UCX emulates reads over TCP, and a destination that dies can then
crash the source. NIXL does not say which path it took, so we try one read between two throwaway
agents while the source's is idle. Only a one-sided read can succeed, and UCX prints a few warnings
if it fails. The path depends on the devices, so the buffers are on those of real pulls.
"""

import asyncio
import contextlib
import functools
import secrets
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Self, TypeVar

import grpc
import torch

from splitserve.v1.kv_transfer_pb2 import (
    NIXL_PROBE_STEP_START,
    NIXL_PROBE_STEP_VERIFIED,
    NIXL_PROBE_STEP_WIRED,
    ConnectRequest,
    ConnectResponse,
    NixlMemory,
    NixlProbeStep,
)

from ...kernels.streams import SideStream
from ..layout.plan import Piece
from ..layout.transport import TransferError
from .nixl_agent import NixlAgent, Remote

T = TypeVar("T")

_PROBE_BYTES = 1 << 20  # like a block, since UCX chooses its protocol by size
_WIRE_UP_TIMEOUT_S = 5.0
_READ_TIMEOUT_S = 0.5


async def ask_for_pool(call: grpc.aio.StreamStreamCall, device: torch.device) -> NixlMemory:
    """The destination's side of `Connect`. Raises `TransferError` unless reads are one-sided."""

    async def take_step(step: NixlProbeStep) -> NixlMemory:
        with contextlib.suppress(asyncio.InvalidStateError):  # reading tells why it has ended
            await call.write(ConnectRequest(nixl_step=step))
        response = await call.read()
        if not isinstance(response, ConnectResponse):
            raise TransferError("the owner ended the probe")
        return response.nixl_memory

    async with _Prober(0, device) as prober:
        await prober.connect(await take_step(NIXL_PROBE_STEP_START))
        source_is_idle = asyncio.ensure_future(take_step(NIXL_PROBE_STEP_WIRED))
        try:
            await prober.drive(lambda _: source_is_idle.done(), 2 * _WIRE_UP_TIMEOUT_S)
            await source_is_idle
        finally:
            source_is_idle.cancel()
        has_arrived = await prober.read_ones()
    if not has_arrived:
        raise TransferError("UCX has no one-sided path (shared memory or RDMA) between them")
    return await take_step(NIXL_PROBE_STEP_VERIFIED)


async def offer_pool(context: grpc.aio.ServicerContext, pool_agent: NixlAgent) -> None:
    """The source's side of `Connect`."""

    async def reaches(step: NixlProbeStep) -> bool:
        request = await context.read()
        return isinstance(request, ConnectRequest) and request.nixl_step == step

    if not await reaches(NIXL_PROBE_STEP_START):
        return
    async with _Prober(1, pool_agent.regions[0].device) as prober:
        await context.write(ConnectResponse(nixl_memory=await prober.describe()))
        if not await prober.drive(lambda was_notified: was_notified, _WIRE_UP_TIMEOUT_S):
            raise TransferError("UCX cannot connect them")
        if not await reaches(NIXL_PROBE_STEP_WIRED):
            return
        await context.write(ConnectResponse())
        if await reaches(NIXL_PROBE_STEP_VERIFIED):
            await context.write(ConnectResponse(nixl_memory=pool_agent.describe()))


class _Prober:
    """A throwaway agent, whose one region is filled with a byte.

    Any of its calls may wait for the device, so they run in turn on a thread of its own. In a
    shared pool, other work could make a path that is sound miss its deadline.
    """

    _remote: Remote
    _read: int | None = None

    def __init__(self, byte: int, device: torch.device) -> None:
        self._byte, self._device = byte, device
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="probe")

    async def __aenter__(self) -> Self:
        self._opening = self._thread.submit(self._open)
        return self

    async def __aexit__(self, *error: object) -> None:
        closing = asyncio.wrap_future(self._thread.submit(self._close))
        self._thread.shutdown(wait=False)
        await asyncio.shield(closing)

    async def describe(self) -> NixlMemory:
        return await self._call(NixlAgent.describe)

    async def connect(self, memory: NixlMemory) -> None:
        self._remote = await self._call(lambda agent: agent.connect(memory))
        await self._call(lambda agent: agent.notify(self._remote))

    async def drive(self, is_over: Callable[[bool], bool], timeout_s: float) -> bool:
        """Poll until `is_over(was_notified)`. Returns False on a timeout."""
        deadline = time.monotonic() + timeout_s
        while not await self._call(lambda agent: is_over(agent.make_progress())):
            if time.monotonic() > deadline:
                return False
            await asyncio.sleep(0.001)
        return True

    async def read_ones(self) -> bool:
        """Returns whether the source's bytes arrived."""

        def post(agent: NixlAgent) -> None:
            whole = Piece(0, 0, 0, 0, 0, _PROBE_BYTES)
            self._read = agent.post_read(self._remote, self._memory, [whole])

        def is_all_ones(_: bool) -> bool:
            with _stream_on(self._device).synchronized():
                return bool(self._memory.all())

        await self._call(post)
        return await self.drive(is_all_ones, _READ_TIMEOUT_S)

    async def _call(self, work: Callable[[NixlAgent], T]) -> T:
        return await asyncio.wrap_future(self._thread.submit(lambda: work(self._opening.result())))

    def _open(self) -> NixlAgent:
        with _stream_on(self._device).synchronized():
            shape = 1, _PROBE_BYTES
            self._memory = torch.full(shape, self._byte, dtype=torch.uint8, device=self._device)
        return NixlAgent(f"probe-{secrets.token_hex(8)}", [self._memory], has_progress_thread=False)

    def _close(self) -> None:
        if self._opening.exception() is None:
            agent = self._opening.result()
            if self._read is not None:
                agent.release(self._read)
            agent.close()


@functools.cache
def _stream_on(device: torch.device) -> SideStream:
    return SideStream(device, is_for_copies=True)
