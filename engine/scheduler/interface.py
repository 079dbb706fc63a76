"""What an engine needs of a scheduler."""

from collections.abc import Iterator
from typing import Protocol

from splitserve.v1.worker_pb2 import Load

from ...core.config.settings import WorkerSettings
from ..kv_cache.blocks.entry import Changes
from ..kv_cache.manager import KvCacheManager
from ..types.runner_output import RunnerOutput
from ..types.scheduler_output import Chunk, SchedulerOutput
from ..types.sequence import RequestState, Sequence, SequenceOutput
from .batch_tuner import BatchTuner
from .totals import Totals


class SchedulerInterface(Protocol):
    caches: list[KvCacheManager]  # one for each attention-DP rank
    totals: Totals
    tuner: BatchTuner
    is_static: bool
    reserves_output: bool
    is_paused: bool
    """It then starts nothing, and takes every sequence's blocks as soon as it can."""
    has_newcomer: bool = False
    """Whether a request with a `KvConnector.is_due` has come since the last step."""

    @property
    def awaits_pull(self) -> bool:
        """Whether it is holding back a step until such a request can join."""
        return False

    def configure(self, settings: WorkerSettings) -> None:
        """Between steps. No limit may be above the one that it started with."""

    def add(self, state: RequestState) -> None: ...

    def abort(self, state: RequestState) -> None: ...

    def drop_sequence(self, state: RequestState, index: int) -> None:
        """Abort one of n sequences, which may not have been forked yet."""

    def schedule(self) -> SchedulerOutput | None:
        """The next step, which may be scheduled while the one before it still runs."""

    def update(self, step: SchedulerOutput, output: RunnerOutput) -> None:
        """Take in a step that has finished."""

    def roll_back(self, chunk: Chunk) -> None:
        """In place of `update`, for a failed step's chunk that may have spoilt a recurrent state.

        Its sequence starts again from the cache, and from then on its chunks are repeatable.
        """

    def is_running(self, row: int) -> bool:
        """Whether the row's sequence will be in later steps, with the blocks that it has."""
        ...

    def set_drafts(self, output: RunnerOutput) -> None:
        """Take in drafts for running rows."""

    def clear_batch(self) -> None:
        """Leave the sequences nothing but their tokens, so that the weights may change."""

    def owner_of(self, row: int) -> Sequence: ...

    def sequences(self) -> Iterator[Sequence]: ...

    def take_outputs(self) -> list[SequenceOutput]: ...

    def take_changes(self) -> Changes: ...

    def load(self) -> Load: ...
