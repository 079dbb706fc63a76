"""What a gRPC port does with more connections, and more calls, than it has room for."""

import asyncio
import collections
import contextlib
import time

import grpc
import pytest
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool

from splitserve.core.serving import rpc
from splitserve.core.serving.channels import ChannelFactory
from splitserve.core.serving.inflight_limiter import InflightLimiter
from splitserve.core.tenancy.tenants import Tenant, current_tenant
from splitserve.core.utils.network import join_address

CAPACITY, NUM_KEPT, MOST_BUSY = 64, 48, 40


def describe_service():
    kinds = {"input_type": ".splitserve.v1.Nothing", "output_type": ".splitserve.v1.Nothing"}
    file = FileDescriptorProto(name="port.proto", package="splitserve.v1")
    file.message_type.add(name="Nothing")
    names = "Quick", "Slow", "Abort"
    file.service.add(name="Port", method=[{"name": name} | kinds for name in names])
    return DescriptorPool().Add(file).services_by_name["Port"]


class Port:
    def __init__(self, host, client_host, **options):
        guards = {"Port": lambda key: current_tenant.set(Tenant(key.decode()))}
        self.server = rpc.RpcServer(host, 0, guards, **options)
        self.server.add(describe_service(), InflightLimiter(), self)
        self.address, self.closing = (client_host, self.server.port), contextlib.AsyncExitStack()
        self.may_answer, self.peers = asyncio.Event(), []

    async def Quick(self, request, context):
        self.peers.append(context.peer())
        return request

    Abort = Quick

    async def Slow(self, request, context):
        self.peers.append(context.peer())
        await self.may_answer.wait()
        return request

    def channel(self, key):
        channel = ChannelFactory(key).open(join_address(*self.address))
        self.closing.push_async_callback(channel.close)
        return channel

    async def connect(self):
        """Returns a task that ends when the server closes it."""
        reader, writer = await asyncio.open_connection(*self.address)
        self.closing.callback(writer.close)
        return asyncio.create_task(reader.read())


async def call(channel, method):
    try:
        await channel.unary_unary(f"/splitserve.v1.Port/{method}")(b"")
    except grpc.aio.AioRpcError as error:
        return error.code().name
    return "OK"


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


@pytest.fixture
def run(monkeypatch):
    monkeypatch.setattr(rpc, "count_descriptors", lambda fraction: CAPACITY)
    handshake = ("grpc.server_handshake_timeout_ms", 600_000)  # so that no deadline closes any
    monkeypatch.setattr(rpc, "_OPTIONS", list((dict(rpc._OPTIONS) | dict([handshake])).items()))

    async def serve(test, host="127.0.0.1", client_host="127.0.0.1", **options):
        port = Port(host, client_host, **options)
        await port.server.start()
        try:
            async with port.closing:
                await asyncio.wait_for(test(port), 120)
        finally:
            await port.server.stop()

    return lambda *arguments, **options: asyncio.run(serve(*arguments, **options))


@pytest.mark.parametrize(
    "host", ["127.0.0.1", pytest.param("::1", marks=pytest.mark.platform("ipv6"))]
)
def test_connections_with_no_key_make_room_and_end_no_tenants(run, host):
    async def test(port):
        idle = port.channel("a")
        assert await call(idle, "Quick") == "OK"
        slow = asyncio.create_task(call(port.channel("a"), "Slow"))
        await until(lambda: len(port.peers) == 2)
        silent = [await port.connect() for _ in range(3 * CAPACITY)]
        await until(lambda: sum(not each.done() for each in silent) <= NUM_KEPT - 2)
        await (new := port.channel("b")).channel_ready()
        assert await call(new, "Quick") == "OK"
        assert await call(idle, "Quick") == "OK"
        assert port.peers[-1] == port.peers[0]
        port.may_answer.set()
        assert await slow == "OK"

    run(test, host, host)


def test_a_tenant_with_many_connections_is_refused_first_and_loses_its_own(run):
    async def test(port):
        idle = port.channel("a")
        assert await call(idle, "Quick") == "OK"
        own = [port.channel("b") for _ in range(MOST_BUSY)]
        slow = [asyncio.create_task(call(channel, "Slow")) for channel in own]
        await until(lambda: len(port.peers) == 1 + MOST_BUSY)
        assert await call(own[0], "Quick") == "OK"
        assert await call(port.channel("a"), "Quick") == "OK"
        refused = [port.channel("b") for _ in range(12)]
        assert {await call(each, "Quick") for each in refused} == {"RESOURCE_EXHAUSTED"}
        assert await call(refused[-1], "Abort") == "OK"
        port.may_answer.set()
        assert set(await asyncio.gather(*slow)) == {"OK"}
        ready = grpc.ChannelConnectivity.READY
        await until(
            lambda: sum(each.get_state() == ready for each in own + refused) <= NUM_KEPT - 2
        )
        assert await call(idle, "Quick") == "OK"
        assert port.peers[-1] == port.peers[0]

    run(test)


def test_no_call_of_thousands_on_one_channel_is_cancelled(run):
    async def test(port):
        await (channel := port.channel("b")).channel_ready()
        calls = [asyncio.create_task(call(channel, "Slow")) for _ in range(3000)]
        await until(lambda: port.peers)
        time.sleep(0.3)  # noqa: ASYNC251 (as a busy server, for which calls pile up in gRPC)
        await until(lambda: len(port.peers) >= 1500 + 1024 or any(c.done() for c in calls))
        assert await call(port.channel("a"), "Quick") == "OK"
        assert len(port.peers) == 1500 + 1024 + 1
        port.may_answer.set()
        assert collections.Counter(await asyncio.gather(*calls)) == {"OK": 3000}

    run(test, max_queued=1500)
