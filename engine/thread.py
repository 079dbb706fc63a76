"""The engine on a thread of its own, driven from an event loop."""

import asyncio
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from splitserve.v1.worker_pb2 import Load

from ..core.config.settings import WorkerSettings
from .engine import Engine
from .kv_cache.blocks.entry import Changes
from .stats.observer import StepObserver
from .stats.step_log import Step, StepLog, take_steps
from .types.kv_connector import BlockTables
from .types.request import Job
from .types.sequence import Output

T = TypeVar("T")

_LAST_STEP_S = 2.0  # a stalled engine must not keep its process alive


class EngineThread:
    """Every method is for the event loop, and every callback runs there.

    Orders take effect between steps, in the order given.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._scheduler = engine.scheduler
        self._caches = engine.scheduler.caches
        for cache in self._caches:
            cache.tiers.wake = self.wake
        self.pulse = engine.pulse
        self.totals = engine.scheduler.totals
        self.tuner = engine.scheduler.tuner
        self.steps = StepLog(self._caches[0].tokens_per_block, engine.scheduler.is_static)
        self._orders: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._receivers: dict[Job, Callable[[Output], None]] = {}
        self._receipts: list[Callable[[], None]] = []  # the thread's own
        self.load: Load = self._scheduler.load()
        self.on_cache_changes: Callable[[Changes], None] = lambda changes: None
        """Called before the outputs of the step that made them are handed out."""
        self.watchers: set[Callable[[], None]] = set()
        """Called after each step's outputs have been handed out, and when `load` changes."""

    async def run(self) -> None:
        """Run the engine until cancelled. Raises what it raises."""
        loop = asyncio.get_running_loop()
        failure: asyncio.Future[None] = loop.create_future()

        def work() -> None:
            try:
                self._work(loop)
            except BaseException as error:
                if not failure.done():  # or else it was left behind, stalled
                    loop.call_soon_threadsafe(failure.set_exception, error)

        thread = threading.Thread(target=work, name="engine", daemon=True)
        thread.start()
        try:
            await failure
        finally:
            self._orders.put(None)
            thread.join(_LAST_STEP_S)

    @property
    def num_jobs(self) -> int:
        return len(self._receivers)

    def submit(self, job: Job, receive: Callable[[Output], None]) -> None:
        self._receivers[job] = receive
        self._orders.put(lambda: self._scheduler.add(job))

    def forget(self, job: Job) -> None:
        """Drop a job's further outputs, and abort it if it still runs."""

        def abort() -> None:
            self._scheduler.abort(job)
            # So that large things need not wait for a collection.
            job.lora, job.media, job.sequences = None, None, []

        if self._receivers.pop(job, None):
            self._orders.put(abort)

    def drop_sequence(self, job: Job, index: int) -> None:
        self._orders.put(lambda: self._scheduler.drop_sequence(job, index))

    def set_paused(self, is_paused: bool) -> None:
        self._orders.put(lambda: setattr(self._scheduler, "is_paused", is_paused))

    async def configure(self, settings: WorkerSettings) -> None:
        """See `Scheduler.configure`."""
        await self.ask(lambda: self._scheduler.configure(settings))

    def set_observer(self, observer: StepObserver) -> None:
        self._orders.put(lambda: setattr(self._engine, "observer", observer))

    def end_lease(self, blocks: BlockTables, dp_rank: int) -> None:
        self._orders.put(lambda: self._caches[dp_rank].end_lease(blocks))

    async def flush_cache(self) -> None:
        """Returns once routers can be told, and the files are gone."""
        await self.ask(lambda: [cache.flush() for cache in self._caches])
        for tier in (tier for cache in self._caches for tier in cache.tiers.all):
            await asyncio.to_thread(tier.settle)

    def when_seen(self, callback: Callable[[], None]) -> None:
        """Call back once `load` takes account of every order so far."""
        self._orders.put(lambda: self._receipts.append(callback))

    def call(self, function: Callable[[], None]) -> None:
        """Run it on the engine's thread."""
        self._orders.put(function)

    async def ask(self, function: Callable[[], T]) -> T:
        """Run it on the engine's thread. Returns once `load` takes account of it."""
        outcome, seen = Future[T](), asyncio.Event()

        def order() -> None:
            try:
                outcome.set_result(function())
            except Exception as error:
                outcome.set_exception(error)

        self.call(order)
        self.when_seen(seen.set)
        await seen.wait()
        return outcome.result()

    def wake(self) -> None:
        self._orders.put(lambda: None)

    def _work(self, loop: asyncio.AbstractEventLoop) -> None:
        def report() -> None:
            receipts, self._receipts = self._receipts, []
            outputs, load = self._scheduler.take_outputs(), self._scheduler.load()
            steps = take_steps(self._engine, outputs, load, self.steps.lists_requests)
            news = (outputs, load, steps, receipts)
            loop.call_soon_threadsafe(self._deliver, self._scheduler.take_changes(), *news)

        is_busy, pulse = False, self.pulse
        pulse.attach()
        report()  # what the tiers found at start-up
        while True:
            pulse.num_beats += 1
            while not is_busy or not self._orders.empty():
                pulse.is_busy = False
                order = self._orders.get()
                pulse.is_busy = True
                if order is None:
                    return
                order()
                is_busy = True
                if self._orders.empty():
                    report()  # the step may be long, and the load has changed already
            start = time.monotonic()
            is_busy = self._engine.step()
            if is_busy:
                self.totals.busy_s += time.monotonic() - start
            report()

    def _deliver(
        self,
        changes: Changes,
        outputs: list[Output],
        load: Load,
        steps: list[Step],
        receipts: list[Callable[[], None]],
    ) -> None:
        self.load = load
        if changes:
            self.on_cache_changes(changes)
        for output in outputs:
            if receive := self._receivers.get(output.job):
                receive(output)
            elif output.leased_blocks is not None:  # aborted while this output was on its way
                self.end_lease(output.leased_blocks, output.job.dp_rank)
        self.steps.extend(steps)
        for callback in (*receipts, *self.watchers):
            callback()
