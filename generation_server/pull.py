"""One request's pull: claim the lease, wait for blocks to fill, read, have it confirmed."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from grpc import StatusCode
from grpc.aio import AioRpcError

from splitserve.v1.inference_pb2 import ContextPhaseParams
from splitserve.v1.kv_transfer_pb2 import BlockRange, ClaimOpen, DataTransceiverState, Obstacle

from ..core.protocol.requests import source_agent
from ..core.utils.errors import first_line
from ..engine.types.kv_connector import NO_BLOCK, BlockTables, LoadState
from ..kvtransfer.layout.state import LocalPool
from ..kvtransfer.layout.transport import TransferError
from .claim import Claim
from .multi_rank_route import Reader
from .peers import Peer, Peers

# These are about one lease. Any other failure casts doubt on the connection.
_LEASE_REFUSALS = (StatusCode.NOT_FOUND, StatusCode.INVALID_ARGUMENT)
# A router aborts the two phases of a generation-first request together, and either may hear first.
_ABORT_GRACE_S = 0.3


class NothingToPull(Exception):
    """The pull was not tried."""


class Pull:
    """A `KvSource`. `run` and `abandon` are on the event loop, and the rest is the engine's."""

    def __init__(
        self,
        state: DataTransceiverState,
        pool: LocalPool,
        wake: Callable[[], None],
        take_params: Callable[[ContextPhaseParams], None] | None = None,
    ) -> None:
        """With `take_params` it is generation-first: the owner sends them after the last chunk."""
        self._dp_rank = 0  # whose blocks the engine has given it
        self.state = state
        self._pool = pool
        self._wake = wake
        self._take_params = take_params
        self._loop = asyncio.get_running_loop()
        self._destination: asyncio.Future[BlockTables | None] = asyncio.Future()
        self._offer: BlockRange | None = None  # the first, once there is a link to read it on
        self._link_name = ""
        self._transfer: asyncio.Task[int] | None = None
        self._has_failed = False

        self.abandoned = asyncio.Event()
        self.transport = ""  # set once the bytes can be trusted
        self.host_staging: Obstacle | None = None  # set with it, if they went that way
        self.size_bytes = 0
        self.start_time = self.end_time = 0.0

    def match(self) -> int | None:
        if self._has_failed:
            return 0
        return None if self._offer is None else self._offer.num_prompt_tokens

    def start(self, block_tables: BlockTables, dp_rank: int = 0) -> None:
        self._dp_rank = dp_rank
        if not self._take_params and all(b == NO_BLOCK for table in block_tables for b in table):
            self.transport = self._link_name  # there are no bytes to distrust
        self._loop.call_soon_threadsafe(self._set_destination, block_tables)

    def has_gaps(self, group: int, index: int) -> bool:
        assert self._offer is not None
        ours, size = self._pool.groups[group], self._offer.groups[group].tokens_per_block
        freed = ours.window.hidden_blocks(self._offer.num_prompt_tokens, size)
        start, end = index * ours.tokens_per_block, (index + 1) * ours.tokens_per_block
        return max(start, freed.start * size) < min(end, freed.stop * size)

    def poll(self) -> LoadState:
        if self.transport:
            return LoadState.DONE
        if not self._has_failed:
            return LoadState.RUNNING
        is_writing = self._transfer is not None and not self._transfer.done()
        return LoadState.OVERDUE if is_writing else LoadState.FAILED

    def abandon(self) -> None:
        """The request has ended. The lease is still claimed, since that is how it is let go."""
        self.abandoned.set()
        self._set_destination(None)

    async def run(
        self, peers: Peers, timeout_s: float, on_failure: Callable[[Exception], None]
    ) -> None:
        owner = source_agent(self.state)
        if not owner.name:
            await peers.identify(owner)
        async with peers.use(owner) as peer:
            claim = Claim(peer.stub, peers.silence_s, timeout_s)
            try:
                async with claim.deadline:
                    await self._pull(peers, peer, claim)
            except Exception as error:
                claim.close()
                if doubts_connection(error):
                    peers.retire(peer)
                if self._take_params:
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(self.abandoned.wait(), _ABORT_GRACE_S)
                if not self.transport:
                    on_failure(error)
            finally:
                claim.close()
                self._has_failed = not self.transport
                self._wake()
            if self._transfer is not None and not self._transfer.done():
                await self._outlast_transfer(peer, self._transfer)

    async def _pull(self, peers: Peers, peer: Peer, claim: Claim) -> None:
        state = self.state
        if not state.lease_id:
            raise NothingToPull("the params name no lease")
        if not peer.owner.name:
            raise NothingToPull(f"no context server answers at {peer.owner.connection_info}")
        if peer.overdue_transfers:
            raise NothingToPull("an earlier pull from there is overdue")
        request = ClaimOpen(lease_id=state.lease_id, prompt_hash=state.prompt_hash)
        request.cache_state.CopyFrom(self._pool.cache_state)
        offer = await claim.open(
            request, lambda: bool(self._take_params) and not self.abandoned.is_set()
        )
        peers.retire_predecessors(peer)
        if self.abandoned.is_set():  # it needs no link, and the pool may be released by now
            return
        reader = await claim.hold_until(peer.reader(offer))
        self._link_name, self._offer = reader.name, offer
        self._wake()
        if (destination := await claim.hold_until(self._destination)) is None:
            return

        start_time = time.time()
        await self._read(claim, reader, offer, destination, 0)
        while offer.num_tokens < offer.num_prompt_tokens:
            if self.abandoned.is_set():
                return
            if (later := await claim.ask_for_more()) is not None:
                first_token = offer.num_tokens if later.attempt == offer.attempt else 0
                await self._read(claim, reader, offer := later, destination, first_token)
        await claim.confirm()
        if self._take_params:
            self._take_params(offer.params)
        self.start_time, self.end_time = start_time, time.time()
        self.host_staging = reader.host_staging if self.size_bytes else None
        self.transport = reader.name

    async def _read(
        self, claim: Claim, reader: Reader, offer: BlockRange, tables: BlockTables, first_token: int
    ) -> None:
        read = reader.read(self.state.lease_id, offer, tables, first_token, self._dp_rank)
        self._transfer = asyncio.create_task(read)
        size_bytes = await claim.hold_until(self._transfer)
        self.size_bytes += size_bytes

    async def _outlast_transfer(self, peer: Peer, transfer: asyncio.Task[int]) -> None:
        """Until it ends, its blocks are in quarantine and nothing more is pulled from the peer."""
        transfer.cancel()
        peer.overdue_transfers.add(transfer)
        await asyncio.gather(transfer, return_exceptions=True)
        peer.overdue_transfers.remove(transfer)
        self._wake()

    def _set_destination(self, destination: BlockTables | None) -> None:
        if not self._destination.done():
            self._destination.set_result(destination)


def explain(error: Exception) -> str:
    return (isinstance(error, AioRpcError) and error.details()) or first_line(error)


def doubts_connection(error: Exception) -> bool:
    if isinstance(error, AioRpcError):
        return error.code() not in _LEASE_REFUSALS
    return isinstance(error, TransferError | ConnectionError)
