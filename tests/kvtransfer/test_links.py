"""Each transport moves the pieces that it is given, and nothing else."""

import asyncio
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from fleets import HAS_NIXL, HOST

from splitserve.context_server.leases import Lease, Leases
from splitserve.context_server.transfer_service import KvTransferService
from splitserve.core.rpc import RpcServer, open_channel
from splitserve.kvtransfer.nixl_link import NixlLink
from splitserve.kvtransfer.plan import Piece, plan_pull
from splitserve.kvtransfer.state import LocalPool
from splitserve.kvtransfer.transports import Transports
from splitserve.v1.kv_transfer_pb2 import AgentState, CacheState
from splitserve.v1.kv_transfer_pb2_grpc import KvTransferStub, add_KvTransferServicer_to_server

SHAPES = [
    (4, 2_500_000),
    (6, 1000),
]  # two cache groups; the first one's blocks take several messages


async def move(backend, source, destination, pieces):
    leases = Leases(60_000, release=lambda blocks: None)
    leases.grant(lease := Lease(1, b"", 0, [list(range(n)) for n, _ in SHAPES], is_claimed=True))
    server = RpcServer(HOST, 0, ["KvTransfer"])
    owner = Transports(LocalPool("owner", CacheState(), source), backend)
    add_KvTransferServicer_to_server(KvTransferService(leases, owner), server.grpc)
    await server.start()
    address = AgentState(name="owner", connection_info=f"{HOST}:{server.port}")
    async with open_channel(address.connection_info) as channel:
        reader = Transports(LocalPool("reader", CacheState(), destination), backend)
        link = await reader.open_link(address, KvTransferStub(channel))
        assert link.name == backend.lower()
        await link.read(lease.id, pieces)
        await link.close()
    await server.stop()


@pytest.mark.parametrize("backend", ["GRPC", *["NIXL"] * HAS_NIXL])
@pytest.mark.parametrize("is_whole", [True, False], ids=["whole blocks", "parts of blocks"])
def test_a_link_moves_exactly_its_pieces(backend, is_whole):
    rng = np.random.default_rng(0)
    source = [rng.integers(1, 256, shape, dtype=np.uint8) for shape in SHAPES]
    destination, expected = ([np.zeros(shape, np.uint8) for shape in SHAPES] for _ in range(2))
    if is_whole:
        pieces = plan_pull([[1, 3, 0], [2, 5, 4]], [[0, 2, 1], [3, 0, 5]], 1, destination)
        expected[0][[2, 1]], expected[1][[0, 5]] = source[0][[3, 0]], source[1][[5, 4]]
    else:
        pieces = [Piece(0, 3, 7, 1, 100, 1_200_000), Piece(1, 0, 990, 5, 0, 10)]
        expected[0][1, 100:1_200_100], expected[1][5, :10] = (
            source[0][3, 7:1_200_007],
            source[1][0, 990:],
        )
    asyncio.run(move(backend, source, destination, pieces))
    assert all(map(np.array_equal, destination, expected))


def test_a_cancelled_nixl_read_ends_only_when_no_more_bytes_can_arrive():
    """The agent is a stand-in: reads on one host never stall, as they can over RDMA."""
    posted, has_ended = [], threading.Event()
    agent = SimpleNamespace(
        post_read=lambda remote, group, pieces: posted.append(pieces),
        is_done=lambda handle: has_ended.is_set(),
        release=lambda handle: None,
    )

    async def cancel_both():
        link = NixlLink(agent, SimpleNamespace(name="owner"))
        begun, queued = (
            asyncio.create_task(link.read(b"", [Piece(0, i, 0, i, 0, 1)])) for i in range(2)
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
