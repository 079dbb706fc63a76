"""The turn to change a worker's weights or memory, which one call has at a time."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from grpc import StatusCode

from ....core.protocol.admin import BUSY
from ....core.utils.async_utils import until
from ....core.utils.errors import RequestError


class Turn:
    """An operator's call displaces a router's catch-up, which that router then tries again.

    No call waits for another that may itself be waiting, or two routers could each hold a worker
    that the other wants.
    """

    def __init__(self) -> None:
        self._is_taken = False  # by an operator
        self._catch_up: asyncio.Timeout | None = None
        self._may_displace = False

    @contextlib.asynccontextmanager
    async def take(self) -> AsyncIterator[None]:
        if self._is_taken:
            raise _busy()
        self._is_taken = True
        try:
            if self._catch_up is not None and self._may_displace:
                self._may_displace = False
                self._catch_up.reschedule(0)
            await until(lambda: self._catch_up is None)
            yield
        finally:
            self._is_taken = False

    @contextlib.asynccontextmanager
    async def borrow(self) -> AsyncIterator[None]:
        """For a catch-up. Its body is cancelled when an operator wants the turn."""
        if self._is_taken or self._catch_up is not None:
            raise _busy()
        try:
            async with asyncio.timeout(None) as self._catch_up:
                self._may_displace = True
                yield
        except TimeoutError:
            raise _busy() from None
        finally:
            self._catch_up = None

    @contextlib.asynccontextmanager
    async def undisturbed(self) -> AsyncIterator[None]:
        """For what must not be left half done. A catch-up gives way once that is over."""
        if (catch_up := self._catch_up) is not None:
            catch_up.reschedule(None)
        self._may_displace = False
        yield
        if catch_up is not None:
            self._may_displace = not self._is_taken
            catch_up.reschedule(0 if self._is_taken else None)


def _busy() -> RequestError:
    return RequestError(StatusCode.ABORTED, BUSY)
