"""A real claim and transport between two pools in one process, with no engines."""

import asyncio
import contextlib
from types import SimpleNamespace

import pytest
import torch
from fleets import HAS_NIXL, HOST

from splitserve.context_server.early_leases import EarlyLeases
from splitserve.context_server.leases import Lease, Leases
from splitserve.context_server.transfer_service import KvTransferService
from splitserve.core.serving.channels import ChannelFactory
from splitserve.core.serving.rpc import RpcServer
from splitserve.generation_server.peers import Peers
from splitserve.generation_server.pull import Pull
from splitserve.kernels.paged_kv import CacheGroup, CacheSpec, PagedKv
from splitserve.kernels.reference import ReferenceKernels
from splitserve.kvtransfer.layout.state import LocalPool
from splitserve.kvtransfer.transports import Transports
from splitserve.v1.inference_pb2 import ContextPhaseParams
from splitserve.v1.kv_transfer_pb2 import (
    KV_LAYOUT_PACKED,
    KV_LAYOUT_TOKEN_MAJOR,
    ConnectRequest,
    DataTransceiverState,
    UcxxRequest,
)
from splitserve.v1.kv_transfer_pb2_grpc import KvTransferStub, add_KvTransferServicer_to_server

NUM_TOKENS = 300


def make_kv(size, dtype=torch.bfloat16, layout=KV_LAYOUT_PACKED):
    """A pool, and a table that takes its blocks backwards."""
    count = -(-NUM_TOKENS // size)
    kv = PagedKv.allocate(CacheGroup(CacheSpec(2, 8, size, dtype, layout), range(2)), count)
    return kv, list(reversed(range(count)))


def fill(kv, table):
    size, tokens = kv.group.tokens_per_block, torch.arange(NUM_TOKENS)
    for layer in range(2):
        keys, values = torch.randn(2, NUM_TOKENS, 2, 8)
        kv.write(layer, torch.tensor(table)[tokens // size], tokens % size, keys, values)


def contents(kv, table):
    return torch.cat([x[:, :NUM_TOKENS] for layer in range(2) for x in kv.read(layer, table)])


@contextlib.asynccontextmanager
async def pulling(backend, source, destination, table, is_early):
    src, dst = (
        Transports(LocalPool(name, [kv], ReferenceKernels(), b"", 512), backend, ChannelFactory())
        for name, kv in (("owner", source), ("reader", destination))
    )
    world = SimpleNamespace(released=[], errors=[], params=[])
    world.leases = Leases(60_000, lambda blocks, dp_rank: world.released.append(blocks))
    world.early, server = EarlyLeases(world.leases), RpcServer(HOST, 0, {})
    service = KvTransferService(world.leases, src, world.early)
    add_KvTransferServicer_to_server(service, server.grpc)
    await server.start()
    world.lease = Lease(1, b"", NUM_TOKENS, [], num_unready=NUM_TOKENS * is_early)
    comm_state = src.pool.comm_state(f"{HOST}:{server.port}")
    state = DataTransceiverState(comm_state=comm_state, lease_id=world.lease.id)
    world.pull = Pull(state, dst.pool, lambda: None, world.params.append if is_early else None)
    world.pull.start([table])
    task = asyncio.create_task(world.pull.run(Peers(dst, 20), 20, world.errors.append))
    yield world
    await task
    await server.stop()


@pytest.mark.parametrize("backend", ["GRPC", *["NIXL", "UCXX"] * HAS_NIXL])
@pytest.mark.parametrize(
    ("theirs", "ours", "dtype", "layout"),
    [
        (16, 64, torch.bfloat16, KV_LAYOUT_PACKED),
        (64, 32, torch.int8, KV_LAYOUT_TOKEN_MAJOR),
        (256, 16, torch.float32, KV_LAYOUT_PACKED),  # one block is more than a lane of staging
    ],
)
def test_blocks_change_size_on_the_way(backend, theirs, ours, dtype, layout):
    source, destination = make_kv(theirs, dtype, layout), make_kv(ours, dtype)
    fill(*source)

    async def pull():
        async with pulling(backend, source[0], *destination, is_early=False) as world:
            world.lease.blocks = [source[1]]
            world.leases.grant(world.lease)
        return world

    world = asyncio.run(pull())
    assert (world.errors, world.pull.transport) == ([], backend.lower())
    assert torch.equal(contents(*destination), contents(*source))


@pytest.mark.parametrize(("transport", "is_due"), [("nixl", True), ("ucxx", False)])
def test_a_one_sided_read_is_due_until_its_patience_ends_and_then_wakes_the_engine(
    transport, is_due
):
    async def start():
        pull = Pull(DataTransceiverState(), None, (woken := asyncio.Event()).set, patience_s=0.01)
        pull._transport_name = transport
        pull.start([[0]])
        assert pull.is_due() == is_due
        if is_due:
            await asyncio.wait_for(woken.wait(), 20)
        assert not pull.is_due()

    asyncio.run(start())


@pytest.mark.parametrize("fate", ["runs through", "is preempted", "is aborted"])
def test_a_generation_first_pull_follows_a_prompt_that(fate):
    (source, table), destination = make_kv(32), make_kv(32)
    block_bytes = source.group.block_size_bytes
    fill(source, table)

    async def pull():
        async with pulling("GRPC", source, *destination, is_early=True) as world:
            early, lease = world.early, world.lease
            await asyncio.sleep(0.1)  # the claim comes first
            early.open(lease)
            for num_ready in (70, 200):
                early.advance(lease, [table[:]], num_ready, attempt=0)
                async with asyncio.timeout(20):
                    while world.pull.size_bytes != num_ready // 32 * block_bytes:  # noqa: ASYNC110
                        await asyncio.sleep(0.005)
            if fate == "is preempted":
                table.reverse()
                fill(source, table)
            if fate != "is aborted":
                lease.params = ContextPhaseParams(first_gen_tokens=[7])
                early.advance(lease, [table], NUM_TOKENS, attempt=int(fate == "is preempted"))
            early.close(lease)
        return world

    world = asyncio.run(pull())
    assert len(world.leases) == 0
    if fate == "is aborted":
        assert (world.pull.transport, len(world.errors), world.released) == ("", 1, [])
        return
    assert (world.params[0].first_gen_tokens, world.released) == ([7], [[table]])
    assert world.pull.size_bytes == (16 if fate == "is preempted" else 10) * block_bytes
    assert torch.equal(contents(*destination), contents(source, table))


@pytest.mark.parametrize(("method", "first"), [("Connect", ConnectRequest), ("Ucxx", UcxxRequest)])
def test_a_source_refuses_a_transport_only_once_it_has_the_first_message(method, first):
    """If the call ended as that message left, the destination would see an internal error."""

    async def ask():
        pool = LocalPool("owner", [make_kv(32)[0]], ReferenceKernels(), b"", 512)
        leases, server = Leases(60_000, print), RpcServer(HOST, 0, {})
        service = KvTransferService(leases, Transports(pool, "GRPC", ChannelFactory()))
        add_KvTransferServicer_to_server(service, server.grpc)
        await server.start()
        async with ChannelFactory().open(f"{HOST}:{server.port}") as channel:
            await channel.channel_ready()
            call = getattr(KvTransferStub(channel), method)()
            await asyncio.sleep(0.2)
            assert not call.done()
            await call.write(first())
            assert (await call.details()).endswith("backend is GRPC")
        await server.stop()

    asyncio.run(ask())
