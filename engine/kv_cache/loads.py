"""KV that is being written into the pool, from the tiers and from other workers."""

from collections.abc import Callable
from dataclasses import dataclass

from ..types.kv_connector import NO_BLOCK, Fetch, KvSource, LoadState
from ..types.retention import Priority
from ..types.sequence import Sequence
from .blocks.pool import BlockPool
from .group_managers import GroupManager
from .offload.tier import Key
from .offload.tiers import TierFetch, Tiers
from .prefix_cache import PrefixCache


@dataclass(eq=False)
class _Load:
    fetches: list[Fetch]
    from_tiers: TierFetch | None  # one of those
    sequence: Sequence | None  # None once nobody waits for it
    blocks: list[tuple[BlockPool, int]]
    num_tokens: int
    priorities: dict[Key, Priority]  # that blocks had in the tiers

    def poll(self) -> LoadState:
        states = {fetch.poll() for fetch in self.fetches}
        if states <= {LoadState.DONE, LoadState.RUNNING}:
            return LoadState.RUNNING if LoadState.RUNNING in states else LoadState.DONE
        is_over = states <= {LoadState.DONE, LoadState.FAILED}
        return LoadState.FAILED if is_over else LoadState.OVERDUE


class Loads:
    """A load holds references to its blocks, so none is reused while bytes can still arrive."""

    def __init__(self, groups: list[GroupManager], tiers: Tiers, prefix_cache: PrefixCache) -> None:
        self._groups = groups
        self._tiers = tiers
        self._prefix_cache = prefix_cache
        self._loads: list[_Load] = []

    def start(
        self,
        sequence: Sequence,
        missing: list[tuple[int, int]],
        num_tokens: int,
        source: KvSource | None,
        needs_source: bool,
    ) -> None:
        """Fill these places of its tables, after which it has the KV of `num_tokens`.

        What no tier has comes from the source, which is told even if that is nothing. But a
        draft model's KV is not worth a pull of its own. It also waits for the encoder, if it is
        to compute any of its media.
        """
        state, tables = sequence.state, sequence.block_tables
        from_tiers: dict[Key, int] = {}
        from_source = [[NO_BLOCK] * len(table) for table in tables] if source else []
        for group, index in missing:
            if key := self._prefix_cache.key_in_tiers(sequence, group, index, num_tokens):
                from_tiers[key] = tables[group][index]
                continue
            if self._groups[group].may_lag and not needs_source:
                first_lacking = index * self._groups[group].tokens_per_block
                sequence.num_draft_computed = min(sequence.num_draft_computed, first_lacking)
                continue
            assert source is not None
            from_source[group][index] = tables[group][index]
            if source.has_gaps(group, index):
                state.blocks_with_gaps.add((group, index))

        tier_fetch = self._tiers.fetch(from_tiers, state.stats) if from_tiers else None
        fetches: list[Fetch] = [tier_fetch] if tier_fetch else []
        if source is not None:
            source.start(from_source, state.dp_rank)
            fetches += [source] if needs_source else []
        if media := state.request.media:
            fetches += media.fetch(num_tokens)
        if not fetches:
            self._arrive(sequence, num_tokens)
            return
        written = [(self._groups[group].pool, tables[group][index]) for group, index in missing]
        for pool, block in written:
            pool.hold([block])
        priorities = {key: self._tiers.priority_of(key) for key in from_tiers}
        self._loads.append(_Load(fetches, tier_fetch, sequence, written, num_tokens, priorities))
        sequence.is_loading = True

    def due(self) -> list[Callable[[], bool]]:
        """Each `KvConnector.is_due` that is true now."""
        sequences = (load.sequence for load in self._loads)
        connectors = (s.request.connector for s in sequences if s and not s.has_ended)
        return [each.is_due for each in connectors if each.is_due and each.is_due()]

    def poll(self) -> tuple[list[Sequence], list[Sequence]]:
        """Move on the sequences whose KV has arrived. Returns them, and those whose KV will not."""
        arrived, failed = [], []
        for load in list(self._loads):
            if load.from_tiers and (load.sequence is None or load.sequence.has_ended):
                load.from_tiers.cancel()
            state = load.poll()
            if state is LoadState.RUNNING:
                continue
            sequence, load.sequence = load.sequence, None
            if sequence is not None and not sequence.has_ended:
                sequence.is_loading = False
                if state is LoadState.DONE:
                    self._arrive(sequence, load.num_tokens)
                    for key, priority in load.priorities.items():
                        self._groups[key.group].pool.raise_priority(key.hash, priority)
                    arrived.append(sequence)
                else:
                    failed.append(sequence)
            if state is not LoadState.OVERDUE:
                for pool, block in load.blocks:
                    pool.release([block])
                self._loads.remove(load)
        return arrived, failed

    def _arrive(self, sequence: Sequence, num_tokens: int) -> None:
        sequence.num_computed = num_tokens
        self._prefix_cache.publish(sequence)
