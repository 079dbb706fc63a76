"""Closes some of a gRPC port's connections, so that there is always room for a new one.

gRPC accepts connections without telling Python, and at its limit drops every new one. So they are
found among the process's file descriptors, and some are closed before that limit.
"""

import asyncio
import contextlib
import os
import socket
import stat
import sys
import time
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote

from ..tenancy.shares import Shares
from ..tenancy.tenants import Tenant
from ..utils.network import split_address
from .connections import check_share

_DESCRIPTORS = Path("/proc/self/fd" if sys.platform == "linux" else "/dev/fd")
_BUSY_FRACTION, _KEPT_FRACTION = 5 / 8, 3 / 4  # of the capacity
_NUM_SPARED = 8  # of the newest with no call yet, since a new one idles until its first
_INTERVAL_S = 0.05
_REST_FACTOR = 50  # of the time that a search took, if it found room
_SEARCHED_AT_ONCE = 256

_Address = tuple[str, int]


class RpcConnections:
    """A connection is busy while it has a call in flight that has passed the key check.

    A peer is gRPC's name for a connection's other end, such as `ipv4:10.0.0.1:5000`.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._busy: dict[str, tuple[Tenant, int]] = {}  # by peer, with the number of its calls
        self._idle = OrderedDict[str, Tenant]()  # the longest idle first. Some may have closed.
        self._held = Shares()  # of the busy
        self._found: dict[_Address, int] = {}  # descriptors, the first that was found first

    @contextlib.contextmanager
    def call(self, peer: str, tenant: Tenant, is_exempt: bool = False) -> Iterator[None]:
        """Wraps a call. Refuses it on an idle connection if its tenant is at its share."""
        tenant, num_calls = self._busy.get(peer, (tenant, 0))
        if not num_calls:
            self._set_idle(peer, tenant)  # it stays idle if the call is refused
            if not is_exempt:
                check_share(self._held, tenant, int(self.capacity * _BUSY_FRACTION))
            self._held.add(tenant)
            del self._idle[peer]
        self._busy[peer] = tenant, num_calls + 1
        try:
            yield
        finally:
            if num_calls := self._busy.pop(peer)[1] - 1:
                self._busy[peer] = tenant, num_calls
            else:
                self._held.remove(tenant)
                self._set_idle(peer, tenant)

    async def run_eviction(self, port: int) -> None:
        """Runs until cancelled. While the process has few descriptors, it only counts them."""
        while True:
            start = time.thread_time()
            # Linux gives the count as a size, from 6.2 on.
            count = _DESCRIPTORS.stat().st_size or len(_list_descriptors())  # noqa: ASYNC240
            spent_s = time.thread_time() - start
            if count > self.capacity * _KEPT_FRACTION:
                spent_s += await self._search(port)
                if len(self._found) >= int(self.capacity * _KEPT_FRACTION):
                    self._close_excess(port)
                    spent_s /= 5  # more may be coming
            await asyncio.sleep(max(_INTERVAL_S, _REST_FACTOR * spent_s))

    def _set_idle(self, peer: str, tenant: Tenant) -> None:
        self._idle[peer] = tenant
        self._idle.move_to_end(peer)
        if len(self._idle) > self.capacity:
            self._idle.popitem(last=False)

    async def _search(self, port: int) -> float:
        """Find the port's connections. Returns the CPU time that this took."""
        found, descriptors, spent_s = {}, _list_descriptors(), 0.0
        for first in range(0, len(descriptors), _SEARCHED_AT_ONCE):
            start = time.thread_time()
            for descriptor in descriptors[first : first + _SEARCHED_AT_ONCE]:
                with contextlib.suppress(OSError), _socket_of(descriptor) as copy:
                    if address := _caller(copy, port):
                        found[address] = descriptor
            spent_s += time.thread_time() - start
            await asyncio.sleep(0)
        self._found = {each: found[each] for each in (*self._found, *found) if each in found}
        return spent_s

    def _close_excess(self, port: int) -> None:
        """Close those with no call yet, then the longest idle of tenants over their share."""
        found, num_kept = self._found, int(self.capacity * _KEPT_FRACTION)
        busy = set(map(_address_of, self._busy))
        named = ((_address_of(peer), tenant) for peer, tenant in self._idle.items())
        idle = {address: tenant for address, tenant in named if address and address in found}
        unused = [each for each in found if each not in busy and each not in idle]
        for address in unused[:-_NUM_SPARED][: len(found) - num_kept]:
            self._close(address, port)
        shares = Shares()
        for tenant in (*idle.values(), *(tenant for tenant, _ in self._busy.values())):
            shares.add(tenant)
        room = num_kept - _NUM_SPARED
        maximum = {tenant: shares.share_of(tenant, room) for tenant in shares}
        for address, tenant in idle.items():
            if len(found) > num_kept and shares[tenant] > maximum[tenant]:
                shares.remove(tenant)
                self._close(address, port)

    def _close(self, address: _Address, port: int) -> None:
        with contextlib.suppress(OSError), _socket_of(self._found.pop(address)) as copy:
            if _caller(copy, port) == address:  # or the descriptor has gone to another
                copy.shutdown(socket.SHUT_RDWR)


def _list_descriptors() -> list[int]:
    try:
        return [int(each.name) for each in _DESCRIPTORS.iterdir()]
    except OSError:  # there is none to spare, for now
        return []


@contextlib.contextmanager
def _socket_of(descriptor: int) -> Iterator[socket.socket]:
    """A duplicate descriptor, which stays valid even if gRPC closes its own meanwhile."""
    if not stat.S_ISSOCK(os.fstat(descriptor).st_mode):  # closing a file's copy would unlock it
        raise OSError
    with socket.fromfd(descriptor, socket.AF_INET6, socket.SOCK_STREAM) as copy:
        yield copy


def _caller(connection: socket.socket, port: int) -> _Address | None:
    """The peer's address, or None if the socket was not accepted on `port`."""
    own = connection.getsockname()
    if not isinstance(own, tuple) or not isinstance(own[0], str) or own[1] != port:
        return None
    return _plain(*connection.getpeername()[:2])


def _address_of(peer: str) -> _Address | None:
    family, _, address = unquote(peer).partition(":")
    return _plain(*split_address(address)) if family in ("ipv4", "ipv6") else None


def _plain(host: str, port: int) -> _Address:
    """Unmap an IPv4 address, which gRPC names as such although the socket is IPv6."""
    return host.partition("%")[0].removeprefix("::ffff:"), port
