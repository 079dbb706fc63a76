"""KV that sources are writing into the pool."""

from dataclasses import dataclass

from .kv_cache import KvCache
from .kv_source import BlockTables, KvSource, LoadState
from .sequence import Sequence


@dataclass(eq=False)
class _Load:
    source: KvSource
    sequence: Sequence | None  # None once nobody waits for it
    blocks: BlockTables
    num_tokens: int


class Loads:
    """Each load has its own hold on its blocks, so none is reused while bytes can still arrive."""

    def __init__(self, cache: KvCache) -> None:
        self._cache = cache
        self._loads: list[_Load] = []

    def start(self, sequence: Sequence, source: KvSource, num_tokens: int) -> None:
        first_block = sequence.num_computed // self._cache.tokens_per_block
        tables = [table[: self._cache.blocks_for(num_tokens)] for table in sequence.block_tables]
        written = self._cache.hold([table[first_block:] for table in tables])
        self._loads.append(_Load(source, sequence, written, num_tokens))
        sequence.is_loading = True
        source.start(tables, first_block)

    def poll(self) -> tuple[list[Sequence], list[Sequence]]:
        """Move on the sequences whose KV has arrived. Returns them, and those whose KV will not."""
        arrived, failed = [], []
        for load in list(self._loads):
            state = load.source.poll()
            if state is LoadState.RUNNING:
                continue
            sequence, load.sequence = load.sequence, None
            if sequence is not None and not sequence.has_ended:
                sequence.is_loading = False
                if state is LoadState.DONE:
                    sequence.num_computed = max(sequence.num_computed, load.num_tokens)
                    self._cache.publish(sequence)
                    arrived.append(sequence)
                else:
                    failed.append(sequence)
            if state is not LoadState.OVERDUE:
                self._cache.release(load.blocks)
                self._loads.remove(load)
        return arrived, failed
