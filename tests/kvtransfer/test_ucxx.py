"""UCXX gives only leased bytes, and a read that ends early leaves nothing behind."""

import asyncio
import contextlib
import time
from types import SimpleNamespace

import grpc
import psutil
import pytest
import torch
from fleets import HOST

from splitserve.context_server.leases import Lease, Leases
from splitserve.context_server.transfer_service import KvTransferService
from splitserve.core.serving.channels import ChannelFactory
from splitserve.core.serving.rpc import RpcServer
from splitserve.kernels.paged_kv import CacheGroup, CacheSpec, PagedKv
from splitserve.kernels.reference import ReferenceKernels
from splitserve.kvtransfer.backends import ucxx_transport
from splitserve.kvtransfer.backends.interfaces import listening_sockets, own_ip
from splitserve.kvtransfer.backends.ucxx_socket import UcxxSocket
from splitserve.kvtransfer.layout.plan import Piece
from splitserve.kvtransfer.layout.state import LocalPool
from splitserve.kvtransfer.layout.transport import TransferError
from splitserve.kvtransfer.transports import Transports
from splitserve.v1.kv_transfer_pb2 import AgentState
from splitserve.v1.kv_transfer_pb2_grpc import KvTransferStub, add_KvTransferServicer_to_server

pytestmark = pytest.mark.platform("linux")

GROUP = CacheGroup(
    CacheSpec(4, 128, 128, torch.float32), range(8)
)  # 4 MiB a block, so a pull outgrows any socket
LEASED = list(range(8))


def make_transports(name, backend, channels=None):
    kv = [PagedKv.allocate(GROUP, len(LEASED) + 1)]
    pool = LocalPool(name, kv, ReferenceKernels(), b"", max_tokens_in_buffer=1)
    return Transports(pool, backend, channels or ChannelFactory())


@contextlib.asynccontextmanager
async def connected(src_backend="UCXX", dst_backend="UCXX"):
    src, dst = make_transports("owner", src_backend), make_transports("r", dst_backend)
    for transports in (src, dst):
        transports.nixl = None  # as between two hosts
    source, destination = src.pool.regions[0].fill_(7), dst.pool.regions[0]
    leases = Leases(60_000, release=lambda *blocks: None)
    leases.grant(lease := Lease(1, b"", 0, [LEASED], is_claimed=True))
    server = RpcServer(HOST, 0, {})
    add_KvTransferServicer_to_server(KvTransferService(leases, src), server.grpc)
    await server.start()
    address = AgentState(name="owner", connection_info=f"{HOST}:{server.port}")
    before = listening_sockets()
    try:
        async with ChannelFactory().open(address.connection_info) as channel:
            transport, _ = await dst.open_transport(address, KvTransferStub(channel))
            pieces = [Piece(0, block, 0, block, 0, GROUP.block_size_bytes) for block in LEASED]
            yield SimpleNamespace(
                transport=transport,
                src=src,
                dst=dst,
                leases=leases,
                lease=lease,
                source=source,
                destination=destination,
                read_all=lambda: transport.read(lease.id, pieces),
                sockets=lambda: listening_sockets() - before,
            )
            await transport.close()
            await until(lambda: listening_sockets() <= before)
    finally:
        await server.stop()


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


def freeze(monkeypatch, method, after):
    """The next end to call `method` with blocks stops driving UCX once `after` of them are done."""
    real = getattr(UcxxSocket, method)

    def frozen(self, messages):
        if len(messages[0]) == 1:
            return real(self, messages)
        monkeypatch.setattr(UcxxSocket, method, real)
        real(self, messages[:after])
        while not self._is_closing:
            time.sleep(0.01)
        raise TransferError("thawed")

    monkeypatch.setattr(UcxxSocket, method, frozen)


@pytest.mark.parametrize("backend", ["UCXX", "GRPC"])
def test_only_bytes_of_a_claimed_lease_leave_and_a_refusal_spoils_no_later_read(backend):
    async def run():
        async with connected(backend, backend) as pair:
            size, code = pair.source.shape[1], grpc.StatusCode
            pair.leases.grant(unclaimed := Lease(2, b"", 0, [LEASED]))
            for lease_id, piece, status in [
                (b"unknown", Piece(0, 0, 0, 0, 0, size), code.NOT_FOUND),
                (unclaimed.id, Piece(0, 0, 0, 0, 0, size), code.NOT_FOUND),
                (pair.lease.id, Piece(0, len(LEASED), 0, 0, 0, size), code.INVALID_ARGUMENT),
                (pair.lease.id, Piece(0, 0, 1, 0, 0, size), code.OUT_OF_RANGE),
            ]:
                with pytest.raises(grpc.aio.AioRpcError) as refusal:
                    await pair.transport.read(lease_id, [piece])
                assert refusal.value.code() == status
            assert not pair.destination.any()
            pair.lease.blocks[0] = [*LEASED, len(LEASED)]  # a lease may grow between reads
            await asyncio.gather(
                pair.read_all(), pair.transport.read(pair.lease.id, [Piece(0, 8, 0, 8, 0, size)])
            )
            assert torch.equal(pair.destination, pair.source)

    asyncio.run(run())


def test_a_pool_that_python_may_not_touch_is_sent_through_staging():
    async def run():
        async with connected() as pair:
            pair.src.pool.is_on_host = False  # as on a GPU
            pair.source.view(torch.float32).normal_()
            await pair.read_all()
            assert torch.equal(pair.destination[LEASED], pair.source[LEASED])

    asyncio.run(run())


def test_a_read_from_a_frozen_source_can_be_cancelled_and_then_nothing_arrives(monkeypatch):
    async def run():
        async with connected() as pair:
            freeze(monkeypatch, "_send", after=1)
            read = asyncio.create_task(pair.read_all())
            await until(lambda: pair.destination[0, 0] == 7)
            read.cancel()
            assert (await asyncio.wait([read], timeout=10))[0]
            pair.destination.zero_()
            await until(lambda: not pair.sockets())  # neither end is leaked
            assert not pair.destination.any()
            await pair.read_all()
            assert torch.equal(pair.destination[LEASED], pair.source[LEASED])

    asyncio.run(run())


def test_a_source_stops_sending_to_a_frozen_destination_when_the_lease_ends(monkeypatch):
    async def run():
        async with connected() as pair:
            freeze(monkeypatch, "_receive", after=1)
            read = asyncio.create_task(pair.read_all())
            await until(lambda: pair.destination[0, -1] == 7)
            pair.leases.end(pair.lease)
            with pytest.raises(grpc.aio.AioRpcError) as refusal:
                await asyncio.wait_for(read, 10)
            assert refusal.value.code() == grpc.StatusCode.NOT_FOUND

    asyncio.run(run())


def test_a_transport_listens_on_the_workers_address_alone_and_idles_for_free(monkeypatch):
    monkeypatch.delenv("UCX_NET_DEVICES")  # the interface follows from the host, which is loopback

    def cpu_s(threads):
        return sum(
            t.user_time + t.system_time for t in psutil.Process().threads() if t.id in threads
        )

    async def run():
        others = {thread.id for thread in psutil.Process().threads()}
        async with connected() as pair:
            await pair.read_all()
            assert [ip for ip, _ in pair.sockets()] == [HOST, HOST]
            threads = {thread.id for thread in psutil.Process().threads()} - others
            start = cpu_s(threads)
            await asyncio.sleep(0.5)
            assert cpu_s(threads) - start < 0.05

    asyncio.run(run())


def test_a_worker_on_every_address_uses_the_one_that_leads_to_its_peer():
    assert own_ip("0.0.0.0", HOST) == own_ip("localhost", "elsewhere") == HOST


def test_default_takes_grpc_if_nothing_crosses_ucx(monkeypatch):
    monkeypatch.setattr(ucxx_transport, "_WIRE_UP_TIMEOUT_S", 0.3)
    monkeypatch.setattr(UcxxSocket, "_send", lambda self, messages: None)  # as if firewalled

    async def run():
        async with connected("DEFAULT", "DEFAULT") as pair:
            (path,) = pair.dst.reports()
            assert pair.transport.name == path.transport == "grpc"
            assert f"UCX cannot reach {HOST}:" in path.reason

    asyncio.run(run())


def test_under_tls_ucx_is_taken_only_on_a_trusted_fabric():
    credentials = grpc.ssl_channel_credentials()
    closed = make_transports("a", "DEFAULT", ChannelFactory(None, credentials))
    assert closed.nixl is None
    assert "trusted_fabric" in closed.why_no_nixl
    assert "trusted_fabric" in closed.why_no_ucxx
    trusted = make_transports(
        "b", "DEFAULT", ChannelFactory(None, credentials, has_trusted_fabric=True)
    )
    assert (trusted.why_no_nixl, trusted.why_no_ucxx) == ("", "")
