"""All of a worker's ranks reading from one owner, each its own share, at rank 0's word."""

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

_CALL_OFF_S = 1.0


class Follower:
    """One of the worker's other ranks."""

    def __init__(
        self, shard: Shard, address: str, dialer: ChannelFactory, give_up: Callable[[str], None]
    ) -> None:
        """`give_up` ends the worker, with the reason."""
        self.shard = shard
        self.address = address
        self._dialer = dialer
        self._give_up = give_up
        self._stub: FollowerStub | None = None  # it needs the event loop
        self._ids = itertools.count()

    async def fetch(self, request: FetchRequest) -> FetchResponse:
        """Even when cancelled, it ends only once no more bytes can arrive."""
        self._stub = stub = self._stub or FollowerStub(self._dialer.open(self.address))
        request.id = next(self._ids)
        answer = asyncio.create_task(self._hear(stub.Fetch(request)))
        try:
            response = await asyncio.shield(answer)
        finally:
            while not answer.done():  # again, in case it had overtaken the fetch
                await self._hear(stub.CallOff(CallOffRequest(id=request.id)))
                await asyncio.wait([answer], timeout=_CALL_OFF_S)
        if response.problem:
            raise TransferError(f"on rank {self.shard.rank}, {response.problem}")
        return response

    async def _hear(self, call: Awaitable[T]) -> T:
        try:
            return await call
        except AioRpcError as error:  # it may write on, into blocks that others would get
            self._give_up(f"Rank {self.shard.rank} is out of reach: {error.details()}.")
            return await asyncio.Future()


Followers = Sequence[Follower]


class Reader:
    def __init__(self, route: Route, owner: AgentState, followers: Followers) -> None:
        self.name = ""
        """That of the slowest transport in use."""
        self.host_staging: Obstacle | None = None
        """That of the first rank which has one."""
        self.route = route
        self._owner = owner
        self._followers = followers

    async def open(self, offer: BlockRange) -> None:
        async def open_own() -> FetchResponse:
            transport = await self.route.open()
            return FetchResponse(transport=transport, host_staging=self.route.host_staging)

        async def open_theirs(follower: Follower) -> FetchResponse:
            return await follower.fetch(FetchRequest(owner=self._owner, offer=offer))

        try:
            ranks = await gather_all([open_own(), *map(open_theirs, self._followers)])
        except BaseException:
            await self.close()
            raise
        self.name = slowest(rank.transport for rank in ranks)
        staged = (rank.host_staging for rank in ranks if rank.HasField("host_staging"))
        self.host_staging = next(staged, None)

    async def read(
        self,
        lease_id: bytes,
        offer: BlockRange,
        tables: BlockTables,
        first_token: int,
        dp_rank: int,
    ) -> int:
        """Returns the bytes that all ranks have read. It ends as `Transport.read` does."""

        async def read_theirs(follower: Follower) -> int:
            request = FetchRequest(
                owner=self._owner,
                offer=offer,
                lease_id=lease_id,
                destination=[BlockList(block_ids=table) for table in tables],
                first_token=first_token,
            )
            return (await follower.fetch(request)).size_bytes

        async def read_own() -> int:
            await asyncio.sleep(0)  # the others get their requests first
            return await self.route.read(lease_id, offer, tables, first_token)

        if not self._followers:
            return await self.route.read(lease_id, offer, tables, first_token)
        reads = [read_theirs(each) for each in self._followers if each.shard.dp_rank == dp_rank]
        if self.route.dp_rank == dp_rank:
            reads.append(read_own())
        return sum(await gather_all(reads))

    async def close(self) -> None:
        await self.route.close()
