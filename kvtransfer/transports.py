"""The transports that a worker has, and the choice between them for each pair of workers."""

import asyncio
import logging

import grpc

from splitserve.v1.kv_transfer_pb2 import AgentState, NixlMemory
from splitserve.v1.kv_transfer_pb2_grpc import KvTransferStub

from ..core.errors import SetupError
from ..core.settings import TransferBackend
from .grpc_link import GrpcLink
from .link import Link, TransferError
from .nixl_agent import NixlAgent
from .nixl_link import NixlLink
from .nixl_probe import ask_for_pool
from .state import LocalPool

logger = logging.getLogger(__name__)


class Transports:
    def __init__(self, pool: LocalPool, backend: TransferBackend) -> None:
        self.pool = pool
        self.allows_grpc = backend in ("DEFAULT", "GRPC")
        self.nixl: NixlAgent | None = None
        self.why_no_nixl = "cache_transceiver_config.backend is GRPC"
        if backend == "GRPC":
            return
        try:
            self.nixl = NixlAgent(pool.worker_id, pool.regions, has_progress_thread=True)
        except TransferError as error:
            if not self.allows_grpc:
                raise SetupError(
                    f"cache_transceiver_config.backend is {backend}, but {error}."
                ) from None
            self.why_no_nixl = str(error)
            logger.warning("%s, so KV moves over GRPC, which is slower.", error)

    async def open_link(self, owner: AgentState, stub: KvTransferStub) -> Link:
        """The first transport that is safe, installed and allowed."""
        try:
            if self.nixl is None:
                raise TransferError(self.why_no_nixl)
            memory = await _probe(stub)
        except TransferError as error:
            if not self.allows_grpc:
                raise
            logger.info("Pulling from %s over GRPC, because %s.", owner.name, error)
            return GrpcLink(owner.connection_info, self.pool.regions)
        remote = await asyncio.to_thread(self.nixl.connect, memory)
        logger.info("Pulling from %s over NIXL: reads are one-sided.", owner.name)
        return NixlLink(self.nixl, remote)


async def _probe(stub: KvTransferStub) -> NixlMemory:
    call = stub.Connect()
    try:
        return await ask_for_pool(call)
    except grpc.aio.AioRpcError as error:
        if error.code() == grpc.StatusCode.FAILED_PRECONDITION:
            raise TransferError(f"on the owner's side, {error.details()}") from None
        raise
    finally:
        call.cancel()
