"""Which of an HTTP port's connections are closed, and when."""

import asyncio
import contextlib
import resource
import socket
import ssl
import subprocess
import sys

import pytest
import trustme
import uvloop

from splitserve.core.serving import connections
from splitserve.core.serving.http_server import IS_EXEMPT, HttpServer
from splitserve.core.tenancy.tenants import Tenant, current_tenant
from splitserve.core.utils.errors import RequestError
from splitserve.core.utils.network import listen

HOST, CAPACITY, LARGE_BYTES = "127.0.0.1", 32, 12 << 20
TENANTS = {b"a": Tenant("a"), b"b": Tenant("b"), b"heavy": Tenant("heavy", 3)}


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


class Port:
    """Its app reads a POST's body, and holds the reply until the test ends."""

    def __init__(self, files, client_tls):
        self.listener, self.client_tls = listen(HOST, 0, "--port"), client_tls
        self.server = HttpServer(self.app, *files, None)
        self.connections, self.seen = self.server.connections, []
        self.connections.capacity = CAPACITY
        self.may_answer, self.writers = asyncio.Event(), []

    async def app(self, scope, receive, send):
        if key := dict(scope["headers"]).get(b"key"):
            current_tenant.set(TENANTS[key])
        scope[IS_EXEMPT] = scope["path"] == "/abort"
        self.seen.append(current_tenant.get().name)
        status, body = 200, bytes(LARGE_BYTES) if scope["path"] == "/large" else b"ok"
        try:
            if scope["method"] == "POST":
                await receive()
        except RequestError:
            status = 429
        headers = [(b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": status, "headers": headers})
        if status == 200 and scope["path"] == "/slow":
            await self.may_answer.wait()
        await send({"type": "http.response.body", "body": body})

    async def connect(self, shakes_hands=True):
        tls = self.client_tls if shakes_hands else None
        reader, writer = await asyncio.open_connection(*self.listener.getsockname(), ssl=tls)
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 17)
        self.writers.append(writer)
        return reader, writer

    async def ask(self, line, key="", connection=None):
        """Returns the status, and the reader of the body."""
        reader, writer = connection or await self.connect()
        writer.write(f"{line} HTTP/1.1\r\nkey: {key}\r\n\r\n".encode())
        return int((await reader.readuntil(b"\r\n\r\n")).split()[1]), reader

    async def fill(self, key):
        """Slow requests, until one is refused."""
        readers = []
        while (reply := await self.ask("POST /slow", key))[0] == 200:
            readers.append(reply[1])
        assert reply[0] == 429
        return readers


async def rest_of(reader, size_bytes=-1):
    """Nothing, if the connection was reset."""
    with contextlib.suppress(ConnectionError):
        return await reader.read(size_bytes)
    return b""


@pytest.fixture(params=["plain", "TLS"])
def run(request, tmp_path, caplog):
    files, client_tls = (None, None), None
    if request.param == "TLS":
        authority, client_tls = trustme.CA(), ssl.create_default_context()
        authority.configure_trust(client_tls)
        files = (str(tmp_path / "server.pem"),) * 2
        authority.issue_cert(HOST).private_key_and_cert_chain_pem.write_to_path(files[0])

    async def serve(test):
        port = Port(files, client_tls)
        serving = asyncio.create_task(port.server.serve([port.listener]))
        try:
            await asyncio.wait_for(test(port), 120)
        finally:
            port.may_answer.set()
            for writer in port.writers:
                writer.transport.abort()
        await until(lambda: not port.connections and not port.server.server_state.connections)
        port.server.should_exit = True
        await serving

    yield lambda test: uvloop.run(serve(test))
    assert not [record for record in caplog.get_records("call") if record.levelname == "ERROR"]


def test_the_longest_idle_connections_go_and_none_that_is_being_answered(run):
    async def test(port):
        _, slow = await port.ask("POST /slow", "a")
        _, unread = await port.ask("GET /large", "a")
        idle = [(await port.connect(shakes_hands=False))[0] for _ in range(3 * CAPACITY)]
        assert (await port.ask("GET /health"))[0] == 200
        num_kept = CAPACITY - 3
        assert {await rest_of(reader) for reader in idle[:-num_kept]} == {b""}
        assert not any(reader.at_eof() for reader in idle[-num_kept:])
        port.may_answer.set()
        assert await slow.readexactly(2) == b"ok"
        await unread.readexactly(LARGE_BYTES)

    run(test)


def test_headers_and_handshakes_have_a_deadline_however_they_trickle(run, monkeypatch):
    async def trickle(reader, writer):
        writer.write(b"GET / HTTP/1.1\r\n")
        closed = asyncio.ensure_future(rest_of(reader))
        while not (await asyncio.wait([closed], timeout=0.02))[0]:
            if not writer.is_closing():
                writer.write(b"a: b\r\n")

    async def test(port):
        fresh, used = await port.connect(), await port.connect()
        _, slow = await port.ask("POST /slow", "a")
        await port.ask("GET /health", connection=used)
        monkeypatch.setattr(connections, "HEADERS_S", 0.2)
        monkeypatch.setattr(connections, "KEEP_ALIVE_S", 0)
        await port.ask("GET /health", connection=fresh)
        silent, _ = await port.connect(shakes_hands=False)
        await asyncio.gather(trickle(*fresh), rest_of(silent))
        port.may_answer.set()
        assert await slow.readexactly(2) == b"ok"
        assert not used[0].at_eof()

    run(test)


def test_a_tenant_with_every_connection_shuts_out_no_other_and_no_probe(run):
    async def test(port):
        first = await port.fill("b")
        assert len(first) == CAPACITY * 3 // 4
        assert (await port.ask("GET /health"))[0] == 200
        assert (await port.ask("POST /quick", "a"))[0] == 200
        assert (await port.ask("POST /abort", "b"))[0] == 200
        second = await port.fill("heavy")
        assert len(second) == len(first) * 3 // 4
        assert (await port.ask("GET /health"))[0] == 200
        port.may_answer.set()
        assert {await rest_of(reader, 2) for reader in second} == {b"ok"}
        ends = [await rest_of(reader, 2) for reader in first]
        num_kept = CAPACITY * 7 // 8 - len(second)
        assert ends == [b"ok"] * num_kept + [b""] * (len(first) - num_kept)

    run(test)


def test_requests_with_no_key_end_no_tenants(run):
    async def test(port):
        readers = await port.fill("b")
        for _ in range(CAPACITY):
            await port.ask("GET /slow")
        assert (await port.ask("POST /quick", "a"))[0] == 200
        port.may_answer.set()
        assert {await rest_of(reader, 2) for reader in readers} == {b"ok"}

    run(test)


@pytest.mark.parametrize(
    "data",
    [b"GET / HTTP/1.1\r\na: " + b"a" * (1 << 20), b"GET /slow HTTP/1.1\r\n\r\n" * 100],
    ids=["headers", "pipelined requests"],
)
def test_a_connection_cannot_pile_up_memory_before_its_key_is_checked(run, data, monkeypatch):
    monkeypatch.setattr(connections, "HEADERS_S", 600)

    async def test(port):
        reader, writer = await port.connect()
        writer.write(data)
        await rest_of(reader)
        assert len(port.seen) <= 1

    run(test)


@pytest.mark.parametrize(
    "data",
    [
        b"GET / HTTP/1.1\r\na: " + b"a" * 10_000,
        b"GET / HTTP/1.1" + b"\r\na: b" * 75,
        b"GET / HTTP/1.1\r\n\r\nGET / HTTP/1.1\r\na: " + b"a" * 10_000,
    ],
    ids=["one long field", "many fields", "after a request"],
)
def test_the_oldest_unfinished_headers_go_when_all_together_are_too_large(run, data, monkeypatch):
    monkeypatch.setattr(connections, "HEADERS_S", 600)
    monkeypatch.setattr(connections, "MAX_UNFINISHED_BYTES", 25_000)

    async def test(port):
        idle, opened = await port.connect(), [await port.connect() for _ in range(5)]
        for _, writer in opened:
            writer.write(data)
            assert (await port.ask("GET /health"))[0] == 200
        for reader, _ in opened[:3]:
            await rest_of(reader)
        for reader, writer in opened[3:]:
            writer.write(b"\r\nconnection: close\r\n\r\n")
            assert (await rest_of(reader)).count(b" 200 ") == data.count(b"GET")
        assert (await port.ask("GET /health", connection=idle))[0] == 200

    run(test)


def test_a_pipelined_request_is_not_the_tenants_of_the_one_before(run):
    async def test(port):
        _, writer = await port.connect()
        writer.write(b"GET / HTTP/1.1\r\nkey: a\r\n\r\nGET / HTTP/1.1\r\n\r\n")
        await until(lambda: len(port.seen) == 2)
        assert port.seen == ["a", ""]

    run(test)


def test_the_soft_limit_is_raised_to_the_hard_one_and_divided():
    hard = min(4096, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
    script = f"""if True:
        import resource
        from splitserve.core.utils.network import HTTP_FRACTION, count_descriptors
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, {hard}))
        print(count_descriptors(HTTP_FRACTION), *resource.getrlimit(resource.RLIMIT_NOFILE))
    """
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert list(map(int, printed.split())) == [hard * 5 // 8, hard, hard]
