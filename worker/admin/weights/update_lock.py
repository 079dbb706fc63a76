"""The lock that a call holds while it changes a worker's weights or memory."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from grpc import StatusCode

from ....core.protocol.admin import BUSY
from ....core.utils.async_utils import until
from ....core.utils.errors import RequestError


class UpdateLock:
    """An operator's call preempts a router's catch-up, which that router then tries again.

    No call waits for another that may itself be waiting, or two routers could each hold a worker
    that the other wants.
    """

    def __init__(self) -> None:
        self._is_taken = False  # by an operator
        self._catch_up: asyncio.Timeout | None = None
        self._may_preempt = False

    @contextlib.asynccontextmanager
    async def for_operator(self) -> AsyncIterator[None]:
        if self._is_taken:
            raise RequestError(StatusCode.ABORTED, BUSY)
        self._is_taken = True
        try:
            if self._catch_up is not None and self._may_preempt:
                self._may_preempt = False
                self._catch_up.reschedule(0)
            await until(lambda: self._catch_up is None)
            yield
        finally:
            self._is_taken = False

    @contextlib.asynccontextmanager
    async def for_catch_up(self) -> AsyncIterator[None]:
        """Its body is cancelled when an operator's call wants the lock."""
        if self._is_taken or self._catch_up is not None:
            raise RequestError(StatusCode.ABORTED, BUSY)
        try:
            async with asyncio.timeout(None) as self._catch_up:
                self._may_preempt = True
                yield
        except TimeoutError:
            raise RequestError(StatusCode.ABORTED, BUSY) from None
        finally:
            self._catch_up = None

    @contextlib.asynccontextmanager
    async def no_preemption(self) -> AsyncIterator[None]:
        """For what must not be left half done. A catch-up is preempted only afterwards."""
        if (catch_up := self._catch_up) is not None:
            catch_up.reschedule(None)
        self._may_preempt = False
        yield
        if catch_up is not None:
            self._may_preempt = not self._is_taken
            catch_up.reschedule(0 if self._is_taken else None)
