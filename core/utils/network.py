"""Addresses, listening sockets, and how many file descriptors each port may use."""

import contextlib
import errno
import ipaddress
import itertools
import random
import re
import resource
import socket
from typing import NamedTuple
from urllib.parse import SplitResult, urlsplit

from .errors import SetupError

_ADDRESS = re.compile(r"(?:\[([0-9A-Fa-f:.]+)\]|([\w.-]+)):(\d{1,5})", re.ASCII)
# Below the ports that systems give to outgoing connections, any of which could take a port between
# its choice and the end of a model's loading.
_QUIET_PORTS = range(10_000, 30_000)
_NUM_TRIES = 20
_candidates = itertools.cycle(random.SystemRandom().sample(_QUIET_PORTS, 1000))  # no early repeats
_MAX_DESCRIPTORS = 1 << 16  # which bounds the memory of connections, where the limit is vast

HTTP_FRACTION, GRPC_FRACTION = 5 / 8, 1 / 4
"""The rest is for the process's own files, and the connections that it opens."""


class ListenAddress(NamedTuple):
    """Where a worker listens."""

    host: str
    port: int
    advertise_host: str | None = None

    @property
    def address(self) -> str:
        """The address at which other workers reach it."""
        own_name = socket.gethostname() if is_wildcard(self.host) else self.host
        return join_address(self.advertise_host or own_name, self.port)


def split_address(address: str) -> tuple[str, int]:
    match = _ADDRESS.fullmatch(address)
    if match is None or not 0 < int(match[3]) < 65536:
        raise ValueError(f"{address!r} is not HOST:PORT")
    return match[1] or match[2], int(match[3])


def collector_url(endpoint: str) -> SplitResult:
    url = urlsplit(endpoint if "://" in endpoint else f"grpc://{endpoint}")
    has_address = is_host(url.hostname or "") and url.port != 0  # a bad port raises
    if url.scheme not in ("grpc", "http", "https") or not has_address:
        raise ValueError("must be HOST:PORT, or a grpc://, http:// or https:// URL")
    return url


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def is_name(host: str) -> bool:
    """Whether it is a host name, and not an IP address."""
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return True
    return False


def is_host(text: str) -> bool:
    """Whether it is a name or an IP address, with no scheme or port."""
    return not is_name(text) or re.fullmatch(r"[\w.-]+", text, re.ASCII) is not None


def is_wildcard(host: str) -> bool:
    return host in ("0.0.0.0", "::")


def listen(host: str, port: int, flag: str) -> socket.socket:
    """A listening socket, or an error that points to the `flag` that chooses the port.

    As for gRPC, `::` means every address of both families, or of IPv4 on a host with no IPv6.
    """
    if host == "::" and not socket.has_dualstack_ipv6():
        host = "0.0.0.0"
    family, has_both = socket.AF_INET6 if ":" in host else socket.AF_INET, host == "::"
    try:
        return socket.create_server(
            (host, port), family=family, backlog=2048, dualstack_ipv6=has_both
        )
    except OSError as error:
        address = join_address(host, port)
        if error.errno == errno.EADDRINUSE:
            raise SetupError(f"{address} is already in use. Choose another with {flag}.") from None
        raise SetupError(f"Cannot listen on {address}: {error.strerror}.") from None


def available_port(host: str, port: int = 0, flag: str = "--port") -> int:
    """Check that `port` is free, or find one that is if it is 0."""
    if port == 0:
        for candidate in itertools.islice(_candidates, _NUM_TRIES):
            with contextlib.suppress(SetupError):
                return available_port(host, candidate)
    with listen(host, port, flag) as listener:
        return listener.getsockname()[1]


def allow_many_connections() -> None:
    """Raise the soft limit, which is often 1,024. Child processes inherit that."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MAX_DESCRIPTORS if hard == resource.RLIM_INFINITY else hard
    if soft != resource.RLIM_INFINITY and soft < wanted:
        with contextlib.suppress(ValueError, OSError):  # macOS has a lower limit of its own
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def count_descriptors(fraction: float) -> int:
    """This fraction of the process's file descriptor limit, after raising that."""
    allow_many_connections()
    soft, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    is_vast = soft == resource.RLIM_INFINITY or soft > _MAX_DESCRIPTORS
    return int(fraction * (_MAX_DESCRIPTORS if is_vast else soft))
