"""Reads streaming calls, for callers that block or await: results, cache events and step stats."""

import asyncio
import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any, Self

import grpc

from splitserve.v1.inference_pb2 import Result

from ..core.utils.errors import RequestError


def as_request_error(error: grpc.RpcError) -> RequestError:
    return RequestError(error.code(), error.details() or error.code().name)


class Stream:
    def __init__(self, call: Any) -> None:
        self._call = call
        self._changed = threading.Condition()
        self._results: list[Result] = []
        self._has_ended = False
        self._error: RequestError | None = None
        self._waiters: list[tuple[asyncio.AbstractEventLoop, asyncio.Event]] = []
        threading.Thread(target=self._read, daemon=True).start()

    def request_id(self) -> int | None:
        """Waits until the server has the request. None if it never got it."""
        text = dict(self._call.initial_metadata() or ()).get("x-request-id")
        return None if text is None else int(text)

    def cancel(self) -> None:
        self._call.cancel()

    def take(self, timeout: float | None = None) -> list[Result]:
        """The results since the last call: at least one, or none at the end. Raises a failure."""
        with self._changed:
            if not self._changed.wait_for(self._is_readable, timeout):
                raise TimeoutError("The request is still running.")
            results, self._results = self._results, []
        if not results and self._error is not None:
            raise self._error
        return results

    async def take_async(self) -> list[Result]:
        event = asyncio.Event()
        with self._changed:
            if self._is_readable():
                event.set()
            else:
                self._waiters.append((asyncio.get_running_loop(), event))
        await event.wait()
        return self.take()

    def _is_readable(self) -> bool:
        return bool(self._results) or self._has_ended

    def _read(self) -> None:
        try:
            for response in self._call:
                with self._changed:
                    self._results.append(response.result)
                    self._notify()
        except grpc.RpcError as error:
            self._error = as_request_error(error)
        finally:
            with self._changed:
                self._has_ended = True
                self._notify()

    def _notify(self) -> None:
        self._changed.notify_all()
        for loop, event in self._waiters:
            with contextlib.suppress(RuntimeError):  # its loop has closed
                loop.call_soon_threadsafe(event.set)
        self._waiters.clear()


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
        """Waits for an event. Returns False at the end of the stream."""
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
