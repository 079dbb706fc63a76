"""A worker's `Admin` calls that pause it, and release its memory."""

from collections.abc import Awaitable, Callable

from splitserve.v1 import admin_pb2 as pb

from ...core.protocol.admin import TAGS, Tag, tags_of
from ...core.protocol.fleet_state import PAUSE
from ...core.utils.async_utils import run_shielded
from ...core.utils.errors import RequestError
from ..worker import Worker
from .servicer import Outcome
from .weights.manager import WeightManager


class PauseAdmin:
    def __init__(self, worker: Worker, weights: WeightManager) -> None:
        self._worker = worker
        self._pauses = worker.pauses
        self._weights = weights

    async def Pause(self, request: pb.PauseRequest) -> Outcome:
        return await run_shielded(self._pauses.begin("paused", request.mode))

    async def ReleaseMemory(self, request: pb.ReleaseMemoryRequest) -> Outcome:
        tags = tags_of(request.tags)
        self._weights.check_release()
        return await run_shielded(self._as_operator(lambda: self._release(tags, request.mode)))

    async def ResumeMemory(self, request: pb.ResumeMemoryRequest) -> Outcome:
        tags = tags_of(request.tags)
        if "sleeping" not in self._pauses.reasons:  # so an update under way is no reason to fail
            return None
        error = await run_shielded(self._as_operator(lambda: self._weights.restore(tags)))
        if not request.is_for_all and not error:
            self._worker.clear_fleet_stops(tags)
        return error

    async def sync(self, stops: dict[str, bool | None]) -> None:
        """Pause, release and resume as the fleet has. An operator's call waits for this."""
        weights, lock = self._weights, self._weights.update_lock
        if stops.get(PAUSE) and "paused" not in self._pauses.reasons:
            await self._pauses.begin("paused", pb.PAUSE_MODE_UNSPECIFIED)
        release: list[Tag] = [t for t in TAGS if stops.get(t) and not weights.is_released(t)]
        resume: list[Tag] = [t for t in TAGS if stops.get(t) is False and weights.is_released(t)]
        if release:
            weights.check_release()
            async with lock.for_catch_up(), lock.no_preemption():
                await self._change_memory(self._release(release, pb.PAUSE_MODE_UNSPECIFIED))
        if resume:
            async with lock.for_catch_up(), lock.no_preemption():
                await self._change_memory(weights.restore(resume))
        if stops.get(PAUSE) is False:
            self._pauses.end("paused")

    async def _release(self, tags: list[Tag], mode: pb.PauseMode) -> None:
        await self._pauses.begin("sleeping", mode or pb.PAUSE_MODE_WAIT)
        await self._weights.release(tags)

    async def _as_operator(self, change: Callable[[], Awaitable[None]]) -> RequestError | None:
        async with self._weights.update_lock.for_operator():
            try:
                await self._change_memory(change())
            except RequestError as error:
                return error

    async def _change_memory(self, change: Awaitable[None]) -> None:
        try:
            await change
        finally:
            self._worker.health.set_sleeping(not self._weights.can_serve)
            if self._weights.can_serve:
                self._pauses.end("sleeping")
