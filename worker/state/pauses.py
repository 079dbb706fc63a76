"""Bringing a worker to rest, so that its weights can change or its memory can go."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Literal

from grpc import StatusCode

from splitserve.v1.admin_pb2 import PAUSE_MODE_ABORT, PAUSE_MODE_KEEP, PAUSE_MODE_WAIT, PauseMode
from splitserve.v1.inference_pb2 import Request

from ...context_server.leases import Leases
from ...core.protocol.admin import drain_timed_out
from ...core.serving.request_context import RequestContext
from ...core.utils.async_utils import until
from ...core.utils.errors import RequestError
from ...engine.thread import EngineThread
from ...generation_server.server import GenerationServer
from .health import Health

Reason = Literal["paused", "updating", "sleeping"]

_LEASE_GRACE_S = 1.0  # for hand-offs that are under way


class Pauses:
    """The worker is paused while there is any reason. It then takes on nothing new."""

    def __init__(
        self,
        engine: EngineThread,
        health: Health,
        leases: Leases,
        generation: GenerationServer,
        abort_all: Callable[[], None],
        wait_timeout_s: float,
    ) -> None:
        self.reasons: set[Reason] = set()
        self.held: set[asyncio.Event] = set()
        """One for each request of a direct client that waits for the pause to end."""
        self._engine = engine
        self._health = health
        self._leases = leases
        self._generation = generation
        self._abort_all = abort_all
        self._wait_timeout_s = wait_timeout_s
        self.is_engine_paused = False
        self.was_told_to_keep = False
        """Whether the mode of a present pause was `keep`, and not just by default."""

    async def begin(self, reason: Reason, mode: PauseMode) -> RequestError | None:
        """Returns once no request or lease has any KV. The error says how it fell short."""
        self.reasons.add(reason)
        self.was_told_to_keep |= mode == PAUSE_MODE_KEEP and reason != "updating"
        self._health.set_paused(True)
        engine, error = self._engine, None

        def is_called_off() -> bool:
            return reason not in self.reasons

        if mode == PAUSE_MODE_ABORT:
            self._abort_all()
        if mode == PAUSE_MODE_WAIT and not await until(
            lambda: not engine.num_jobs or self.is_engine_paused or is_called_off(),
            self._wait_timeout_s,
        ):
            error = drain_timed_out(self._wait_timeout_s)
        if mode == PAUSE_MODE_WAIT and reason == "updating" and not self.is_engine_paused:
            # Each is a request with a first token, on its way to a generation server.
            await until(lambda: not self._leases.unclaimed(), self._health.freeze_timeout_s)
        if not is_called_off():
            await self._come_to_rest(is_called_off)
        if is_called_off():
            return RequestError(StatusCode.CANCELLED, "It was put back in service.")
        return error

    def end(self, reason: Reason) -> None:
        self.reasons.discard(reason)
        if not self.reasons:
            self.is_engine_paused = self.was_told_to_keep = False
            self._engine.set_paused(False)
            self._health.set_paused(False)
            self.wake_held()

    def wake_held(self) -> None:
        for bell in self.held:
            bell.set()

    async def hold(self, request_context: RequestContext, request: Request) -> bool:
        """Until it may start, with the time that it has left then. False if it never will."""
        allotted_time_ms = request.allotted_time_ms
        time_left_s = (
            request_context.time_left_ms(allotted_time_ms) / 1000 if allotted_time_ms else None
        )
        self.held.add(bell := asyncio.Event())
        request_context.on_cancel(bell.set)
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(time_left_s):
                    while self.reasons and not (
                        request_context.is_cancelled or self._health.is_draining
                    ):
                        await bell.wait()
                        bell.clear()
        finally:
            self.held.remove(bell)
        if allotted_time_ms:
            request.allotted_time_ms = max(1, request_context.time_left_ms(allotted_time_ms))
        return not self.reasons and not request_context.is_cancelled

    async def _come_to_rest(self, is_called_off: Callable[[], bool]) -> None:
        engine, self.is_engine_paused = self._engine, True
        engine.set_paused(True)
        self._generation.abandon_pulls()
        await engine.ask(lambda: None)
        # A pull that has begun to read ends or fails in its own time, and the last step may lease.
        await until(lambda: not engine.load.num_running or is_called_off())
        await until(lambda: not len(self._leases) or is_called_off(), _LEASE_GRACE_S)
        if not is_called_off():
            self._leases.end_all()
            await engine.ask(lambda: None)
