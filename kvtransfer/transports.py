"""The transports that a worker has, and the choice between them for each pair of workers."""

import asyncio
import contextlib
import logging
from collections.abc import Iterable, Iterator

import grpc

from splitserve.v1.kv_transfer_pb2 import AgentState, GpuState, KvPath, Obstacle
from splitserve.v1.kv_transfer_pb2_grpc import KvTransferStub

from ..core.config.engine import TransferBackend
from ..core.config.transports import NOT_ENCRYPTED, TRANSPORTS_OF
from ..core.protocol.cache_state import layout_of
from ..core.serving.channels import ChannelFactory
from ..core.utils.errors import SetupError
from ..core.utils.network import split_address
from . import obstacles
from .backends import ucxx_socket
from .backends.composite import StripedTransport
from .backends.grpc_transport import GrpcTransport
from .backends.nixl_agent import NixlAgent
from .backends.nixl_probe import ask_for_pool
from .backends.nixl_transport import NixlTransport
from .backends.ucxx_transport import UcxxTransport
from .layout.plan import Region
from .layout.state import LocalPool, rank_name
from .layout.transport import TransferError, Transport
from .paths import Paths

logger = logging.getLogger(__name__)

# Between two processes the kernel copies, on the calling thread and more slowly than memmove.
# Each thread has an agent to itself, since an agent makes one copy at a time. Several ranks read
# side by side already.
_NUM_HOST_AGENTS = 2


class Transports:
    def __init__(
        self,
        pool: LocalPool,
        backend: TransferBackend,
        channels: ChannelFactory,
        host: str = "127.0.0.1",
    ) -> None:
        """`host` is where the worker listens."""
        self.channels = channels
        self.pool = pool
        self.host = host
        self.paths = Paths()
        allowed, excluded = TRANSPORTS_OF[backend], f"cache_transceiver_config.backend is {backend}"
        if channels.must_encrypt:
            allowed, excluded = TRANSPORTS_OF["GRPC"], NOT_ENCRYPTED
        self._excluded = excluded
        self.allows_grpc = "grpc" in allowed
        self.nixl: NixlAgent | None = None
        self._read_agents: list[NixlAgent] = []
        self._had_nixl = False
        self._num_registrations = 0
        self.why_no_nixl = self._start_nixl() if "nixl" in allowed else excluded
        self.why_no_ucxx = "" if "ucxx" in allowed else excluded
        if "ucxx" in allowed and not ucxx_socket.is_installed():  # it is loaded only when needed
            self.why_no_ucxx = ucxx_socket.NOT_INSTALLED
        self.gpu_state = self._describe_gpu()
        """None if the pool is in host memory."""
        if self.why_no_nixl and "nixl" in allowed:
            self._report_missing_nixl()
        elif self.why_no_nixl and self.why_no_ucxx and not self.allows_grpc:
            raise SetupError(f"{excluded}, but {self.why_no_ucxx}.")

    def reports(self) -> Iterable[KvPath]:
        """The paths, for `Load`. They are kept ready, since every step asks."""
        return self.paths.reports

    async def deregister(self) -> None:
        """Call before the pool is released, with every transport closed and every lease ended."""
        await self.pool.staging.set_closed(True)
        if self.nixl is not None:
            agents, self._read_agents, self.nixl = [self.nixl, *self._read_agents], [], None
            self._had_nixl, self.why_no_nixl = True, "its pool is released"
            for agent in agents:
                await asyncio.to_thread(agent.close)

    async def register(self) -> None:
        """Call once the pool has memory again."""
        await self.pool.staging.set_closed(False)
        if self._had_nixl:
            self.why_no_nixl = await asyncio.to_thread(self._start_nixl)
            self.gpu_state = self._describe_gpu()
            if self.why_no_nixl:
                logger.warning("KV no longer moves over NIXL: %s.%s", *self._explain_no_nixl())

    async def open_transport(
        self, source: AgentState, stub: KvTransferStub, is_staged: bool = False
    ) -> tuple[Transport, bool]:
        """Open the best transport that is safe, installed and allowed, to one rank of a source.

        Also returns whether it reads into staging, as it may have to even if that is not asked.
        """
        pool = self.pool
        try:
            regions = pool.staging.regions if is_staged else pool.regions
            transport = await self._open_nixl(stub, regions)
            reason = ""
            logger.info("Pulling from %s over NIXL: reads are one-sided.", source.name)
        except TransferError as error:
            is_staged = is_staged or not pool.is_on_host
            regions = pool.staging.regions if is_staged else pool.regions
            transport, reason = await self._open_two_sided(source, stub, regions, str(error))
            name = transport.name.upper()
            logger.info("Pulling from %s over %s, because %s.", source.name, name, reason)
        self.paths.record_transport(source, transport.name, reason)
        return transport, is_staged

    def _start_nixl(self) -> str:
        """Returns why it failed, or an empty string."""
        pool = self.pool
        name = f"{rank_name(pool.worker_id, pool.rank)}.{self._num_registrations}"
        is_alone = layout_of(pool.cache_state).num_ranks == 1
        self._num_registrations += 1  # peers may still know the last agent's name
        try:
            # Reads have an agent of their own, driven only by the threads that wait for them.
            # NIXL's progress thread has no CUDA context, and is reported to crash on GPU reads.
            regions = [*pool.regions, *pool.staging.regions]
            self._read_agents = [
                NixlAgent(f"{name}-reader-{index}", regions, has_progress_thread=False)
                for index in range(_NUM_HOST_AGENTS if pool.is_on_host and is_alone else 1)
            ]
            self.nixl = NixlAgent(name, pool.regions, has_progress_thread=True)
        except TransferError as error:
            self._read_agents = []
            return str(error)
        return ""

    def _describe_gpu(self) -> GpuState | None:
        if self.pool.is_on_host:
            return None
        no_nixl: Obstacle | None = None
        if self.why_no_nixl == self._excluded:
            no_nixl = obstacles.excluded_by(self._excluded)
        elif self.why_no_nixl:
            no_nixl = obstacles.explain_failed_start(self.why_no_nixl)
        return obstacles.describe_gpu(no_nixl)

    def _explain_no_nixl(self) -> tuple[str, str]:
        """The cause and, on a GPU, a hint with a space before it."""
        if self.gpu_state is None:
            return self.why_no_nixl, ""
        return self.gpu_state.no_nixl.cause, f" {self.gpu_state.no_nixl.mend}"

    def _report_missing_nixl(self) -> None:
        cause, hint = self._explain_no_nixl()
        if self.why_no_ucxx and not self.allows_grpc:
            missing = [why for why in (cause, self.why_no_ucxx) if why != self._excluded]
            raise SetupError(f"{self._excluded}, but {_join(missing)}.{hint}")
        instead = "GRPC" if self.why_no_ucxx else "UCXX"
        logger.warning("%s, so KV moves over %s, which is slower.%s", cause, instead, hint)

    async def _open_two_sided(
        self, source: AgentState, stub: KvTransferStub, regions: list[Region], why_no_nixl: str
    ) -> tuple[Transport, str]:
        """The transport, and why it is not a faster one."""
        try:
            return await self._open_ucxx(source, stub, regions), why_no_nixl
        except TransferError as error:
            reasons = [why_no_nixl, str(error)]
        if not self.allows_grpc:
            raise TransferError(_join([why for why in reasons if why != self._excluded]))
        return GrpcTransport(self.channels.open(source.connection_info), regions), _join(reasons)

    async def _open_ucxx(
        self, source: AgentState, stub: KvTransferStub, regions: list[Region]
    ) -> Transport:
        if self.why_no_ucxx:
            raise TransferError(self.why_no_ucxx)
        source_host, _ = split_address(source.connection_info)
        transport = UcxxTransport(stub, self.host, source_host, regions)
        with _source_refusal():
            await transport.open()
        return transport

    async def _open_nixl(self, stub: KvTransferStub, destinations: list[Region]) -> Transport:
        if self.nixl is None:
            raise TransferError(self.why_no_nixl)
        call = stub.Connect()
        try:
            with _source_refusal():
                memory = await ask_for_pool(call, destinations[0].device)
        finally:
            call.cancel()
        transports: list[Transport] = []
        try:
            for agent in self._read_agents:
                remote = await asyncio.to_thread(agent.connect, memory)
                transports.append(NixlTransport(agent, remote, destinations))
        except TransferError as error:  # it may be transient, so it must not rule NIXL out
            for transport in transports:
                await transport.close()
            raise ConnectionError(str(error)) from None
        return StripedTransport(transports)


@contextlib.contextmanager
def _source_refusal() -> Iterator[None]:
    """A refusal rules a backend out for the pair. Any other failure may be transient."""
    try:
        yield
    except grpc.aio.AioRpcError as error:
        if error.code() in (grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.UNIMPLEMENTED):
            raise TransferError(f"{obstacles.SOURCE_SIDE}, {error.details()}") from None
        raise


def _join(reasons: list[str]) -> str:
    return ", and ".join(dict.fromkeys(reasons))
