"""The fleet's state as this router knows it, merged from the workers and from the state file."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from splitserve.v1.worker_pb2 import FleetState, WeightsVersion, WorkerInfo

from ...core.protocol.fleet_state import (
    STOPS,
    is_later,
    merge,
    next_stamp,
    updates_in,
    values_under,
)
from ...core.utils.async_utils import run_in_background
from ...core.utils.errors import RequestError
from .remote_worker import RemoteWorker
from .state_file import StateFile

logger = logging.getLogger(__name__)

_MAX_OLD_DIGESTS = 128


@dataclass
class FleetStateTracker:
    file: StateFile
    _workers: Callable[[], list[RemoteWorker]]
    _on_change: Callable[[FleetState], None]
    state: FleetState = field(default_factory=FleetState)
    subscribers: list[Callable[[FleetState], None]] = field(default_factory=list)
    """Called with each change that did not come from a call on this router."""
    is_stopped = False
    """Whether the whole fleet is paused, or has released some memory."""
    _last_problem = ""

    def next_stamp(self) -> int:
        """Take this when a call begins, so that the later of two calls wins."""
        return next_stamp(self.state)

    def merge(self, state: FleetState, is_own: bool = False) -> bool:
        """Returns whether anything changed."""
        if not (changes := merge(self.state, state)).ListFields():
            return False
        self.is_stopped = any(values_under(STOPS, self.state).values())
        self._on_change(changes)
        for subscriber in () if is_own else self.subscribers:
            subscriber(changes)
        if changes.adapters or changes.HasField("weights"):
            self.store_soon()
        return True

    def missed_by(self, info: WorkerInfo) -> FleetState | None:
        missed = updates_in(self.state, info.fleet_state)
        return missed if missed.ListFields() else None

    @property
    def weights(self) -> WeightsVersion:
        """The latest weight update. Its number is 0 if there has been none."""
        return self.state.weights

    def has_current_weights(self, info: WorkerInfo) -> bool:
        return info.cache_state.weights_digest == self.weights.weights_digest

    def is_outdated(self, info: WorkerInfo) -> bool:
        """False for a worker that has since had its own update, or started on unknown weights."""
        if self.has_current_weights(info) or not is_later(self.weights, info.weights_version):
            return False
        state = info.cache_state
        return state.is_updated or state.weights_digest in self.weights.left_digests

    def next_weights(
        self, digest: bytes, model_path: str, workers: Sequence[WorkerInfo]
    ) -> WeightsVersion:
        """The checkpoints that workers would restart on come last, so they are never dropped."""
        left = [*self.weights.left_digests, self.weights.weights_digest]
        left += [info.cache_state.weights_digest for info in workers]
        left += [info.checkpoint_digest for info in workers]
        latest_first = [each for each in dict.fromkeys(reversed(left)) if each not in (b"", digest)]
        return WeightsVersion(
            number=self.weights.number + 1,
            weights_digest=digest,
            model_path=model_path,
            left_digests=reversed(latest_first[:_MAX_OLD_DIGESTS]),
        )

    async def commit(self, changes: FleetState) -> None:
        """Merge them, and wait until they are stored. Raises `RequestError` if they cannot be."""
        self.merge(changes)
        await self.store()

    def store_soon(self) -> None:
        if self.state.adapters or self.weights.number:
            run_in_background(self._store_or_warn())

    async def store(self) -> None:
        await self.file.write(self.state, [w.info.checkpoint_digest for w in self._workers()])

    async def _store_or_warn(self) -> None:
        try:
            await self.store()
        except RequestError as error:
            if error.message != self._last_problem:
                logger.warning("%s", error.message)
            self._last_problem = error.message
