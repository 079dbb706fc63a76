"""gRPC servers and channels, set up the same way everywhere."""

import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from .errors import SetupError
from .network import join_address

MAX_MESSAGE_BYTES = 64 << 20

_SIZE_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
]
_SERVER_OPTIONS = [
    *_SIZE_OPTIONS,
    ("grpc.so_reuseport", 0),  # or a second server would silently share the port
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.min_ping_interval_without_data_ms", 5_000),
]
CHANNEL_OPTIONS = [
    *_SIZE_OPTIONS,
    ("grpc.use_local_subchannel_pool", 1),  # a connection of its own
    ("grpc.enable_http_proxy", 0),
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 1_000),
]


def open_channel(address: str) -> grpc.aio.Channel:
    return grpc.aio.insecure_channel(f"dns:///{address}", options=CHANNEL_OPTIONS)


class RpcServer:
    """A server with reflection and health. Add the named services to `grpc`, then `start`."""

    def __init__(self, host: str, port: int, services: list[str]) -> None:
        self.grpc = grpc.aio.server(options=_SERVER_OPTIONS)
        self._services = [f"splitserve.v1.{name}" for name in services]
        self._health = health.aio.HealthServicer()  # pyright: ignore[reportAttributeAccessIssue]
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self.grpc)
        names = [*self._services, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self.grpc)
        try:
            self.port = self.grpc.add_insecure_port(join_address(host, port))
        except RuntimeError:
            raise SetupError(f"Cannot listen on {join_address(host, port)}.") from None

    async def start(self, is_serving: bool = True) -> None:
        await self.set_serving(is_serving)
        await self.grpc.start()

    async def set_serving(self, is_serving: bool) -> None:
        states = health_pb2.HealthCheckResponse
        for name in ("", *self._services):
            await self._health.set(name, states.SERVING if is_serving else states.NOT_SERVING)

    async def stop(self) -> None:
        await self.grpc.stop(grace=None)
