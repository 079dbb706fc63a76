"""A generation server's connections to the sources that it pulls from."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from grpc.aio import AioRpcError

from splitserve.v1.kv_transfer_pb2 import AgentState, BlockRange, Obstacle
from splitserve.v1.kv_transfer_pb2_grpc import KvTransferStub
from splitserve.v1.worker_pb2 import GetInfoRequest
from splitserve.v1.worker_pb2_grpc import WorkerStub

from ..core.protocol.requests import agent_of
from ..core.utils.heap import return_free_heap
from ..kvtransfer.route import Route
from ..kvtransfer.transports import Transports
from .multi_rank_route import Followers, MultiRankRoute


class Peer:
    """One incarnation of one source."""

    def __init__(self, source: AgentState, transports: Transports, followers: Followers) -> None:
        self.source = source
        self._transports = transports
        self._followers = followers
        self._channel = transports.channels.open(source.connection_info)
        self.stub = KvTransferStub(self._channel)
        self.routes: dict[int, asyncio.Task[MultiRankRoute]] = {}  # by the source's DP rank
        self._host_staging: Obstacle | None = None  # of any route
        self.num_users = 0
        self.overdue_transfers: set[asyncio.Task[int]] = set()

    def route(self, offer: BlockRange) -> asyncio.Task[MultiRankRoute]:
        """It is opened once for all pulls, even if the first of them stops waiting."""
        if (dp_rank := offer.cache_state.attention_dp_rank) not in self.routes:
            self.routes[dp_rank] = asyncio.create_task(self._open(offer))
        return self.routes[dp_rank]

    async def close(self) -> None:
        await self._channel.close()
        for route in await asyncio.gather(*self.routes.values(), return_exceptions=True):
            if not isinstance(route, BaseException):
                await route.local.close()
        if self.routes:
            # UCX's freed buffers would otherwise add up, some for each restart of a peer.
            await asyncio.to_thread(return_free_heap)

    async def _open(self, offer: BlockRange) -> MultiRankRoute:
        local = Route(self._transports, self.source, self.stub, offer)
        route = MultiRankRoute(local, self.source, self._followers)
        await route.open(offer)
        self._host_staging = self._host_staging or route.host_staging
        if self._transports.pool.rank == 0:  # it reports for all ranks
            paths = self._transports.paths
            paths.record_host_staging(self.source, route.transport, self._host_staging)
        return route


class Peers:
    def __init__(self, transports: Transports, silence_s: float, followers: Followers = ()) -> None:
        self._followers = followers
        self.silence_s = silence_s  # after which a peer counts as frozen
        self._transports = transports
        self._peers: dict[bytes, Peer] = {}
        self._retired: set[Peer] = set()

    @contextlib.asynccontextmanager
    async def use(self, source: AgentState) -> AsyncIterator[Peer]:
        key = source.SerializeToString()
        if key not in self._peers:
            self._peers[key] = Peer(source, self._transports, self._followers)
        peer = self._peers[key]
        peer.num_users += 1
        try:
            yield peer
        finally:
            peer.num_users -= 1
            if peer.num_users == 0 and not peer.routes:  # no claim there ever succeeded
                self.retire(peer)
            await self._close_unused()

    async def close_all(self) -> None:
        """Those with a pull under way close when it ends."""
        for peer in list(self._peers.values()):
            self.retire(peer)
        await self._close_unused()

    async def identify(self, source: AgentState) -> None:
        """Fill in the name and incarnation of the worker at its address, if one answers."""
        with contextlib.suppress(AioRpcError):
            async with self._transports.channels.open(source.connection_info) as channel:
                info = await WorkerStub(channel).GetInfo(GetInfoRequest(), timeout=self.silence_s)
                source.name, source.incarnation = info.id, agent_of(info.comm_state).incarnation

    def retire(self, peer: Peer) -> None:
        """Later pulls start afresh. The peer is closed once those that use it have ended."""
        key = peer.source.SerializeToString()
        if self._peers.get(key) is peer:
            self._retired.add(self._peers.pop(key))

    def retire_predecessors(self, peer: Peer) -> None:
        """This peer has answered a claim, so any other at its address is dead."""
        for other in list(self._peers.values()):
            if other is not peer and other.source.connection_info == peer.source.connection_info:
                self.retire(other)

    async def _close_unused(self) -> None:
        unused = {retired for retired in self._retired if retired.num_users == 0}
        self._retired -= unused
        for retired in unused:
            await retired.close()
