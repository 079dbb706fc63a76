"""A worker's `Admin` calls that pause it, and release its memory."""

from collections.abc import Awaitable, Callable

from splitserve.v1 import admin_pb2 as pb

from ...core.protocol.admin import Tag, tags_of
from ...core.utils.async_utils import run_shielded
from ...core.utils.errors import RequestError
from ..worker import Worker
from .carried_state import leave_stops
from .outcome import check_call, check_pausing_call, outcome_of
from .weights.manager import WeightManager


class PauseAdmin:
    def __init__(self, worker: Worker, weight_manager: WeightManager) -> None:
        self._worker = worker
        self._pauses = worker.pauses
        self._weight_manager = weight_manager

    async def Pause(self, request: pb.PauseRequest, context: object) -> pb.PauseResponse:
        check_pausing_call(self._worker, request)
        error = await run_shielded(self._pauses.begin("paused", request.mode))
        return pb.PauseResponse(workers=[outcome_of(self._worker, error)])

    async def ReleaseMemory(
        self, request: pb.ReleaseMemoryRequest, context: object
    ) -> pb.ReleaseMemoryResponse:
        check_pausing_call(self._worker, request)
        tags = tags_of(request.tags)
        self._weight_manager.check_release()
        outcome = await run_shielded(self._in_turn(lambda: self._release(tags, request.mode)))
        return pb.ReleaseMemoryResponse(workers=[outcome])

    async def ResumeMemory(
        self, request: pb.ResumeMemoryRequest, context: object
    ) -> pb.ResumeMemoryResponse:
        check_call(self._worker, request)
        tags = tags_of(request.tags)
        if "sleeping" not in self._pauses.reasons:  # so an update under way is no reason to fail
            return pb.ResumeMemoryResponse(workers=[outcome_of(self._worker)])
        outcome = await run_shielded(self._in_turn(lambda: self._weight_manager.take_back(tags)))
        if not request.is_for_all and not outcome.HasField("error"):
            leave_stops(self._worker, tags)
        return pb.ResumeMemoryResponse(workers=[outcome])

    async def follow(self, released: list[Tag], resumed: list[Tag]) -> None:
        """Its fleet's memory. An operator's call waits for this, and so does not fail for it."""
        weight_manager, turn = self._weight_manager, self._weight_manager.turn
        released = [tag for tag in released if not weight_manager.is_released(tag)]
        resumed = [tag for tag in resumed if weight_manager.is_released(tag)]
        if released:
            weight_manager.check_release()
            async with turn.borrow(), turn.undisturbed():
                await self._move(lambda: self._release(released, pb.PAUSE_MODE_UNSPECIFIED))
        if resumed:
            async with turn.borrow(), turn.undisturbed():
                await self._move(lambda: weight_manager.take_back(resumed))

    async def _release(self, tags: list[Tag], mode: pb.PauseMode) -> None:
        await self._pauses.begin("sleeping", mode or pb.PAUSE_MODE_WAIT)
        await self._weight_manager.release(tags)

    async def _in_turn(self, move: Callable[[], Awaitable[None]]) -> pb.WorkerOutcome:
        async with self._weight_manager.turn.take():
            try:
                await self._move(move)
            except RequestError as error:
                return outcome_of(self._worker, error)
        return outcome_of(self._worker)

    async def _move(self, move: Callable[[], Awaitable[None]]) -> None:
        try:
            await move()
        finally:
            self._worker.health.set_sleeping(not self._weight_manager.is_whole)
            if self._weight_manager.is_whole:
                self._pauses.end("sleeping")
