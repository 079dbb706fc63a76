"""Attention data parallelism: a scheduler and a pool for each rank, whose steps run as one."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from google.protobuf.message import Message

from splitserve.v1.worker_pb2 import Load

from ...core.config.settings import WorkerSettings
from ..kv_cache.blocks.entry import Change, Changes, Level
from ..kv_cache.manager import KvCacheManager
from ..types.runner_output import RunnerOutput
from ..types.scheduler_output import Chunk, SchedulerOutput, rows_of
from ..types.sequence import RequestState, Sequence, SequenceOutput
from .drafts import DraftBudget
from .interface import SchedulerInterface
from .scheduler import Scheduler

_SPARE_SEQUENCES = 2  # by which a rank may be busier than the idlest, and still win by its cache


class DataParallelScheduler(SchedulerInterface):
    """A request stays on the rank that it is given."""

    def __init__(
        self,
        settings: WorkerSettings,
        caches: list[KvCacheManager],
        drafts: DraftBudget | None = None,
    ) -> None:
        self._num_rows = settings.max_batch_size
        self._ranks, first = list[Scheduler](), None
        for index, cache in enumerate(caches):
            rows = rows_of(index, self._num_rows)
            self._ranks.append(Scheduler(settings, cache, drafts, rows, first))
            first = self._ranks[0]
        self.caches = caches
        first = self._ranks[0]  # for what all have in common
        self.totals, self.tuner = first.totals, first.tuner
        self.is_static, self.reserves_output = first.is_static, first.reserves_output
        self.is_paused = False
        self._holders = defaultdict[tuple[Level, bytes], set[int]](set)

    def configure(self, settings: WorkerSettings) -> None:
        for rank in self._ranks:
            rank.configure(settings)

    def add(self, state: RequestState) -> None:
        if state.request.connector.local_blocks is None:
            state.dp_rank = self._choose(state)
        self._ranks[state.dp_rank].add(state)

    def abort(self, state: RequestState) -> None:
        self._ranks[state.dp_rank].abort(state)

    def drop_sequence(self, state: RequestState, index: int) -> None:
        self._ranks[state.dp_rank].drop_sequence(state, index)

    def schedule(self) -> SchedulerOutput | None:
        whole = SchedulerOutput()
        for index, rank in enumerate(self._ranks):
            rank.is_paused = self.is_paused
            if part := rank.schedule():
                _append(whole, part, index)
        return whole if whole.chunks else None

    def update(self, step: SchedulerOutput, output: RunnerOutput) -> None:
        parts, rest = [SchedulerOutput() for _ in self._ranks], iter(output.samples)
        for chunk in step.chunks:
            parts[chunk.row // self._num_rows].chunks.append(chunk)
        for copy in step.block_copies:
            parts[copy.dp_rank].block_copies.append(copy)
        for rank, part in zip(self._ranks, parts, strict=True):
            samples = [next(rest) for chunk in part.chunks if chunk.samples]
            rank.update(part, replace(output, samples=samples))

    def roll_back(self, chunk: Chunk) -> None:
        self._ranks[chunk.row // self._num_rows].roll_back(chunk)

    def is_running(self, row: int) -> bool:
        return not self.is_paused and self._ranks[row // self._num_rows].is_running(row)

    def set_drafts(self, output: RunnerOutput) -> None:
        for rank in self._ranks:
            rank.set_drafts(output)

    def clear_batch(self) -> None:
        for rank in self._ranks:
            rank.clear_batch()

    def owner_of(self, row: int) -> Sequence:
        return self._ranks[row // self._num_rows].owner_of(row)

    def sequences(self) -> Iterator[Sequence]:
        return itertools.chain.from_iterable(rank.sequences() for rank in self._ranks)

    def take_outputs(self) -> list[SequenceOutput]:
        return [output for rank in self._ranks for output in rank.take_outputs()]

    def take_changes(self) -> Changes:
        """The worker has a block for as long as any rank does."""
        changes: Changes = []
        for index, cache in enumerate(self.caches):
            own = cache.take_changes()
            if None in own:  # all ranks are flushed together, and what came before is void
                own = own[len(own) - own[::-1].index(None) :]
                if index == 0:
                    self._holders.clear()
                    changes.append(None)
            changes += (change for change in own if change and self._is_visible(change, index))
        return changes

    def load(self) -> Load:
        total = Load()
        for load in (rank.load() for rank in self._ranks):
            _add_up(total, load)
        total.num_computed_prompt_tokens = self.totals.num_prompt_tokens
        return total

    def _is_visible(self, change: Change, dp_rank: int) -> bool:
        holders = self._holders[key := (change.level, change.entry.hash)]
        if change.is_present:
            holders.add(dp_rank)
            return True
        holders.discard(dp_rank)
        if not holders:
            del self._holders[key]
        return not holders

    def _choose(self, state: RequestState) -> int:
        """One with room. Of those about as idle as any, the one that has most of the prompt."""
        counts = [sum(1 for _ in rank.sequences()) for rank in self._ranks]
        probe, most = Sequence.root(state), min(counts) + _SPARE_SEQUENCES

        def merit(index: int) -> tuple[int, ...]:
            cache = self.caches[index]
            num_cached = cache.prefix_cache.match(probe, may_copy=False).num_tokens
            has_room = cache.num_available >= cache.most_blocks(probe.prompt_len - num_cached)
            return has_room, counts[index] <= most, num_cached, -counts[index], cache.num_available

        return max(range(len(counts)), key=merit)


def _append(whole: SchedulerOutput, part: SchedulerOutput, dp_rank: int) -> None:
    whole.chunks += part.chunks
    whole.new_rows += part.new_rows
    whole.table_updates += part.table_updates
    whole.block_copies += (copy._replace(dp_rank=dp_rank) for copy in part.block_copies)
    whole.lora_loads += part.lora_loads
    whole.wants_log_probs |= part.wants_log_probs
    whole.num_tokens += part.num_tokens
    for name, value in vars(part.stats).items():
        setattr(whole.stats, name, getattr(whole.stats, name) + value)


def _add_up(total: Message, part: Message) -> None:
    for field, value in part.ListFields():
        if isinstance(value, Message):
            _add_up(getattr(total, field.name), value)
        else:
            setattr(total, field.name, getattr(total, field.name) + value)
