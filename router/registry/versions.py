"""The fleet's last update, and so which workers have missed it and which are part of a roll."""

from collections.abc import Sequence

from splitserve.v1.worker_pb2 import FleetState, WeightsVersion, WorkerInfo

from ...core.protocol.fleet_state import is_later

_MOST_LEFT = 128


class Versions:
    def __init__(self, state: FleetState) -> None:
        self._state = state

    @property
    def current(self) -> WeightsVersion:
        """Its number is 0 if the fleet has never been updated."""
        return self._state.weights

    def has_current(self, info: WorkerInfo) -> bool:
        return info.cache_state.weights_digest == self.current.weights_digest

    def is_outdated(self, info: WorkerInfo) -> bool:
        """Not one that was given weights of its own since, or that started on unknown ones."""
        if self.has_current(info) or not is_later(self.current, info.weights_version):
            return False
        state = info.cache_state
        return state.is_updated or state.weights_digest in self.current.left_digests

    def after_update(
        self, digest: bytes, model_path: str, workers: Sequence[WorkerInfo]
    ) -> WeightsVersion:
        """What workers would restart on comes last, so that no number of updates drops it."""
        left = [*self.current.left_digests, self.current.weights_digest]
        left += [info.cache_state.weights_digest for info in workers]
        left += [info.checkpoint_digest for info in workers]
        latest_first = [each for each in dict.fromkeys(reversed(left)) if each not in (b"", digest)]
        return WeightsVersion(
            number=self.current.number + 1,
            weights_digest=digest,
            model_path=model_path,
            left_digests=reversed(latest_first[:_MOST_LEFT]),
        )
