"""The engine on a thread of its own, driven from an event loop."""

import asyncio
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import Protocol, TypeVar

from splitserve.v1.worker_pb2 import Load

from ..core.config.settings import WorkerSettings
from .engine import Engine
from .kv_cache.blocks.entry import Changes
from .stats.observer import StepObserver
from .stats.step_log import Step, StepLog, take_steps
from .types.kv_connector import BlockTables
from .types.request import AdapterInput, EngineRequest
from .types.sequence import RequestState, SequenceOutput

T = TypeVar("T")

_LAST_STEP_S = 2.0  # a stalled engine must not keep its process alive
_IDLE_AFTER_S = 0.05  # until then, a hand-off may be under way
_MOST_FOR_PULLS = 0.1  # of the step that ended their prompts


class Lender(Protocol):
    """Shares idle cores with the machine's other workers. Called on the engine's thread."""

    def set_busy(self, is_busy: bool) -> None: ...

    def are_all_idle(self) -> bool: ...


class _Stopped(Exception):
    pass


def _stop() -> None:
    raise _Stopped


class EngineThread:
    """Every method is for the event loop, and callbacks run there unless they say otherwise.

    Commands take effect between steps, in the order given.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._scheduler = engine.scheduler
        self._caches = engine.scheduler.caches
        for cache in self._caches:
            cache.tiers.wake = self.wake
        self.heartbeat = engine.heartbeat
        self.totals = engine.scheduler.totals
        self.tuner = engine.scheduler.tuner
        self.steps = StepLog(self._caches[0].tokens_per_block, engine.scheduler.is_static)
        self._commands: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._receivers: dict[RequestState, Callable[[SequenceOutput], None]] = {}
        self._receipts: list[Callable[[], None]] = []  # the thread's own
        self.load: Load = self._scheduler.load()
        self.num_missing_blocks = 0  # for work that waits, as of the last report
        self.on_cache_changes: Callable[[Changes], None] = lambda changes: None
        """Called before the outputs of the step that made them are handed out."""
        self.lender: Lender | None = None
        """With one, it also leaves its cores to a worker on this machine that pulls a new lease."""
        self.on_outputs: Callable[[], None] = lambda: None
        """Called on the engine's thread, as it leaves outputs to the event loop."""
        self.spare_work: Callable[[], bool] | None = None
        """Called on the engine's thread while it is idle and not paused, until it returns False."""
        self.watchers: set[Callable[[], None]] = set()
        """Called after each step's outputs have been handed out, and when `load` changes."""

    async def run(self) -> None:
        """Run the engine until cancelled. Raises what it raises."""
        self._loop = loop = asyncio.get_running_loop()
        failure: asyncio.Future[None] = loop.create_future()

        def work() -> None:
            try:
                self._work()
            except _Stopped:
                pass
            except BaseException as error:
                if not failure.done():  # or else it was left behind, stalled
                    loop.call_soon_threadsafe(failure.set_exception, error)

        thread = threading.Thread(target=work, name="engine", daemon=True)
        thread.start()
        try:
            await failure
        finally:
            self.call(_stop)
            thread.join(_LAST_STEP_S)

    @property
    def num_requests(self) -> int:
        return len(self._receivers)

    def submit(self, state: RequestState, receive: Callable[[SequenceOutput], None]) -> None:
        """From now on, the event loop only reads the state."""
        self._receivers[state] = receive
        self.call(lambda: self._engine.add_request(state))

    def complete(self, state: RequestState, request: EngineRequest) -> None:
        self.call(lambda: self._engine.complete_request(state, request))

    def remove(self, state: RequestState) -> None:
        """Drop a request's further outputs, and abort it if it still runs."""

        def remove() -> None:
            self._engine.remove_request(state)
            # So that large things need not wait for a garbage collection.
            state.request = replace(state.request, adapter=AdapterInput(), media=None)
            state.sequences, state.prompt_result = [], None

        if self._receivers.pop(state, None):
            self.call(remove)

    def drop_sequence(self, state: RequestState, index: int) -> None:
        self.call(lambda: self._scheduler.drop_sequence(state, index))

    def hold_back(self, state: RequestState, is_held_back: bool) -> None:
        self.call(lambda: setattr(state, "is_held_back", is_held_back))

    def set_paused(self, is_paused: bool) -> None:
        self.call(lambda: setattr(self._scheduler, "is_paused", is_paused))

    async def configure(self, settings: WorkerSettings) -> None:
        """See `SchedulerInterface.configure`."""
        await self.ask(lambda: self._scheduler.configure(settings))

    def set_observer(self, observer: StepObserver) -> None:
        self.call(lambda: setattr(self._engine, "observer", observer))

    def end_lease(self, blocks: BlockTables, dp_rank: int) -> None:
        self.call(lambda: self._caches[dp_rank].end_lease(blocks))

    async def flush_cache(self) -> None:
        """Returns once routers can be told, and the files are gone."""
        await self.ask(lambda: [cache.flush() for cache in self._caches])
        for tier in (tier for cache in self._caches for tier in cache.tiers.all):
            await asyncio.to_thread(tier.settle)

    def when_seen(self, callback: Callable[[], None]) -> None:
        """Call back once `load` takes account of every command so far."""
        self.call(lambda: self._receipts.append(callback))

    def call(self, function: Callable[[], None]) -> None:
        """Run it on the engine's thread."""
        self._commands.put(function)

    async def ask(self, function: Callable[[], T]) -> T:
        """Run it on the engine's thread. Returns once `load` takes account of it."""
        outcome, seen = Future[T](), asyncio.Event()

        def command() -> None:
            try:
                outcome.set_result(function())
            except Exception as error:
                outcome.set_exception(error)

        self.call(command)
        self.when_seen(seen.set)
        await seen.wait()
        return outcome.result()

    def wake(self) -> None:
        self.call(lambda: None)

    def _work(self) -> None:
        self.heartbeat.attach()
        self._report()  # what the tiers found at start-up
        is_busy = False
        while True:
            self.heartbeat.num_beats += 1
            if not is_busy:
                self._idle()
            while not self._commands.empty():
                self._run_command()
            is_busy = self._step()

    def _step(self) -> bool:
        start, num_leased = time.monotonic(), self._count_leased()
        self._set_busy(any(self._scheduler.sequences()))
        is_busy, duration_s = self._engine.step(), time.monotonic() - start
        if is_busy:
            self.totals.busy_s += duration_s
        elif not self._scheduler.awaits_pull:  # which needs its cores
            self._set_busy(False)
        self._report()
        if self.lender and self._count_leased() > num_leased:
            self._pause_for_pulls(num_leased, _MOST_FOR_PULLS * duration_s)
        return is_busy

    def _pause_for_pulls(self, num_leased: int, most_s: float) -> None:
        """Until its leases are back to so many blocks, and as long again for the step after."""
        self._set_busy(False)
        start, pause_s = time.monotonic(), most_s
        while (elapsed_s := time.monotonic() - start) < pause_s:
            self._run_command(pause_s - elapsed_s)
            if self._count_leased() <= num_leased:
                pause_s = min(pause_s, 2 * (time.monotonic() - start))

    def _set_busy(self, is_busy: bool) -> None:
        if self.lender:
            self.lender.set_busy(is_busy)

    def _count_leased(self) -> int:
        return self._caches[0].pools[0].num_leased

    def _idle(self) -> None:
        """Returns once it has run a command."""
        has_work = not self._scheduler.is_paused
        while self.spare_work is not None and has_work:
            if self._run_command(_IDLE_AFTER_S):
                return
            while has_work and self._commands.empty():
                if self.lender and not self.lender.are_all_idle():  # one may have its cores
                    break
                has_work = self.spare_work()
                self.heartbeat.num_beats += 1
        self._run_command()

    def _run_command(self, timeout_s: float | None = None) -> bool:
        """Returns False if none came in time."""
        self.heartbeat.is_busy = False
        try:
            command = self._commands.get(timeout=timeout_s)
        except queue.Empty:
            return False
        finally:
            self.heartbeat.is_busy = True
        command()
        if self._commands.empty():
            self._report()  # the next step may be long, and the load has changed already
        return True

    def _report(self) -> None:
        receipts, self._receipts = self._receipts, []
        outputs, load = self._scheduler.take_outputs(), self._scheduler.load()
        steps = take_steps(
            self._engine.finished, self._scheduler, outputs, load, self.steps.lists_requests
        )
        num_missing, self.totals.num_missing_blocks = self.totals.num_missing_blocks, 0
        rest = (outputs, load, num_missing, steps, receipts)
        self._loop.call_soon_threadsafe(self._deliver, self._scheduler.take_changes(), *rest)
        if outputs:
            self.on_outputs()

    def _deliver(
        self,
        changes: Changes,
        outputs: list[SequenceOutput],
        load: Load,
        num_missing_blocks: int,
        steps: list[Step],
        receipts: list[Callable[[], None]],
    ) -> None:
        self.load, self.num_missing_blocks = load, num_missing_blocks
        if changes:
            self.on_cache_changes(changes)
        for output in outputs:
            if receive := self._receivers.get(output.state):
                receive(output)
            elif output.leased_blocks is not None:  # aborted while this output was on its way
                self.end_lease(output.leased_blocks, output.state.dp_rank)
        self.steps.extend(steps)
        for callback in (*receipts, *self.watchers):
            callback()
