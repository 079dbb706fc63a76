"""One prompt's KV on its way from one simulated worker to another."""

import functools
from collections.abc import Callable
from typing import Self

from ...engine.types.kv_connector import NO_BLOCK, BlockTables, LoadState
from .worker import SimulatedWorker


class HandOff:
    """The destination's `KvSource`. Under generation-first, it reads each chunk when ready."""

    _end_lease: Callable[[], None] | None = None  # set once the whole prompt is ready
    _reader: SimulatedWorker | None = None
    _length = 0
    _num_ready: int | None = None  # None until the source has admitted the prompt
    _num_read: int | None = None  # None until the destination has blocks for it
    _is_reading = False
    _state = LoadState.RUNNING

    def claim(self, reader: SimulatedWorker, length: int) -> Self:
        self._reader, self._length = reader, length
        return self

    def on_progress(self, blocks: BlockTables, num_ready: int, attempt: int, dp_rank: int) -> None:
        self._offer(num_ready)

    def lease(self, owner: SimulatedWorker, blocks: BlockTables, length: int) -> None:
        self._end_lease = functools.partial(owner.end_lease, blocks)
        self._offer(length)

    def match(self) -> int | None:
        return None if self._num_ready is None else self._length

    def start(self, block_tables: BlockTables, dp_rank: int) -> None:
        assert self._reader is not None
        block_size = self._reader.scheduler.cache.tokens_per_block
        self._num_read = block_tables[0].count(NO_BLOCK) * block_size
        self._read()

    def has_gaps(self, group: int, index: int) -> bool:
        return False

    def poll(self) -> LoadState:
        return self._state

    def _offer(self, num_ready: int) -> None:
        if self._reader is not None and self._num_ready is None:
            self._reader.wake()
        self._num_ready = num_ready
        self._read()

    def _read(self) -> None:
        if self._is_reading or self._reader is None or self._num_read is None:
            return
        count = max(0, (self._num_ready or 0) - self._num_read)
        if count or self._end_lease:
            self._is_reading, self._num_read = True, self._num_read + count
            self._reader.pull(count, functools.partial(self._finish_read, self._end_lease))

    def _finish_read(self, end_lease: Callable[[], None] | None) -> None:
        if end_lease is None:
            self._is_reading = False
            self._read()
        else:
            self._state = LoadState.DONE
            end_lease()
