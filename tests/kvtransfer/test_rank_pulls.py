"""Real claims, transports and calls between the pools of several ranks, in one process."""

import asyncio
import contextlib
import functools
from types import SimpleNamespace

import grpc
import pytest
import torch
from fleets import HAS_NIXL, HOST

from splitserve.context_server.leases import Lease, Leases
from splitserve.context_server.pool_service import LeaderService, PoolService, ask_leader
from splitserve.context_server.transfer_service import KvTransferService
from splitserve.core.config.parallel import ParallelConfig
from splitserve.core.serving.channels import ChannelFactory
from splitserve.core.serving.rpc import RpcServer
from splitserve.core.utils.async_utils import until
from splitserve.engine.types.kv_connector import LoadState
from splitserve.generation_server.fetch_service import FetchService
from splitserve.generation_server.multi_rank_route import Follower
from splitserve.generation_server.peers import Peers
from splitserve.generation_server.pull import Pull
from splitserve.kernels.paged_kv import CacheGroup, CacheSpec, PagedKv
from splitserve.kernels.reference import ReferenceKernels
from splitserve.kvtransfer.layout.state import LocalPool
from splitserve.kvtransfer.route import Route
from splitserve.kvtransfer.transports import Transports
from splitserve.v1 import kv_transfer_pb2 as pb
from splitserve.v1 import kv_transfer_pb2_grpc, ranks_pb2_grpc

NUM_TOKENS, NUM_LAYERS, NUM_HEADS = 200, 3, 4
KV = torch.randn(NUM_LAYERS, 2, NUM_TOKENS, NUM_HEADS, 8, generator=torch.manual_seed(0))


class Rank:
    def __init__(self, name, shard, backend, size, dtype=torch.bfloat16, order=pb.KV_LAYOUT_PACKED):
        self.shard, self.table = shard, list(reversed(range(-(-NUM_TOKENS // size))))
        self._layers, self._heads = shard.layers(NUM_LAYERS), shard.heads.of(NUM_HEADS)
        spec = CacheSpec(len(self._heads), 8, size, dtype, order, total_num_kv_heads=NUM_HEADS)
        group = CacheGroup(spec, range(NUM_LAYERS), self._layers)
        self.kv = PagedKv.allocate(group, len(self.table) + 1)
        pool = LocalPool(name, [self.kv], ReferenceKernels(), b"", 512, shard=shard)
        pool.is_on_host = not name.startswith("gpu")
        self.transports = Transports(pool, backend, ChannelFactory())
        self.server = RpcServer(HOST, 0, {})
        self.address = f"{HOST}:{self.server.port}"

    def fill(self):
        size, tokens = self.kv.group.tokens_per_block, torch.arange(NUM_TOKENS)
        for index, layer in enumerate(self._layers):
            places = torch.tensor(self.table)[tokens // size], tokens % size
            self.kv.write(index, *places, *KV[layer][:, :, self._heads])

    def contents(self):
        halves = (x for i in range(len(self._layers)) for x in self.kv.read(i, self.table))
        return torch.cat([x[:, :NUM_TOKENS] for x in halves])


@contextlib.asynccontextmanager
async def hand_off(sources, destinations, dp_rank=0):
    leases, leader = Leases(60_000, release=lambda *blocks: None), sources[0]
    leases.grant(lease := Lease(1, b"", NUM_TOKENS, [leader.table], dp_rank=dp_rank))
    comm_state = leader.transports.pool.comm_state(*(rank.address for rank in sources))
    ranks_pb2_grpc.add_LeaderServicer_to_server(LeaderService(leases), leader.server.grpc)
    stub = ranks_pb2_grpc.LeaderStub(ChannelFactory().open(leader.address))
    for rank in sources:
        service = PoolService(
            functools.partial(ask_leader, stub, rank.shard.dp_rank), rank.transports
        )
        if rank is leader:
            service = KvTransferService(leases, rank.transports, ranks=comm_state)
        kv_transfer_pb2_grpc.add_KvTransferServicer_to_server(service, rank.server.grpc)
        if rank.shard.dp_rank == dp_rank:
            rank.fill()
    for rank in destinations[1:]:
        service = FetchService(Peers(rank.transports, 20))
        ranks_pb2_grpc.add_FollowerServicer_to_server(service, rank.server.grpc)
    servers = [rank.server for rank in sources + destinations[1:]]
    await asyncio.gather(*(server.start() for server in servers))

    followers = [
        Follower(rank.shard, rank.address, ChannelFactory(), pytest.fail)
        for rank in destinations[1:]
    ]
    state, errors = pb.DataTransceiverState(comm_state=comm_state, lease_id=lease.id), []
    pull = Pull(state, destinations[0].transports.pool, lambda: None)
    pull.start([destinations[0].table])
    run = functools.partial(pull.run, Peers(destinations[0].transports, 20, followers))
    yield SimpleNamespace(
        lease=lease,
        pull=pull,
        errors=errors,
        run=lambda timeout_s=60: run(timeout_s, errors.append),
    )
    await asyncio.gather(*(server.stop() for server in servers))


def ranks(name, layout, *form):
    return [Rank(name, shard, *form) for shard in layout.shards()]


@pytest.mark.parametrize("backend", ["GRPC", *["NIXL", "UCXX"] * HAS_NIXL])
@pytest.mark.parametrize(
    ("theirs", "ours", "dtype", "order"),
    [
        (32, 32, torch.bfloat16, pb.KV_LAYOUT_PACKED),
        (64, 32, torch.int8, pb.KV_LAYOUT_TOKEN_MAJOR),
    ],
)
def test_each_rank_gets_its_heads_and_layers(backend, theirs, ours, dtype, order):
    async def pull():
        sources = ranks("owner", ParallelConfig(tensor_size=2), backend, theirs, dtype, order)
        destinations = ranks("reader", ParallelConfig(pipeline_size=2), backend, ours, dtype)
        async with hand_off(sources, destinations) as world:
            await world.run()
        assert (world.errors, world.pull.transport) == ([], backend.lower())
        for rank in destinations:
            pulled = rank.contents()
            rank.fill()
            assert torch.equal(pulled, rank.contents())

    asyncio.run(pull())


@pytest.mark.platform("linux")
@pytest.mark.parametrize(
    ("src", "last_backend", "is_staged"),
    [("gpu owner", "GRPC", True), ("gpu owner", "DEFAULT", False), ("cpu owner", "GRPC", False)],
)
def test_rank_0_speaks_for_any_rank_that_stages_between_gpus(caplog, src, last_backend, is_staged):
    async def pull():
        first, last = ParallelConfig(tensor_size=2).shards()
        destinations = [Rank("gpu", first, "DEFAULT", 32), Rank("gpu", last, last_backend, 32)]
        async with hand_off(ranks(src, ParallelConfig(), "DEFAULT", 32), destinations) as world:
            await world.run()
        assert world.errors == []
        return world.pull, *destinations[0].transports.reports()

    caplog.set_level("WARNING")
    pulled, path = asyncio.run(pull())
    cause = "on the reader's side, cache_transceiver_config.backend is GRPC"
    assert (path.transport, path.host_staging.cause) == ("nixl", cause * is_staged)
    assert pulled.host_staging == (path.host_staging if is_staged else None)
    assert [cause in record.message for record in caplog.records] == [True] * is_staged


def test_a_rank_sends_only_blocks_of_a_claimed_lease_of_its_own():
    async def read(rank, lease, block):
        request = pb.ReadRequest(lease_id=lease.id, pieces=[{"block_id": block, "size_bytes": 8}])
        async with ChannelFactory().open(rank.address) as channel:
            call = kv_transfer_pb2_grpc.KvTransferStub(channel).Read(request)
            with contextlib.suppress(grpc.RpcError):
                return [len(response.data) async for response in call]
            return await call.code()

    async def try_all():
        sources = ranks("owner", ParallelConfig(tensor_size=3, has_attention_dp=True), "GRPC", 32)
        async with hand_off(
            sources, ranks("reader", ParallelConfig(), "GRPC", 32), dp_rank=1
        ) as world:
            lease, codes = world.lease, grpc.StatusCode
            assert await read(sources[1], lease, 0) == codes.NOT_FOUND
            lease.is_claimed = True
            assert await read(sources[1], lease, 0) == [8]
            assert await read(sources[1], lease, len(sources[1].table)) == codes.INVALID_ARGUMENT
            for other in (sources[0], sources[2]):
                assert await read(other, lease, 0) == codes.INVALID_ARGUMENT

    asyncio.run(try_all())


def test_blocks_stay_in_quarantine_while_another_rank_may_write(monkeypatch):
    """Its read is a stand-in for one over RDMA, which cannot be called back."""
    read, has_ended = Route.read, asyncio.Event()

    async def stall_on_rank_1(route, *arguments):
        if route._pool.rank == 0:
            return await read(route, *arguments)
        try:
            await asyncio.Future()
        finally:
            await has_ended.wait()

    async def pull():
        destinations = ranks("reader", ParallelConfig(tensor_size=2), "GRPC", 32)
        async with hand_off(ranks("owner", ParallelConfig(), "GRPC", 32), destinations) as world:
            running = asyncio.create_task(world.run(timeout_s=1))
            await until(lambda: world.errors)
            await asyncio.sleep(0.2)
            assert world.pull.poll() is LoadState.OVERDUE
            has_ended.set()
            await running
            assert world.pull.poll() is LoadState.FAILED

    monkeypatch.setattr(Route, "read", stall_on_rank_1)
    asyncio.run(pull())
