"""Each transport moves the pieces that it is given, and nothing else."""

import asyncio
import threading
from types import SimpleNamespace

import pytest
import torch
from fleets import HAS_NIXL, HOST

from splitserve.context_server.leases import Lease, Leases
from splitserve.context_server.transfer_service import KvTransferService
from splitserve.core.serving.channels import ChannelFactory
from splitserve.core.serving.rpc import RpcServer
from splitserve.kernels.paged_kv import CacheGroup, CacheSpec, PagedKv
from splitserve.kernels.reference import ReferenceKernels
from splitserve.kvtransfer.backends.nixl_transport import NixlTransport
from splitserve.kvtransfer.layout.plan import BlockTable, Piece, plan_pull
from splitserve.kvtransfer.layout.staging import StagedTransport
from splitserve.kvtransfer.layout.state import LocalPool
from splitserve.kvtransfer.transports import Transports
from splitserve.v1.kv_transfer_pb2 import KV_LAYOUT_PACKED, KV_LAYOUT_TOKEN_MAJOR, AgentState
from splitserve.v1.kv_transfer_pb2_grpc import KvTransferStub, add_KvTransferServicer_to_server

# The first group's blocks take several gRPC messages.
GROUPS = [
    CacheGroup(CacheSpec(4, 128, 128, torch.float32), range(5)),
    CacheGroup(CacheSpec(1, 8, 128, torch.bfloat16)),
]
each_backend = pytest.mark.parametrize("backend", ["GRPC", *["NIXL", "UCXX"] * HAS_NIXL])


def make_kv(is_random, layout=KV_LAYOUT_PACKED):
    kv = [PagedKv.allocate(group.with_spec(layout=layout), 6) for group in GROUPS]
    for group in kv * is_random:
        group.blocks.view(group.group.spec.dtype).normal_()
    return kv


async def move(backend, source, destination, pieces):
    def transports(name, kv):
        pool = LocalPool(name, kv, ReferenceKernels(), b"", max_tokens_in_buffer=1024)
        assert sum(len(region) for region in pool.staging.regions) == 2 * 1024 // 128
        return Transports(pool, backend, ChannelFactory())

    leases = Leases(60_000, release=lambda *blocks: None)
    leases.grant(lease := Lease(1, b"", 0, [list(range(6))] * 2, is_claimed=True))
    server, src = RpcServer(HOST, 0, {}), transports("owner", source)
    add_KvTransferServicer_to_server(KvTransferService(leases, src), server.grpc)
    await server.start()
    address = AgentState(name="owner", connection_info=f"{HOST}:{server.port}")
    async with ChannelFactory().open(address.connection_info) as channel:
        dst = transports("reader", destination)
        forms = src.pool.forms
        opening = dst.open_transport(address, KvTransferStub(channel), forms != dst.pool.forms)
        transport, is_staged = await opening
        transport = StagedTransport(transport, dst.pool.staging, forms) if is_staged else transport
        assert transport.name == backend.lower()
        await transport.read(lease.id, pieces)
        await transport.close()
    await server.stop()


@each_backend
@pytest.mark.parametrize("is_whole", [True, False], ids=["whole blocks", "parts of blocks"])
def test_a_transport_moves_exactly_its_pieces(backend, is_whole):
    ends = make_kv(is_random=True), make_kv(is_random=False)
    source, destination = ([group.blocks for group in kv] for kv in ends)
    expected = [torch.zeros_like(region) for region in source]
    if is_whole:
        pieces = plan_pull(
            [BlockTable(ids, 128) for ids in [[1, 3, 0], [2, 5, 4]]],
            [BlockTable(ids, 128) for ids in [[-1, 2, 1], [-1, 0, 5]]],
            range(384),
            destination,
        )
        expected[0][[2, 1]], expected[1][[0, 5]] = source[0][[3, 0]], source[1][[5, 4]]
    else:
        pieces = [Piece(0, 3, 7, 1, 100, 1_200_000), Piece(1, 0, 990, 5, 0, 10)]
        expected[0][1, 100:1_200_100] = source[0][3, 7:1_200_007]
        expected[1][5, :10] = source[1][0, 990:1000]
    asyncio.run(move(backend, *ends, pieces))
    assert all(map(torch.equal, destination, expected))


@each_backend
def test_more_blocks_than_staging_holds_change_layout_on_the_way(backend):
    source, destination = make_kv(True, KV_LAYOUT_TOKEN_MAJOR), make_kv(False)
    theirs, ours = [4, 0, 2, 5, 1], [0, 1, 5, 4, 3]
    pieces = plan_pull(
        [BlockTable(ids, 128) for ids in [theirs] * 2],
        [BlockTable(ids, 128) for ids in [ours] * 2],
        range(640),
        [group.blocks for group in destination],
    )
    asyncio.run(move(backend, source, destination, pieces))
    for sent, received in zip(source, destination, strict=True):
        layer = sent.group.num_layers - 1
        assert all(map(torch.equal, sent.read(layer, theirs), received.read(layer, ours)))
        assert not received.blocks[2].any()


def test_a_cancelled_nixl_read_ends_only_when_no_more_bytes_can_arrive():
    """The agent is a stand-in: reads on one host never stall, as they can over RDMA."""
    posted, has_ended = [], threading.Event()
    agent = SimpleNamespace(
        post_read=lambda remote, destination, pieces: posted.append(pieces),
        is_done=lambda handle: has_ended.is_set(),
        release=lambda handle: None,
    )

    async def cancel_both():
        transport = NixlTransport(agent, SimpleNamespace(name="owner"), [None])
        begun, queued = (
            asyncio.create_task(transport.read(b"", [Piece(0, i, 0, i, 0, 1)])) for i in range(2)
        )
        while not posted:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        begun.cancel()
        queued.cancel()
        await asyncio.wait([begun, queued], timeout=0.2)
        states = [begun.done(), queued.done()]
        has_ended.set()
        await asyncio.wait([begun])
        return states

    assert asyncio.run(cancel_both()) == [False, True]
    assert len(posted) == 1
