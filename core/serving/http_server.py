"""HTTP servers, set up the same way everywhere."""

import asyncio
import contextlib
import errno
import functools
import socket
import ssl
from collections.abc import Iterator
from typing import Any

import uvicorn
from starlette.types import Message, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from ..tenancy.tenants import EVERYONE, current_tenant, visible_tenant
from ..utils.network import HTTP_FRACTION, count_descriptors
from .connections import ANONYMOUS, KEEP_ALIVE_S, Connection, Connections

_SHUTDOWN_S = 2  # for replies that are on their way out
_ACCEPTED_AT_ONCE = 8  # few, so that a new connection is read before later ones push it out
_OUT_OF_DESCRIPTORS_S = 0.01  # or it would spin, if it has no connection to close
_MAX_HEADER_BYTES = 64 << 10
_FIELD_BYTES = 128  # that a parsed header takes, besides its text
_FRAMING_BYTES = 1024  # between a body's chunks. Anything longer is trailers
_MAX_PIPELINED = 64

IS_EXEMPT = "is_exempt"
"""An app sets this in a request's scope, to have it served even at the limit of connections."""


class HttpServer(uvicorn.Server):
    """Accepts connections itself, since uvicorn learns of one only after its TLS handshake."""

    def __init__(
        self, app: Any, cert_file: str | None, key_file: str | None, client_ca_file: str | None
    ) -> None:
        self.connections = Connections(count_descriptors(HTTP_FRACTION))
        self._listeners: list[socket.socket] = []
        self._starting: set[asyncio.Task[None]] = set()
        config = uvicorn.Config(
            functools.partial(_count_request, self.connections, app),
            interface="asgi3",
            lifespan="off",
            log_config=None,
            access_log=False,
            timeout_keep_alive=KEEP_ALIVE_S,
            timeout_graceful_shutdown=_SHUTDOWN_S,
            ssl_certfile=cert_file,
            ssl_keyfile=key_file,
            ssl_ca_certs=client_ca_file,
            ssl_cert_reqs=ssl.CERT_REQUIRED if client_ca_file else ssl.CERT_NONE,
            ws="none",
        )
        super().__init__(config)

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the command handles them

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup([])
        self._listeners = sockets or []

    async def main_loop(self) -> None:
        accepting = [asyncio.create_task(self._accept(each)) for each in self._listeners]
        try:
            await super().main_loop()
        finally:
            for task in (*accepting, *self._starting):
                task.cancel()
            await asyncio.gather(*accepting, *self._starting, return_exceptions=True)

    async def _accept(self, listener: socket.socket) -> None:
        loop, is_readable = asyncio.get_running_loop(), asyncio.Event()
        listener.setblocking(False)
        loop.add_reader(descriptor := listener.fileno(), is_readable.set)
        try:
            while await is_readable.wait():
                is_readable.clear()
                for _ in range(_ACCEPTED_AT_ONCE):
                    try:
                        accepted, _ = listener.accept()
                    except OSError as error:
                        if error.errno in (errno.EMFILE, errno.ENFILE):
                            self.connections.make_room()
                            await asyncio.sleep(_OUT_OF_DESCRIPTORS_S)
                        break
                    self.connections.add(connection := Connection(accepted))
                    self._starting.add(task := asyncio.create_task(self._start(connection)))
                    task.add_done_callback(self._starting.discard)
        finally:
            loop.remove_reader(descriptor)

    async def _start(self, connection: Connection) -> None:
        loop, accepted = asyncio.get_running_loop(), connection.socket
        try:
            accepted.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            make = functools.partial(_Protocol, self, connection)
            await loop.connect_accepted_socket(make, accepted, ssl=self.config.ssl)
        except OSError:  # it hung up, or its handshake failed
            self.connections.remove(connection)


class _Protocol(HttpToolsProtocol):
    """Adds limits on header size and on pipelined requests, which uvicorn lacks."""

    def __init__(self, server: HttpServer, connection: Connection) -> None:
        super().__init__(server.config, server.server_state, {"connection": connection})
        self._all, self._connection = server.connections, connection
        self._header_bytes = 0
        self._is_in_headers = False
        self._first_bytes = 0  # of a read that ended the request before, and began these headers
        self._unanswered: list[RequestResponseCycle] = []

    def connection_made(self, transport: asyncio.Transport) -> None:
        self._connection.transport = transport
        super().connection_made(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._all.remove(self._connection)
        self._all.count_headers(self._connection, 0)
        self._connection.transport = None
        super().connection_lost(exc)
        for cycle in self._unanswered:  # uvicorn tells only the last of pipelined requests
            if not cycle.response_complete:
                cycle.disconnected = True
                cycle.message_event.set()
        self._unanswered = []

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > _MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are over {_MAX_HEADER_BYTES >> 10} KiB.")
        size_bytes = 0
        if self._is_in_headers or self._header_bytes > _FRAMING_BYTES:
            self._first_bytes = self._first_bytes if self._header_bytes else len(data)
            num_fields = len(self.headers or ())
            size_bytes = self._first_bytes + self._header_bytes + num_fields * _FIELD_BYTES
        self._all.count_headers(self._connection, size_bytes)

    def on_message_begin(self) -> None:
        self._is_in_headers = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._header_bytes, self._first_bytes, self._is_in_headers = 0, 0, False
        if len(self.pipeline) >= _MAX_PIPELINED:
            raise ValueError("too many requests ahead")  # which uvicorn answers with a 400
        super().on_headers_complete()
        cycles = (*self._unanswered, self.cycle)
        self._unanswered = [cycle for cycle in cycles if cycle and not cycle.response_complete]

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)


async def _count_request(
    connections: Connections, app: Any, scope: Scope, receive: Receive, send: Send
) -> None:
    """Mark the connection as busy for its tenant, who is known once the app reads or replies.

    Only a request whose body is read can be refused, so `/health` never is.
    """
    connection, is_settled = scope["state"]["connection"], False
    current_tenant.set(EVERYONE)  # a pipelined request starts in the context of the one before
    visible_tenant.set(None)
    connections.set_busy(connection, ANONYMOUS)
    connection.num_requests = number = connection.num_requests + 1

    async def receive_body() -> Message:
        nonlocal is_settled
        if not is_settled:
            is_settled = True
            connections.set_idle(connection)
            if not scope.get(IS_EXEMPT):
                connections.check_room(current_tenant.get())
            connections.set_busy(connection, current_tenant.get())
        return await receive()

    def send_reply(message: Message) -> Any:
        nonlocal is_settled
        if not is_settled:
            is_settled = True
            if (tenant := current_tenant.get()) != EVERYONE and message["status"] < 400:
                connections.set_busy(connection, tenant)
        return send(message)

    try:
        await app(scope, receive_body, send_reply)
    finally:
        if connection.num_requests == number:  # or else its reply is out, and the next has begun
            connections.set_idle(connection)
