"""A thread pool that tenants share fairly, for work that must stay off the event loop."""

import asyncio
import contextlib
import contextvars
import functools
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import CancelledError, Future, InvalidStateError, ThreadPoolExecutor
from typing import Any, TypeVar

from .shares import Shares
from .tenants import Tenant

T = TypeVar("T")

_outcome = contextvars.ContextVar[Future[Any] | None]("outcome", default=None)


class SharedThreads:
    """A free thread goes to the tenant with the fewest, then the least time used, by weight.

    One tenant may hold `num_threads`. The spare thread is for a tenant that holds none.
    """

    def __init__(
        self, num_threads: int, name: str, stack_bytes: int = 0, has_spare: bool = True
    ) -> None:
        self._num_threads, self._num_all = num_threads, num_threads + has_spare
        self._pool = ThreadPoolExecutor(self._num_all, name)
        self._lock = threading.Lock()
        self._held = Shares()
        self._queues: dict[Tenant, OrderedDict[Future[Any], Callable[[], Any]]] = {}
        self._used_s: dict[Tenant, float] = {}  # for each unit of weight, of those that have work
        if stack_bytes:  # it is a process-wide setting, so start every thread here
            all_started = threading.Barrier(self._num_all)
            usual = threading.stack_size(stack_bytes)
            for _ in range(self._num_all):
                self._pool.submit(all_started.wait)
            threading.stack_size(usual)

    async def run(self, tenant: Tenant, work: Callable[[], T]) -> T:
        """If this is cancelled, queued work is dropped. Running work can check for that."""
        outcome = Future[T]()  # it is never marked as running, so it can always be cancelled
        context = contextvars.copy_context()
        context.run(_outcome.set, outcome)
        with self._lock:
            self._used_s.setdefault(tenant, min(self._used_s.values(), default=0.0))
            queue = self._queues.setdefault(tenant, OrderedDict())
            queue[outcome] = functools.partial(context.run, work)
            self._dispatch()
        try:
            return await asyncio.wrap_future(outcome)
        finally:
            with self._lock:
                if queue.pop(outcome, None) and not queue:
                    del self._queues[tenant]
                    self._forget_if_done(tenant)

    def _dispatch(self) -> None:
        held = self._held
        while self._queues and held.total < self._num_all:
            tenant = min(self._queues, key=lambda each: (held.usage(each), self._used_s[each]))
            if held[tenant] and held.total == self._num_threads:
                return
            held.add(tenant)
            self._pool.submit(self._work, tenant, *self._queues[tenant].popitem(last=False))
            if not self._queues[tenant]:
                del self._queues[tenant]

    def _work(self, tenant: Tenant, outcome: Future[T], work: Callable[[], T]) -> None:
        start = time.monotonic()
        with contextlib.suppress(InvalidStateError):  # it was cancelled meanwhile
            try:
                if not outcome.cancelled():
                    outcome.set_result(work())
            except BaseException as error:  # a panic in a Rust library is no `Exception`
                outcome.set_exception(error)
        with self._lock:
            self._held.remove(tenant)
            self._used_s[tenant] += (time.monotonic() - start) / tenant.weight
            self._forget_if_done(tenant)
            self._dispatch()

    def _forget_if_done(self, tenant: Tenant) -> None:
        if not self._held[tenant] and tenant not in self._queues:
            del self._used_s[tenant]


def stop_if_cancelled() -> None:
    """Raise if the caller was cancelled. Long work in the pool calls this between steps."""
    if (outcome := _outcome.get()) is not None and outcome.cancelled():
        raise CancelledError


def on_cancel(stop: Callable[[], object]) -> None:
    """Call `stop` if the caller is cancelled, for work in the pool that blocks on something."""
    if (outcome := _outcome.get()) is not None:
        outcome.add_done_callback(lambda _: outcome.cancelled() and stop())


def start_grammar_threads() -> SharedThreads:
    """For llguidance, which recurses along a chain of rules and takes kilobytes for each."""
    return SharedThreads(2, "grammar", stack_bytes=512 << 20)
