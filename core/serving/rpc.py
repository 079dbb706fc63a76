"""gRPC servers, set up the same way everywhere."""

import asyncio
import functools
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, Protocol

import grpc
from google.protobuf.descriptor import MethodDescriptor, ServiceDescriptor
from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass
from grpc.aio import ServicerContext
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from ..config.limits import MAX_PARTS
from ..protocol.checks import check_entry_counts
from ..protocol.requests import new_request_id
from ..tenancy.tenants import current_tenant
from ..utils.errors import RETRY_AFTER_S, RequestError, SetupError, internal, invalid
from ..utils.logs import current_request_id
from ..utils.network import GRPC_FRACTION, count_descriptors, join_address
from .channels import SIZE_OPTIONS
from .connections import HEADERS_S, KEEP_ALIVE_S
from .inflight_limiter import InflightLimiter
from .rpc_connections import RpcConnections

Guard = Callable[[bytes], object]
"""Takes a call's `authorization`, and raises a `RequestError` to refuse it."""


class OnRefusal(Protocol):
    def __call__(self, error: RequestError, *, route: str) -> None: ...


_ENDLESS_METHODS = ("WatchCache", "WatchIterationStats")
_EXEMPT = ("Abort", "CloseSession", "Admin", "Weights")  # methods and services that make room
_NO_LIMIT = 2**31 - 1
_MAX_RUNNING = 1024  # of one connection's calls, when the rest fill the queue
_OPTIONS = [
    *SIZE_OPTIONS,
    ("grpc.so_reuseport", 0),  # or a second server would silently share the port
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
    # gRPC cancels the calls that Python has yet to take, from 1,000 of them on, or after 30 s.
    ("grpc.server.max_pending_requests", _NO_LIMIT),
    ("grpc.server.max_pending_requests_hard_limit", _NO_LIMIT),
    ("grpc.server_max_unrequested_time_in_server", 24 * 3600),
    ("grpc.http.overload_protection", 0),  # or calls that have just ended get new ones refused
    ("grpc.server_handshake_timeout_ms", 1000 * HEADERS_S),
    ("grpc.max_connection_idle_ms", 1000 * KEEP_ALIVE_S),
]


def _is_not_a_disconnect(record: logging.LogRecord) -> bool:
    """Filters the error that gRPC logs if a caller disconnects just as its status is sent."""
    return not record.getMessage().startswith("ExecuteBatchError raised in core")


class RpcServer:
    """A server with reflection and health, which need no key. Add its services, then `start`."""

    def __init__(
        self,
        host: str,
        port: int,
        services: Mapping[str, Guard],
        credentials: grpc.ServerCredentials | None = None,
        silence_s: float = 60,
        on_refusal: OnRefusal = lambda error, route: None,
        max_queued: int = 1024,
    ) -> None:
        """`services` maps each service to its guard. `Service/Method` overrides that for one.

        A caller that answers no ping for `silence_s` is dropped, which ends its calls. A channel
        may open somewhat more calls than `max_queued`, so that it learns when the queue is full.
        Further calls wait in the client, where they cost nothing and delay nobody.
        """
        logging.getLogger("grpc._cython.cygrpc").addFilter(_is_not_a_disconnect)
        guards = {f"splitserve.v1.{name}": guard for name, guard in services.items()}
        pings = ("keepalive_time_ms", "keepalive_timeout_ms", "http2.ping_timeout_ms")
        options = [*_OPTIONS, *((f"grpc.{name}", int(500 * silence_s)) for name in pings)]
        options.append(("grpc.http2.max_pings_without_data", 0))
        options.append(("grpc.max_concurrent_streams", min(max_queued + _MAX_RUNNING, _NO_LIMIT)))
        self.connections = RpcConnections(count_descriptors(GRPC_FRACTION))
        options.append(("grpc.max_allowed_incoming_connections", self.connections.capacity))
        self._evicting: asyncio.Task[None] | None = None
        self._on_refusal = on_refusal
        self.grpc = grpc.aio.server(
            interceptors=[_AuthInterceptor(guards, self._refuse)], options=options
        )
        self._services = [name for name in guards if "/" not in name]
        self._health = health.aio.HealthServicer()  # pyright: ignore[reportAttributeAccessIssue]
        self._is_serving: bool | None = None
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.grpc)
        names = [*self._services, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self.grpc)
        address = join_address(host, port)
        try:
            if credentials is None:
                self.port = self.grpc.add_insecure_port(address)
            else:
                self.port = self.grpc.add_secure_port(address, credentials)
        except RuntimeError:
            raise SetupError(f"Cannot listen on {address}.") from None

    def add(self, service: ServiceDescriptor, limiter: InflightLimiter, *servicers: object) -> None:
        """Each method goes to the one servicer that has it, and may raise `RequestError`."""
        handlers = {}
        for method in service.methods:
            (call,) = filter(None, (getattr(each, method.name, None) for each in servicers))
            handlers[method.name] = self._handler(method, call, limiter)
        handler = grpc.method_handlers_generic_handler(service.full_name, handlers)
        self.grpc.add_generic_rpc_handlers([handler])

    async def start(self, is_serving: bool = True) -> None:
        await self.set_serving(is_serving)
        await self.grpc.start()
        self._evicting = asyncio.create_task(self.connections.run_eviction(self.port))

    async def set_serving(self, is_serving: bool) -> None:
        if is_serving != self._is_serving:
            self._is_serving, states = is_serving, health_pb2.HealthCheckResponse
            for name in ("", *self._services):
                await self._health.set(name, states.SERVING if is_serving else states.NOT_SERVING)

    async def stop(self, grace_s: float | None = None) -> None:
        if self._evicting is not None:
            self._evicting.cancel()
        await self.grpc.stop(grace_s)

    def _handler(
        self, method: MethodDescriptor, call: Callable[..., Any], limiter: InflightLimiter
    ) -> grpc.RpcMethodHandler:
        service, kind = method.containing_service, GetMessageClass(method.input_type)
        route, is_endless = f"/{service.full_name}/{method.name}", method.name in _ENDLESS_METHODS
        is_exempt = method.name in _EXEMPT or service.name in _EXEMPT

        async def handle(data: object, context: ServicerContext) -> Message | None:
            """Parses the request itself, because gRPC would answer a malformed one with UNKNOWN."""
            try:
                with (
                    self.connections.call(context.peer(), current_tenant.get(), is_exempt),
                    limiter.enter(is_endless) as count_bytes,
                ):
                    if not isinstance(data, bytes):  # a stream keeps to limits of its own
                        return await call(_read_all(kind, context), context)
                    count_bytes(len(data))
                    return await call(_parse(kind, data), context)
            except RequestError as error:
                await self._refuse(route, error, data, context)
            except Exception as error:
                if not context.done() and not context.cancelled():  # or else a write has failed
                    await self._refuse(route, internal(error), data, context)

        serialize = GetMessageClass(method.output_type).SerializeToString
        takes = "stream" if method.client_streaming else "unary"
        gives = "stream" if method.server_streaming else "unary"
        make = getattr(grpc, f"{takes}_{gives}_rpc_method_handler")
        return make(handle, response_serializer=serialize)

    async def _refuse(
        self, route: str, error: RequestError, _: object, context: ServicerContext
    ) -> None:
        current_request_id.set(request_id := current_request_id.get() or new_request_id())
        self._on_refusal(error, route=route)
        trailers = [("x-request-id", str(request_id))]
        if error.status == grpc.StatusCode.RESOURCE_EXHAUSTED:
            trailers.append(("retry-after", str(RETRY_AFTER_S)))
            trailers.append(("grpc-retry-pushback-ms", str(1000 * RETRY_AFTER_S)))
        await context.abort(error.status, error.message, tuple(trailers))


class _AuthInterceptor(grpc.aio.ServerInterceptor):
    """Refuses a call by its headers, before any message is read."""

    def __init__(self, guards: Mapping[str, Guard], refuse: Callable[..., Awaitable[None]]) -> None:
        self._guards = guards
        self._refuse = refuse

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        method, handler = handler_call_details.method, await continuation(handler_call_details)
        try:
            name = method.lstrip("/")
            if guard := self._guards.get(name) or self._guards.get(name.rpartition("/")[0]):
                headers = dict(handler_call_details.invocation_metadata or ())
                guard(headers.get("authorization", "").encode(errors="replace"))
            if handler is None:
                raise RequestError(grpc.StatusCode.UNIMPLEMENTED, "There is no such method.")
        except RequestError as error:
            refuse = functools.partial(self._refuse, method if handler else "", error)
            return grpc.stream_stream_rpc_method_handler(refuse)
        return handler


async def _read_all(kind: type[Message], context: ServicerContext) -> AsyncIterator[Message]:
    while isinstance(data := await context.read(), bytes):
        yield _parse(kind, data)


def _parse(kind: type[Message], data: bytes) -> Message:
    try:
        message = kind.FromString(data)
    except DecodeError as error:
        raise invalid("request", f"is malformed: {error}") from None
    if len(data) > MAX_PARTS:
        check_entry_counts(message)
    return message
