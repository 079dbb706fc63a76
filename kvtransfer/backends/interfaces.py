"""This machine's network interfaces. UCX takes an interface's name, never an address."""

import socket

import psutil

from ...core.utils.network import is_loopback, is_wildcard
from ..layout.transport import TransferError


def own_ip(host: str, peer_host: str) -> str:
    """A worker's IP. If it listens on all addresses, the one that leads to the peer."""
    try:
        target = peer_host if is_wildcard(host) else host
        found = socket.getaddrinfo(target, 1, type=socket.SOCK_DGRAM)
        family, kind, _, _, address = min(found, key=lambda entry: entry[0])  # IPv4 first
        if not is_wildcard(host):
            return str(address[0])
        with socket.socket(family, kind) as route:
            route.connect(address)  # which sends nothing
            return route.getsockname()[0]
    except OSError as error:
        raise TransferError(f"no address leads to {peer_host}: {error.strerror}") from None


def interface_with(ip: str) -> str:
    """UCX listens on an interface's first address, so `ip` must be that."""
    if is_loopback(ip):
        return "lo"
    family = socket.AF_INET6 if ":" in ip else socket.AF_INET
    for name, addresses in psutil.net_if_addrs().items():
        if [entry.address for entry in addresses if entry.family == family][:1] == [ip]:
            return name
    raise TransferError(f"UCX cannot listen on {ip}, which is no interface's first address")


def listening_sockets() -> set[tuple[str, int]]:
    """The TCP sockets that this process listens on, as (ip, port)."""
    connections = psutil.Process().net_connections("tcp")
    return {(c.laddr.ip, c.laddr.port) for c in connections if c.status == psutil.CONN_LISTEN}
