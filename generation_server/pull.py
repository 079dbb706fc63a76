"""One request's pull: claim the lease, wait for blocks, read into them, and confirm."""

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
from ..kvtransfer.backends.nixl_transport import NixlTransport
from ..kvtransfer.layout.state import LocalPool
from ..kvtransfer.layout.transport import TransferError
from .claim import Claim
from .peers import Peer, Peers

# These are about one lease. Any other failure may mean a broken connection.
_LEASE_REFUSALS = (StatusCode.NOT_FOUND, StatusCode.INVALID_ARGUMENT)
# A router aborts both phases of a generation-first request, and either abort may arrive first.
_ABORT_GRACE_S = 0.3


class NothingToPull(Exception):
    """The pull was not tried."""


class Pull:
    """A `KvSource`. The event loop calls `run` and `abandon`, and the engine the rest."""

    def __init__(
        self,
        state: DataTransceiverState,
        pool: LocalPool,
        wake: Callable[[], None],
        take_params: Callable[[ContextPhaseParams], None] | None = None,
        patience_s: float = 0.0,
    ) -> None:
        """With `take_params` it is generation-first: the source sends them after the last chunk.

        For `patience_s` from its start, the engine's next step waits for a one-sided read.
        """
        self._patience_s = patience_s
        self._is_due = False
        self._dp_rank = 0  # whose blocks the engine has given it
        self.state = state
        self._pool = pool
        self._wake = wake
        self._take_params = take_params
        self._loop = asyncio.get_running_loop()
        self._destination: asyncio.Future[BlockTables | None] = asyncio.Future()
        self._offer: BlockRange | None = None  # the first, once a route is open for it
        self._transport_name = ""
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
            self.transport = self._transport_name  # there is nothing to read or confirm
        elif self._patience_s and self._transport_name == NixlTransport.name:
            self._is_due = True
            self._loop.call_soon_threadsafe(self._loop.call_later, self._patience_s, self._be_late)
        self._loop.call_soon_threadsafe(self._set_destination, block_tables)

    def is_due(self) -> bool:
        return self._is_due and self.poll() is LoadState.RUNNING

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
        """The request has ended. The lease is still claimed, since that releases it."""
        self.abandoned.set()
        self._set_destination(None)

    async def run(
        self, peers: Peers, timeout_s: float, on_failure: Callable[[Exception], None]
    ) -> None:
        source = source_agent(self.state)
        if not source.name:
            await peers.identify(source)
        async with peers.use(source) as peer:
            claim = Claim(peer.stub, peers.silence_s, timeout_s)
            try:
                async with claim.deadline:
                    await self._pull(peers, peer, claim)
            except Exception as error:
                claim.close()
                if is_connection_error(error):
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
                await self._wait_out_transfer(peer, self._transfer)

    async def _pull(self, peers: Peers, peer: Peer, claim: Claim) -> None:
        state = self.state
        if not state.lease_id:
            raise NothingToPull("the params name no lease")
        if not peer.source.name:
            raise NothingToPull(f"no context server answers at {peer.source.connection_info}")
        if peer.overdue_transfers:
            raise NothingToPull("an earlier pull from there is overdue")
        request = ClaimOpen(lease_id=state.lease_id, prompt_hash=state.prompt_hash)
        request.cache_state.CopyFrom(self._pool.cache_state)
        offer = await claim.open(
            request, lambda: bool(self._take_params) and not self.abandoned.is_set()
        )
        peers.retire_predecessors(peer)
        if self.abandoned.is_set():  # it needs no route, and the pool may be released by now
            return
        route = await claim.hold_until(peer.route(offer))
        self._transport_name, self._offer = route.transport, offer
        self._wake()
        if (tables := await claim.hold_until(self._destination)) is None:
            return

        async def read(ready: BlockRange, first_token: int) -> None:
            work = route.read(state.lease_id, ready, tables, first_token, self._dp_rank)
            self._transfer = asyncio.create_task(work)
            self.size_bytes += await claim.hold_until(self._transfer)

        start_time = time.time()
        await read(offer, 0)
        while offer.num_tokens < offer.num_prompt_tokens:
            if self.abandoned.is_set():
                return
            if (later := await claim.ask_for_more()) is not None:
                await read(later, offer.num_tokens if later.attempt == offer.attempt else 0)
                offer = later
        await claim.confirm()
        if self._take_params:
            self._take_params(offer.params)
        self.start_time, self.end_time = start_time, time.time()
        self.host_staging = route.host_staging if self.size_bytes else None
        self.transport = route.transport

    async def _wait_out_transfer(self, peer: Peer, transfer: asyncio.Task[int]) -> None:
        """Until it ends, its blocks stay out of use and nothing more is pulled from the peer."""
        transfer.cancel()
        peer.overdue_transfers.add(transfer)
        await asyncio.gather(transfer, return_exceptions=True)
        peer.overdue_transfers.remove(transfer)
        self._wake()

    def _be_late(self) -> None:
        was_due, self._is_due = self.is_due(), False
        if was_due:
            self._wake()

    def _set_destination(self, destination: BlockTables | None) -> None:
        if not self._destination.done():
            self._destination.set_result(destination)


def explain(error: Exception) -> str:
    return (isinstance(error, AioRpcError) and error.details()) or first_line(error)


def is_connection_error(error: Exception) -> bool:
    if isinstance(error, AioRpcError):
        return error.code() not in _LEASE_REFUSALS
    return isinstance(error, TransferError | ConnectionError)
