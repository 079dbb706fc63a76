"""Pausing a worker, so that its weights can change or its memory can be released."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from typing import Literal

from grpc import StatusCode

from splitserve.v1.admin_pb2 import PAUSE_MODE_ABORT, PAUSE_MODE_KEEP, PAUSE_MODE_WAIT, PauseMode
from splitserve.v1.inference_pb2 import Request

from ...core.protocol.admin import drain_timed_out
from ...core.serving.request_context import RequestContext
from ...core.utils.async_utils import until
from ...core.utils.errors import RequestError
from ...engine.thread import EngineThread
from ..phase import PhaseHandler
from .health import Health

Reason = Literal["paused", "updating", "sleeping"]


class Pauses:
    """The worker is paused while there is any reason. It then starts no new request."""

    def __init__(
        self,
        engine: EngineThread,
        health: Health,
        phases: Sequence[PhaseHandler],
        abort_all: Callable[[], None],
        wait_timeout_s: float,
    ) -> None:
        self.reasons: set[Reason] = set()
        self.held: set[asyncio.Event] = set()
        """One for each request of a direct client that waits for the pause to end."""
        self._engine = engine
        self._health = health
        self._phases = phases
        self._abort_all = abort_all
        self._wait_timeout_s = wait_timeout_s
        self.is_engine_paused = False
        self.keeps_requests = False
        """Whether the mode of a current pause was `keep`, and not just by default."""

    async def begin(self, reason: Reason, mode: PauseMode) -> RequestError | None:
        """Returns once no request or lease has any KV. The error says why it did not complete."""
        self.reasons.add(reason)
        self.keeps_requests |= mode == PAUSE_MODE_KEEP and reason != "updating"
        self._health.set_paused(True)
        engine, error = self._engine, None

        def is_cancelled() -> bool:
            return reason not in self.reasons

        if mode == PAUSE_MODE_ABORT:
            self._abort_all()
        if mode == PAUSE_MODE_WAIT and not await until(
            lambda: not engine.num_requests or self.is_engine_paused or is_cancelled(),
            self._wait_timeout_s,
        ):
            error = drain_timed_out(self._wait_timeout_s)
        if mode == PAUSE_MODE_WAIT and reason == "updating" and not self.is_engine_paused:
            for phase in self._phases:
                await phase.finish_hand_offs(self._health.freeze_timeout_s)
        if not is_cancelled():
            await self._pause_engine(is_cancelled)
        if is_cancelled():
            return RequestError(StatusCode.CANCELLED, "It was put back in service.")
        return error

    def end(self, reason: Reason) -> None:
        self.reasons.discard(reason)
        if not self.reasons:
            self.is_engine_paused = self.keeps_requests = False
            self._engine.set_paused(False)
            self._health.set_paused(False)
            self.wake_held()

    def wake_held(self) -> None:
        for event in self.held:
            event.set()

    async def hold(self, context: RequestContext, request: Request) -> bool:
        """Wait out the pause, and deduct that from its allotted time. False if it cannot start."""
        allotted_time_ms = request.allotted_time_ms
        time_left_s = context.time_left_ms(allotted_time_ms) / 1000 if allotted_time_ms else None
        self.held.add(event := asyncio.Event())
        context.on_cancel(event.set)
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(time_left_s):
                    while self.reasons and not (context.is_cancelled or self._health.is_draining):
                        await event.wait()
                        event.clear()
        finally:
            self.held.remove(event)
        if allotted_time_ms:
            request.allotted_time_ms = max(1, context.time_left_ms(allotted_time_ms))
        return not self.reasons and not context.is_cancelled

    async def _pause_engine(self, is_cancelled: Callable[[], bool]) -> None:
        engine, self.is_engine_paused = self._engine, True
        engine.set_paused(True)
        for phase in self._phases:
            phase.interrupt()
        await engine.ask(lambda: None)
        # A pull that has begun to read ends or fails in its own time, and the last step may lease.
        await until(lambda: not engine.load.num_running or is_cancelled())
        for phase in self._phases:
            await phase.release_blocks(is_cancelled)
        await engine.ask(lambda: None)
