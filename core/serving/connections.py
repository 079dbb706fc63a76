"""An HTTP port's connections: their idle timeouts, and which one is closed when it is full."""

import asyncio
import contextlib
import fcntl
import socket
import termios
from collections import OrderedDict
from dataclasses import dataclass

from ..tenancy.shares import Shares
from ..tenancy.tenants import MIN_WEIGHT, Tenant
from ..utils.errors import overloaded

HEADERS_S = 20  # for a new connection's TLS handshake and first headers
KEEP_ALIVE_S = 75  # longer than clients keep theirs, so none reuses a closing one
MAX_UNFINISHED_BYTES = 32 << 20  # of all headers that have yet to end

ANONYMOUS = Tenant("", MIN_WEIGHT)
"""The tenant of connections that have not passed the key check. They are closed first."""

# Of the capacity. The gap is for other tenants' shares, when one has filled the first.
_SHARED_FRACTION, _BUSY_FRACTION = 3 / 4, 7 / 8


def check_share(busy: Shares, tenant: Tenant, maximum: int) -> None:
    """Refuse another busy connection to a tenant that is at its share."""
    if not busy.has_room(tenant, maximum):
        limit = f"the limit of {maximum}, which follows the server's `ulimit -Hn`"
        raise overloaded(f"The connections with a request under way are at {limit}.")


@dataclass(eq=False)
class Connection:
    socket: socket.socket
    transport: asyncio.Transport | None = None  # once any TLS handshake is done
    tenant: Tenant | None = None  # while it is busy
    last_tenant: Tenant = ANONYMOUS
    num_requests: int = 0
    deadline: asyncio.TimerHandle | None = None

    @property
    def is_sending(self) -> bool:
        """Whether part of a reply is still unsent. With TLS, only the kernel knows."""
        if self.transport is None:
            return False
        with contextlib.suppress(OSError, ValueError):  # it is closed, or this is not Linux
            if any(fcntl.ioctl(self.socket, termios.TIOCOUTQ, bytes(4))):
                return True
        return self.transport.get_write_buffer_size() > 0


class Connections:
    """A connection is busy while it has a request in flight, and idle otherwise."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self._idle = OrderedDict[Connection, None]()  # the longest idle is first
        self._busy: dict[Tenant, dict[Connection, None]] = {}  # a tenant's newest is last
        self._held = Shares()
        self._unfinished = OrderedDict[Connection, int]()  # headers' bytes, the oldest first
        self._unfinished_bytes = 0

    def __len__(self) -> int:
        return len(self._idle) + self._held.total

    def add(self, connection: Connection) -> None:
        if len(self) >= self.capacity:
            self.make_room()
        self._idle[connection] = None
        self._start_deadline(connection, HEADERS_S)

    def set_idle(self, connection: Connection) -> None:
        if self.remove(connection):
            self._idle[connection] = None
            self._start_deadline(connection, KEEP_ALIVE_S + HEADERS_S)

    def set_busy(self, connection: Connection, tenant: Tenant) -> None:
        if self.remove(connection):
            connection.tenant = connection.last_tenant = tenant
            self._busy.setdefault(tenant, {})[connection] = None
            self._held.add(tenant)

    def count_headers(self, connection: Connection, size_bytes: int) -> None:
        """Record its unfinished headers' size. Past the total limit, the oldest are closed."""
        self._unfinished_bytes += size_bytes - self._unfinished.get(connection, 0)
        self._unfinished[connection] = size_bytes
        if not size_bytes:
            del self._unfinished[connection]
        while self._unfinished_bytes > MAX_UNFINISHED_BYTES:
            oldest, size_bytes = self._unfinished.popitem(last=False)
            self._unfinished_bytes -= size_bytes
            self.close(oldest)

    def check_room(self, tenant: Tenant) -> None:
        check_share(self._held, tenant, int(self.capacity * _SHARED_FRACTION))

    def remove(self, connection: Connection) -> bool:
        """Returns False if it was gone already."""
        if connection.deadline is not None:
            connection.deadline.cancel()
            connection.deadline = None
        if (tenant := connection.tenant) is None:
            return self._idle.pop(connection, False) is None
        connection.tenant = None
        del self._busy[tenant][connection]
        if not self._busy[tenant]:
            del self._busy[tenant]
        self._held.remove(tenant)
        return True

    def make_room(self) -> None:
        """Close the longest idle connection. A few stay, since a new one is idle until read.

        If there is none, the tenant that is furthest over its share loses its newest request.
        """
        while self._idle and self._held.total <= self.capacity * _BUSY_FRACTION:
            if not (oldest := next(iter(self._idle))).is_sending:
                self.close(oldest)
                return
            self.set_busy(oldest, oldest.last_tenant)
            self._watch_sending(oldest)
        if self._held:
            self.close(next(reversed(self._busy[self._held.heaviest()])))

    def close(self, connection: Connection) -> None:
        self.remove(connection)
        if connection.transport is not None:
            connection.transport.abort()
        else:  # which ends the handshake
            with contextlib.suppress(OSError):
                connection.socket.shutdown(socket.SHUT_RDWR)

    def _start_deadline(self, connection: Connection, time_s: float) -> None:
        """One deadline covers all of a request's headers, however slowly they arrive."""
        loop = asyncio.get_running_loop()
        connection.deadline = loop.call_later(time_s, self._expire, connection)

    def _expire(self, connection: Connection) -> None:
        if connection.is_sending:
            self.set_idle(connection)
        else:
            self.close(connection)

    def _watch_sending(self, connection: Connection) -> None:
        """Keep it busy until its client has received the whole reply."""
        if connection.is_sending:
            loop = asyncio.get_running_loop()
            connection.deadline = loop.call_later(1, self._watch_sending, connection)
        else:
            self.set_idle(connection)
