"""Sequences' block tables over the pools of all cache groups: prefix reuse, growth, forks."""

from collections.abc import Iterator

from splitserve.v1.worker_pb2 import BlockCounts

from ..core.hashing import hash_block
from .block_pool import BlockPool
from .kv_source import BlockTables
from .plan import BlockCopy
from .sequence import Job, Sequence


class KvCache:
    def __init__(
        self, pools: list[BlockPool], tokens_per_block: int, root_hash: bytes, reuses_blocks: bool
    ) -> None:
        self.pools = pools
        self.tokens_per_block = tokens_per_block
        self._root_hash = root_hash
        self._reuses_blocks = reuses_blocks

    @property
    def num_available(self) -> int:
        return min(pool.num_available for pool in self.pools)

    def blocks_for(self, num_tokens: int) -> int:
        return -(-num_tokens // self.tokens_per_block)

    def admit(self, sequence: Sequence, num_extra_blocks: int) -> bool:
        """Give a sequence blocks for all its tokens, cached ones first, or give it none.

        That must leave `num_extra_blocks` available. Inherited blocks get one try: kept any longer
        by a sequence that waits, they could be what every other one waits for.
        """
        job = sequence.job
        if job.inherited_blocks:
            is_admitted = self._admit(sequence, job.inherited_blocks, num_extra_blocks)
            self.end_inheritance(job)
            if is_admitted:
                sequence.num_computed = len(job.prompt)
                sequence.num_published_blocks = len(job.prompt) // self.tokens_per_block
                return True
        return self._admit(sequence, self._match(sequence), num_extra_blocks)

    def end_inheritance(self, job: Job) -> None:
        if job.inherited_blocks:
            self.end_lease(job.inherited_blocks)
        job.inherited_blocks = None

    def _admit(self, sequence: Sequence, cached: BlockTables, num_extra_blocks: int) -> bool:
        num_cached = len(cached[0])
        num_new = self.blocks_for(len(sequence.token_ids)) - num_cached
        for pool, blocks in self._by_pool(cached):
            num_revived = sum(pool.num_holders(block) == 0 for block in blocks)
            if num_revived + num_new + num_extra_blocks > pool.num_available:
                return False
        sequence.block_tables = self.hold(cached)
        sequence.num_published_blocks = num_cached
        sequence.num_computed = num_cached * self.tokens_per_block
        self._extend(sequence, num_new)
        return True

    def make_writable(self, sequence: Sequence, copies: list[BlockCopy]) -> bool:
        """Make sure that the sequence alone holds the block for its next token, if there is room.

        A block that it shares with a fork is replaced, and the copy to make is added to `copies`.
        The sequence's hold on the original passes to the copy.
        """
        index = (sequence.num_computed + sequence.num_in_flight) // self.tokens_per_block
        is_new = index == sequence.num_blocks
        if not is_new and self.pools[0].num_holders(sequence.block_tables[0][index]) == 1:
            return True
        if self.num_available == 0:
            return False
        if is_new:
            self._extend(sequence, 1)
            return True
        for group, (pool, table) in enumerate(self._by_pool(sequence.block_tables)):
            copies.append(BlockCopy(group, table[index], pool.allocate()))
            table[index] = copies[-1].destination
        sequence.num_sent_blocks = min(sequence.num_sent_blocks, index)
        return True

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

    def _match(self, sequence: Sequence) -> BlockTables:
        """The longest cached prefix that leaves a token to compute, for the logits."""
        tables: BlockTables = [[] for _ in self.pools]
        most = (len(sequence.token_ids) - 1) // self.tokens_per_block if self._reuses_blocks else 0
        for index in range(most):
            found = (pool.find(self._hash(sequence, index)) for pool in self.pools)
            blocks = [block for block in found if block is not None]
            if len(blocks) < len(tables):
                break
            for table, block in zip(tables, blocks, strict=True):
                table.append(block)
        return tables

    def _extend(self, sequence: Sequence, num_blocks: int) -> None:
        for pool, table in self._by_pool(sequence.block_tables):
            table.extend(pool.allocate() for _ in range(num_blocks))

    def _hash(self, sequence: Sequence, index: int) -> bytes:
        hashes, size = sequence.block_hashes, self.tokens_per_block
        for start in range(len(hashes) * size, (index + 1) * size, size):
            parent = hashes[-1] if hashes else self._root_hash
            hashes.append(hash_block(parent, sequence.token_ids[start : start + size]))
        return hashes[index]

    def _by_pool(self, tables: BlockTables) -> Iterator[tuple[BlockPool, list[int]]]:
        return zip(self.pools, tables, strict=True)
