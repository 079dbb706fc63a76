"""A worker's `GetInternalState` and `SetInternalState`."""

from typing import Any

from splitserve.v1.admin_pb2 import (
    GetInternalStateResponse,
    SetInternalStateResponse,
    WorkerOutcome,
)
from splitserve.v1.tuning_pb2 import GetInternalStateRequest, SetInternalStateRequest

from ...core.config.live_settings import (
    WORKER_SETTINGS,
    read_changes,
    to_struct,
    values_of,
    with_changes,
)
from ...core.config.settings import WorkerSettings
from ...core.utils.errors import invalid
from ..worker import Worker
from .outcome import check_call, outcome_of

_SIZES = ("max_batch_size", "max_num_tokens")  # the runner's tensors were made for these


class LiveSettings:
    def __init__(self, worker: Worker, settings: WorkerSettings) -> None:
        self._worker = worker
        self._most = values_of(settings, _SIZES)
        self._take(settings)

    async def GetInternalState(
        self, request: GetInternalStateRequest, context: object
    ) -> GetInternalStateResponse:
        check_call(self._worker, request)
        return GetInternalStateResponse(workers=[self._outcome()])

    async def SetInternalState(
        self, request: SetInternalStateRequest, context: object
    ) -> SetInternalStateResponse:
        check_call(self._worker, request)
        settings = with_changes(self._settings, read_changes(request.settings, WORKER_SETTINGS))
        for name, most in self._most.items():
            if (value := getattr(settings, name)) > most:
                limit = f"{self._worker.info.id} started with {most}, and can go no higher"
                raise invalid(name, f"is {value}, but {limit}")
        if not request.check_only:
            self._take(settings)
            await self._worker.engine.configure(settings)
        return SetInternalStateResponse(workers=[self._outcome()])

    async def follow(self, changes: dict[str, Any]) -> None:
        """The fleet's, as far as what it started with allows."""
        own = {name: changes[name] for name in WORKER_SETTINGS if name in changes}
        own |= {name: min(own[name], most) for name, most in self._most.items() if name in own}
        self._take(settings := with_changes(self._settings, own))
        await self._worker.engine.configure(settings)

    def _take(self, settings: WorkerSettings) -> None:
        self._settings, steps = settings, self._worker.engine.steps
        steps.always_lists_requests = settings.enable_iter_req_stats
        steps.prints = settings.print_iter_log

    def _outcome(self) -> WorkerOutcome:
        tuner = self._worker.engine.tuner
        state = {
            "settings": values_of(self._settings, WORKER_SETTINGS),
            "in_force": {"max_batch_size": tuner.batch_size, "max_num_tokens": tuner.budget},
            "limits": self._most,
        }
        return outcome_of(self._worker, internal_state=to_struct(state))
