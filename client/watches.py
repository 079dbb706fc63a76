"""Streams of cache events and of steps, read only as fast as they are taken."""

import asyncio
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, Self

import grpc

from .stream import as_request_error


class _Watch:
    """Iterate it with `for` or `async for`. A refusal or a failure is raised as `RequestError`."""

    def __init__(self, call: Any, describe: Callable[[Any], Iterable[dict[str, Any]]]) -> None:
        self._call = call
        self._describe = describe
        self._events = deque[dict[str, Any]]()
        self._is_closed = False

    def close(self) -> None:
        """Ends the iteration, from any thread. Cancelling a task that iterates it does too."""
        self._is_closed = True
        self._call.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> dict[str, Any]:
        if not self._wait_for_events():
            raise StopIteration
        return self._events.popleft()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> dict[str, Any]:
        try:
            if self._is_closed or not (
                self._events or await asyncio.to_thread(self._wait_for_events)
            ):
                raise StopAsyncIteration
        except asyncio.CancelledError:  # or the thread would wait on, and hold up the loop's end
            self.close()
            raise
        return self._events.popleft()

    def _wait_for_events(self) -> bool:
        """False at the end."""
        try:
            while not self._events and (response := next(self._call, None)) is not None:
                self._events += self._describe(response)
        except grpc.RpcError as error:
            if not self._is_closed:
                raise as_request_error(error) from None
        return bool(self._events) and not self._is_closed


class CacheEvents(_Watch):
    """What `Client.cache_events` returns."""


class IterationStats(_Watch):
    """What `Client.iteration_stats` returns."""
