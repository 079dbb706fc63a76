"""A worker's `GetInternalState` and `SetInternalState`."""

from typing import Any

from splitserve.v1 import admin_pb2 as pb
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
from .servicer import Outcome

_SIZES = ("max_batch_size", "max_num_tokens")  # the runner's tensors were made for these


class LiveSettings:
    def __init__(self, worker: Worker, settings: WorkerSettings) -> None:
        self._worker = worker
        self._maxima = values_of(settings, _SIZES)
        self._set(settings)

    async def GetInternalState(self, request: GetInternalStateRequest) -> Outcome:
        return self._outcome()

    async def SetInternalState(self, request: SetInternalStateRequest) -> Outcome:
        settings = with_changes(self._settings, read_changes(request.settings, WORKER_SETTINGS))
        for name, maximum in self._maxima.items():
            if (value := getattr(settings, name)) > maximum:
                limit = f"{self._worker.info.id} started with {maximum}, and can go no higher"
                raise invalid(name, f"is {value}, but {limit}")
        if not request.check_only:
            self._set(settings)
            await self._worker.engine.configure(settings)
        return self._outcome()

    async def sync(self, changes: dict[str, Any]) -> None:
        """Apply the fleet's settings, capped at the sizes that this worker started with."""
        own = {name: changes[name] for name in WORKER_SETTINGS if name in changes}
        own |= {
            name: min(own[name], maximum) for name, maximum in self._maxima.items() if name in own
        }
        self._set(settings := with_changes(self._settings, own))
        await self._worker.engine.configure(settings)

    def _set(self, settings: WorkerSettings) -> None:
        self._settings, steps = settings, self._worker.engine.steps
        steps.always_lists_requests = settings.enable_iter_req_stats
        steps.prints = settings.print_iter_log

    def _outcome(self) -> Outcome:
        tuner = self._worker.engine.tuner
        state = {
            "settings": values_of(self._settings, WORKER_SETTINGS),
            "in_force": {"max_batch_size": tuner.batch_size, "max_num_tokens": tuner.budget},
            "limits": self._maxima,
        }
        return pb.WorkerOutcome(internal_state=to_struct(state))
