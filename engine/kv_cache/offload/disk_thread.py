"""A thread for calls to a file system, any of which may never return, as on a dead mount."""

import logging
import queue
import threading
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, TypeVar

logger = logging.getLogger(__name__)

T = TypeVar("T")

TIMEOUT_S = 5.0
_NUM_LOOKS = 10  # in that time. They are counted, so a process that was stopped blames no disk.
_IDLE_S = 2.0  # after which the thread ends, until there is more to do


@dataclass
class _Call:
    what: str
    work: Callable[[], Any]
    future: Future[Any]
    num_looks: int = 0  # since it last made progress


class DiskThread:
    """Calls run in order. It is a daemon, unlike an executor's, so a stuck one holds up no exit."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        """`on_change` is called, on another thread, when `stall` has changed."""
        self._on_change = on_change
        self._calls = queue.SimpleQueue[_Call]()
        self._current: _Call | None = None
        self._lock = threading.Lock()
        self._is_running = False

    @property
    def stall(self) -> str:
        """What is late, for as long as it has not returned."""
        call = self._current
        is_late = call is not None and call.num_looks > _NUM_LOOKS
        return f"{call.what} has hung for over {TIMEOUT_S:g} s" if call and is_late else ""

    def submit(self, what: str, work: Callable[[], T]) -> Future[T]:
        future = Future[T]()
        with self._lock:
            self._calls.put(_Call(what, work, future))
            if not self._is_running:
                threading.Thread(target=self._work, name="disk", daemon=True).start()
                self._is_running = True
        return future

    def call(self, what: str, work: Callable[[], T]) -> T:
        """Raises `TimeoutError` once it, or a call before it, is late. It may then still run."""
        future = self.submit(what, work)
        while not futures.wait([future], TIMEOUT_S / _NUM_LOOKS).done:
            if stall := self.stall:
                raise TimeoutError(stall)
        return future.result()

    def note_progress(self) -> None:
        """For a call that goes through many files, so that only each of them has a deadline."""
        if (call := self._current) is not None:
            call.num_looks = 0

    def _work(self) -> None:
        has_ended = threading.Event()
        threading.Thread(target=self._watch, args=[has_ended], name="disk", daemon=True).start()
        while call := self._next_call():
            self._current = call
            try:
                call.future.set_result(call.work())
            except Exception as error:
                call.future.set_exception(error)
            self._current = None
        has_ended.set()

    def _next_call(self) -> _Call | None:
        try:
            return self._calls.get(timeout=_IDLE_S)
        except queue.Empty:
            with self._lock:
                self._is_running = not self._calls.empty()
                return self._calls.get() if self._is_running else None

    def _watch(self, has_ended: threading.Event) -> None:
        known = ""
        while known or not has_ended.is_set():
            has_ended.wait(TIMEOUT_S / _NUM_LOOKS)
            if (call := self._current) is not None:
                call.num_looks += 1
            if (stall := self.stall) != known:
                if known := stall:
                    logger.warning("In the disk cache, %s.", stall)
                self._on_change()
