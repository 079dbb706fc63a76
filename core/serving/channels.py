"""gRPC channels, opened the same way everywhere."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

import grpc

from ..config.limits import MAX_MESSAGE_BYTES
from ..config.server import ClusterTls
from ..security.keys import is_well_formed, read_key
from ..security.tls import TlsFiles, channel_credentials
from ..utils.errors import SetupError

Channel = TypeVar("Channel", grpc.Channel, grpc.aio.Channel)

HEARTBEAT_MS = 250
"""How often a worker checks its health, and tells its routers unless they ask for less."""

SIZE_OPTIONS = [
    ("grpc.max_send_message_length", -1),
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
]
_OPTIONS = [
    *SIZE_OPTIONS,
    ("grpc.use_local_subchannel_pool", 1),  # a connection of its own
    ("grpc.enable_http_proxy", 0),
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 1_000),
]


@dataclass(frozen=True)
class ChannelFactory:
    """Opens channels whose every call carries a key, over TLS if it has credentials."""

    key: str | None = field(default=None, repr=False)
    credentials: grpc.ChannelCredentials | None = None
    server_name: str | None = None  # to expect in certificates, in place of the host's
    has_trusted_fabric: bool = False
    headers: tuple[tuple[str, str], ...] = ()  # besides the key

    @classmethod
    def for_cluster(cls, tls: ClusterTls) -> Self:
        """For calls to workers."""
        key = read_key("cluster").first
        if tls.ca_file is None:
            return cls(key)
        credentials = channel_credentials(tls.ca_file, tls.cert_file, tls.key_file)
        return cls(key, credentials, tls.server_name, tls.trusted_fabric)

    @classmethod
    def for_client(cls, key: str | None, tls_files: TlsFiles | None) -> Self:
        if key and not is_well_formed(key):
            raise SetupError("The API key must be ASCII, with no spaces.")
        return cls(key, tls_files and channel_credentials(*tls_files))

    @property
    def must_encrypt(self) -> bool:
        """Whether KV transfers must use these channels too, to be encrypted."""
        return self.credentials is not None and not self.has_trusted_fabric

    def open(self, address: str, host_name: str | None = None) -> grpc.aio.Channel:
        """`host_name` is the name that resolved to `address`, which its certificate must have."""
        return self._open(grpc.aio, f"dns:///{address}", host_name)

    def open_blocking(self, address: str) -> grpc.Channel:
        return self._open(grpc, address)

    def _open(self, api: Any, target: str, host_name: str | None = None) -> Any:
        if self.credentials is None:
            channel = api.insecure_channel(target, _OPTIONS)
        else:
            expected = self.server_name or host_name
            name = [("grpc.ssl_target_name_override", expected)] if expected else []
            channel = api.secure_channel(target, self.credentials, [*_OPTIONS, *name])
        headers = self.headers + ((("authorization", f"Bearer {self.key}"),) if self.key else ())
        return _with_headers(channel, headers) if headers else channel


def _with_headers(channel: Channel, headers: tuple[tuple[str, str], ...]) -> Channel:
    """Add headers to every call. An interceptor would run Python for each streamed message."""

    def bind(make: Callable[..., Any], *arguments: Any, **options: Any) -> Callable[..., Any]:
        return functools.partial(make(*arguments, **options), metadata=headers)

    for shape in ("unary_unary", "unary_stream", "stream_unary", "stream_stream"):
        setattr(channel, shape, functools.partial(bind, getattr(channel, shape)))
    return channel
