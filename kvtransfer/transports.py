"""The transports that a worker has, and the choice between them for each pair of workers."""

import asyncio
import logging

import grpc
import torch

from splitserve.v1.kv_transfer_pb2 import AgentState, KvLayout, NixlMemory
from splitserve.v1.kv_transfer_pb2_grpc import KvTransferStub

from ..core.channels import Dialer
from ..core.errors import SetupError
from ..core.settings import TransferBackend
from ..kernels.paged_kv import LAYOUTS
from .grpc_link import GrpcLink
from .link import Link, TransferError
from .nixl_agent import NixlAgent
from .nixl_link import NixlLink
from .nixl_probe import ask_for_pool
from .plan import Region
from .staging import StagedLink
from .state import LocalPool
from .striped_link import StripedLink

logger = logging.getLogger(__name__)

# Between two processes the kernel copies, on the reader's thread and more slowly than memmove.
# Each thread has an agent to itself, since an agent makes one copy at a time.
_NUM_HOST_READERS = 2


class Transports:
    def __init__(self, pool: LocalPool, backend: TransferBackend, dialer: Dialer) -> None:
        self.dialer = dialer
        self.pool = pool
        self.allows_grpc = backend in ("DEFAULT", "GRPC")
        self.nixl: NixlAgent | None = None
        self.why_no_nixl = "cache_transceiver_config.backend is GRPC"
        if backend == "GRPC":
            return
        try:
            # Reads have an agent of their own, driven only by the threads that wait for them.
            # NIXL's progress thread has no CUDA context, and is reported to crash on GPU reads.
            regions = [*pool.regions, *pool.staging.regions]
            self._readers = [
                NixlAgent(f"{pool.worker_id}-reader-{index}", regions, has_progress_thread=False)
                for index in range(_NUM_HOST_READERS if pool.is_on_host else 1)
            ]
            self.nixl = NixlAgent(pool.worker_id, pool.regions, has_progress_thread=True)
        except TransferError as error:
            if not self.allows_grpc:
                raise SetupError(
                    f"cache_transceiver_config.backend is {backend}, but {error}."
                ) from None
            self.why_no_nixl = str(error)
            logger.warning("%s, so KV moves over GRPC, which is slower.", error)

    async def open_link(
        self, owner: AgentState, stub: KvTransferStub, layouts: list[KvLayout]
    ) -> Link:
        """The first transport that is safe, installed and allowed. `layouts` are the owner's."""
        pool = self.pool
        if not set(layouts) <= set(LAYOUTS):
            raise TransferError("the owner's KV has a layout that this version does not know")
        is_staged = layouts != pool.layouts
        try:
            link = await self._open_nixl(stub, pool.staging.regions if is_staged else pool.regions)
            logger.info("Pulling from %s over NIXL: reads are one-sided.", owner.name)
        except TransferError as error:
            if not self.allows_grpc:
                raise
            logger.info("Pulling from %s over GRPC, because %s.", owner.name, error)
            is_staged = is_staged or not pool.is_on_host
            channel = self.dialer.open(owner.connection_info)
            link = GrpcLink(channel, pool.staging.regions if is_staged else pool.regions)
        return StagedLink(link, pool.staging, layouts) if is_staged else link

    async def _open_nixl(self, stub: KvTransferStub, destinations: list[Region]) -> Link:
        if self.nixl is None:
            raise TransferError(self.why_no_nixl)
        memory = await _probe(stub, destinations[0].device)
        links: list[Link] = []
        try:
            for reader in self._readers:
                remote = await asyncio.to_thread(reader.connect, memory)
                links.append(NixlLink(reader, remote, destinations))
        except TransferError as error:  # it may pass, so it must not settle the pair on GRPC
            for link in links:
                await link.close()
            raise ConnectionError(str(error)) from None
        return StripedLink(links)


async def _probe(stub: KvTransferStub, device: torch.device) -> NixlMemory:
    call = stub.Connect()
    try:
        return await ask_for_pool(call, device)
    except grpc.aio.AioRpcError as error:
        if error.code() == grpc.StatusCode.FAILED_PRECONDITION:
            raise TransferError(f"on the owner's side, {error.details()}") from None
        raise
    finally:
        call.cancel()
