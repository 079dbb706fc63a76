"""A pull on all of a worker's ranks. Rank 0 tells each of the others to read its own shard."""

import asyncio
import itertools
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from grpc.aio import AioRpcError

from splitserve.v1.kv_transfer_pb2 import AgentState, BlockList, BlockRange, Obstacle
from splitserve.v1.ranks_pb2 import CallOffRequest, FetchRequest, FetchResponse
from splitserve.v1.ranks_pb2_grpc import FollowerStub

from ..core.config.parallel import Shard
from ..core.config.transports import slowest
from ..core.serving.channels import ChannelFactory
from ..engine.types.kv_connector import BlockTables
from ..kvtransfer.layout.transport import TransferError, gather_all
from ..kvtransfer.route import Route

T = TypeVar("T")

_CANCEL_RETRY_S = 1.0


class Follower:
    """Rank 0's client of another rank's `FetchService`."""

    def __init__(
        self, shard: Shard, address: str, channels: ChannelFactory, fail: Callable[[str], None]
    ) -> None:
        """`fail` ends the worker, with the reason."""
        self.shard = shard
        self.address = address
        self._channels = channels
        self._fail = fail
        self._stub: FollowerStub | None = None  # it needs the event loop
        self._ids = itertools.count()

    async def fetch(self, request: FetchRequest) -> FetchResponse:
        """Even when cancelled, it ends only once no more bytes can arrive."""
        self._stub = stub = self._stub or FollowerStub(self._channels.open(self.address))
        request.id = next(self._ids)
        answer = asyncio.create_task(self._call(stub.Fetch(request)))
        try:
            response = await asyncio.shield(answer)
        finally:
            while not answer.done():  # repeated, in case it overtook the fetch
                await self._call(stub.CallOff(CallOffRequest(id=request.id)))
                await asyncio.wait([answer], timeout=_CANCEL_RETRY_S)
        if response.problem:
            raise TransferError(f"on rank {self.shard.rank}, {response.problem}")
        return response

    async def _call(self, call: Awaitable[T]) -> T:
        try:
            return await call
        except AioRpcError as error:  # it may still write to blocks that would be reused
            self._fail(f"Rank {self.shard.rank} is out of reach: {error.details()}.")
            return await asyncio.Future()


Followers = Sequence[Follower]


class MultiRankRoute:
    """The `Route`s from one source to all of this worker's ranks, driven by rank 0."""

    def __init__(self, local: Route, source: AgentState, followers: Followers) -> None:
        self.local = local
        self.transport = ""  # the name of the slowest in use
        self.host_staging: Obstacle | None = None  # of the first rank that stages
        self._source = source
        self._followers = followers

    async def open(self, offer: BlockRange) -> None:
        async def open_local() -> FetchResponse:
            transport = await self.local.open()
            return FetchResponse(transport=transport, host_staging=self.local.host_staging)

        others = [f.fetch(FetchRequest(owner=self._source, offer=offer)) for f in self._followers]
        try:
            ranks = await gather_all([open_local(), *others])
        except BaseException:
            await self.local.close()
            raise
        self.transport = slowest(rank.transport for rank in ranks)
        staged = (rank.host_staging for rank in ranks if rank.HasField("host_staging"))
        self.host_staging = next(staged, None)

    async def read(
        self, lease: bytes, offer: BlockRange, tables: BlockTables, first_token: int, dp_rank: int
    ) -> int:
        """Returns the bytes that all ranks have read. It ends as `Transport.read` does."""
        if not self._followers:
            return await self.local.read(lease, offer, tables, first_token)

        async def read_on(follower: Follower) -> int:
            request = FetchRequest(owner=self._source, offer=offer, lease_id=lease)
            request.destination.extend(BlockList(block_ids=table) for table in tables)
            request.first_token = first_token
            return (await follower.fetch(request)).size_bytes

        async def read_local() -> int:
            await asyncio.sleep(0)  # the others get their requests first
            return await self.local.read(lease, offer, tables, first_token)

        reads = [read_on(each) for each in self._followers if each.shard.dp_rank == dp_rank]
        if self.local.dp_rank == dp_rank:
            reads.append(read_local())
        return sum(await gather_all(reads))
