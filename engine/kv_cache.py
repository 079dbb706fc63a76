"""Sequences' block tables over the pools of all cache groups: prefix reuse, growth, heirs."""

from collections.abc import Iterator
from typing import NamedTuple

from splitserve.v1.worker_pb2 import BlockCounts

from ..core.hashing import hash_block
from .block_pool import BlockPool
from .kv_source import BlockTables
from .plan import BlockCopy
from .sequence import Sequence


class _Prefix(NamedTuple):
    """Blocks that have the KV of a sequence's first tokens."""

    tables: BlockTables
    num_tokens: int


class KvCache:
    def __init__(
        self, pools: list[BlockPool], tokens_per_block: int, root_hash: bytes, reuses_blocks: bool
    ) -> None:
        self.pools = pools
        self.tokens_per_block = tokens_per_block
        self._root_hash = root_hash
        self._reuses_blocks = reuses_blocks
        self._kept: dict[Sequence, _Prefix] = {}  # held for sequences that are not in the batch

    @property
    def num_available(self) -> int:
        return min(pool.num_available for pool in self.pools)

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.tokens_per_block)

    def admit(self, sequence: Sequence, num_extra_blocks: int, copies: list[BlockCopy]) -> bool:
        """Give a sequence blocks for all its tokens, kept or cached ones first, or give it none.

        That must leave `num_extra_blocks` available. A part-filled block that it shares is
        replaced, and the copy to make is added to `copies`, which then holds both blocks.
        """
        tables, num_tokens = self._kept.get(sequence) or self._match(sequence)
        is_partial = num_tokens % self.tokens_per_block > 0
        must_copy = is_partial and self.pools[0].num_holders(tables[0][-1]) > 1
        num_new = self.blocks_for(len(sequence.token_ids)) - len(tables[0])
        for pool, blocks in self._by_pool(tables):
            num_revived = sum(pool.num_holders(block) == 0 for block in blocks)
            if num_revived + must_copy + num_new + num_extra_blocks > pool.num_available:
                return False
        sequence.block_tables = self.hold(tables)
        self.forget(sequence)
        if must_copy:
            for group, (pool, table) in enumerate(self._by_pool(sequence.block_tables)):
                copies.append(BlockCopy(group, table[-1], pool.allocate()))
                table[-1] = copies[-1].destination
                pool.hold(table[-1:])
        sequence.num_published_blocks = num_tokens // self.tokens_per_block
        sequence.num_computed = num_tokens
        self._extend(sequence, num_new)
        return True

    def grow(self, sequence: Sequence) -> bool:
        """Make sure that the sequence has a block for its next token, if there is room."""
        index = (sequence.num_computed + sequence.num_in_flight) // self.tokens_per_block
        if index == sequence.num_blocks:
            if self.num_available == 0:
                return False
            self._extend(sequence, 1)
        return True

    def keep(self, sequence: Sequence, tables: BlockTables, num_tokens: int) -> None:
        """Hold these blocks for a sequence, until it is admitted or forgotten."""
        needed = [table[: self.blocks_for(num_tokens)] for table in tables]
        self._kept[sequence] = _Prefix(self.hold(needed), num_tokens)

    def keeps(self, sequence: Sequence) -> bool:
        return sequence in self._kept

    def kept_for(self, sequence: Sequence) -> BlockTables:
        return self._kept[sequence].tables

    def bequeath(self, parent: Sequence, heir: Sequence) -> None:
        if prefix := self._kept.get(parent):
            self.keep(heir, *prefix)

    def forget(self, sequence: Sequence) -> None:
        if prefix := self._kept.pop(sequence, None):
            self.release(prefix.tables)

    def forget_all(self) -> None:
        for sequence in list(self._kept):
            self.forget(sequence)

    def publish(self, sequence: Sequence) -> None:
        """Offer the sequence's newly filled blocks for reuse."""
        num_full = sequence.num_computed // self.tokens_per_block
        if self._reuses_blocks and num_full > sequence.num_published_blocks:
            for index in range(sequence.num_published_blocks, num_full):
                for pool, table in self._by_pool(sequence.block_tables):
                    pool.publish(table[index], self._hash(sequence, index))
            sequence.num_published_blocks = num_full

    def hold(self, tables: BlockTables) -> BlockTables:
        """Take a hold of one's own on these blocks. Returns a copy of the tables."""
        for pool, blocks in self._by_pool(tables):
            pool.hold(blocks)
        return [list(blocks) for blocks in tables]

    def release(self, tables: BlockTables) -> None:
        for pool, blocks in self._by_pool(tables):
            pool.release(blocks)

    def lease(self, tables: BlockTables) -> BlockTables:
        for pool, blocks in self._by_pool(tables):
            pool.lease(blocks)
        return [list(blocks) for blocks in tables]

    def end_lease(self, tables: BlockTables) -> None:
        for pool, blocks in self._by_pool(tables):
            pool.end_lease(blocks)

    def counts(self) -> BlockCounts:
        """Those of the fullest group."""
        return min(self.pools, key=lambda pool: pool.num_available).counts()

    def _match(self, sequence: Sequence) -> _Prefix:
        """The longest cached prefix that leaves to compute each token whose output is wanted."""
        num_tokens, outputs = len(sequence.token_ids) - 1, sequence.job.prompt_outputs
        if outputs is not None and outputs.next_position < sequence.prompt_len:
            num_tokens = outputs.next_position
        tables: BlockTables = [[] for _ in self.pools]
        for index in range(num_tokens // self.tokens_per_block if self._reuses_blocks else 0):
            found = (pool.find(self._hash(sequence, index)) for pool in self.pools)
            blocks = [block for block in found if block is not None]
            if len(blocks) < len(tables):
                break
            for table, block in zip(tables, blocks, strict=True):
                table.append(block)
        return _Prefix(tables, len(tables[0]) * self.tokens_per_block)

    def _extend(self, sequence: Sequence, num_blocks: int) -> None:
        for pool, table in self._by_pool(sequence.block_tables):
            table.extend(pool.allocate() for _ in range(num_blocks))

    def _hash(self, sequence: Sequence, index: int) -> bytes:
        job, hashes, size = sequence.job, sequence.block_hashes, self.tokens_per_block
        for start in range(len(hashes) * size, (index + 1) * size, size):
            parent = hashes[-1] if hashes else self._root_hash
            positions = job.position_ids_of(start, start + size) if job.position_ids else ()
            hashes.append(hash_block(parent, sequence.token_ids[start : start + size], positions))
        return hashes[index]

    def _by_pool(self, tables: BlockTables) -> Iterator[tuple[BlockPool, list[int]]]:
        return zip(self.pools, tables, strict=True)
