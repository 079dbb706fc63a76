"""Prefix reuse: offering a sequence's blocks by hash, and finding those it need not compute."""

from typing import NamedTuple

from ...core.config.engine import KvCacheConfig
from ...core.protocol.media_spans import mix_into
from ...core.utils.hashing import hash_block, salted
from ..types.kv_connector import NO_BLOCK, BlockTables
from ..types.sequence import Sequence
from .blocks.entry import Entry
from .blocks.pool import BlockPool
from .offload.tier import Key
from .offload.tiers import Tiers


class Prefix(NamedTuple):
    """A sequence's first tokens, and those of their blocks that are in the pool."""

    tables: BlockTables
    num_tokens: int


class PrefixCache:
    def __init__(
        self,
        pools: list[BlockPool],
        tiers: Tiers,
        tokens_per_block: int,
        root_hash: bytes,
        config: KvCacheConfig,
    ) -> None:
        self.root_hash = root_hash
        self.is_on = config.enable_block_reuse
        self._takes_parts = self.is_on and config.enable_partial_reuse
        self._pools = pools
        self._tiers = tiers
        self.tokens_per_block = self._size = tokens_per_block
        self._needed = [pool for pool in pools if not pool.may_lag]  # they come first

    def match(self, sequence: Sequence, may_copy: bool) -> Prefix:
        """The longest cached prefix that leaves to compute each token whose output is wanted.

        The tiers have the blocks that it lacks. Or else it may end in part of a block, to copy.
        """
        limit, outputs = len(sequence.token_ids) - 1, sequence.job.prompt_outputs
        if outputs is not None and outputs.next_position < sequence.prompt_len:
            limit = outputs.next_position
        index = self._count_blocks(sequence, limit // self._size if self.is_on else 0)
        prefix = self.look_up(sequence, start := index * self._size)
        end = min(limit, start + self._size - 1)
        if end == start or not self._takes_parts:
            return prefix
        is_whole = all(group >= len(self._needed) for group, _ in self.missing(prefix))
        if may_copy and sequence.job.has_plain_tokens and is_whole:
            parent, rest = self._parent(sequence, index), sequence.token_ids[start:end]
            count, block_hash = self._pools[0].siblings.closest(parent, rest)
            blocks = [pool.find(block_hash) for pool in self._pools]
            is_best = start + count == end or not self._is_in_tiers(sequence, index)
            if count and NO_BLOCK not in blocks[: len(self._needed)] and is_best:
                return self._extended(sequence, start + count, blocks)
        return self.look_up(sequence, end) if self._is_in_tiers(sequence, index) else prefix

    def look_up(self, sequence: Sequence, num_tokens: int) -> Prefix:
        """Whichever full blocks of these tokens the pools have, and the next token can see."""
        num_full, tables = num_tokens // self._size if self.is_on else 0, []
        for pool in self._pools:
            hidden = pool.window.hidden_blocks(num_tokens, self._size)
            table = [NO_BLOCK] * -(-num_tokens // self._size)
            for index in range(num_full):
                if index not in hidden:
                    table[index] = pool.find(self._hash(sequence, index))
            tables.append(table)
        return Prefix(tables, num_tokens)

    def missing(self, prefix: Prefix) -> list[tuple[int, int]]:
        """The group and the index of each block that it needs and the pools lack."""
        places = []
        for group, (pool, table) in enumerate(zip(self._pools, prefix.tables, strict=True)):
            hidden = pool.window.hidden_blocks(prefix.num_tokens, self._size)
            places += [(group, i) for i, b in enumerate(table) if b == NO_BLOCK and i not in hidden]
        return places

    def key_in_tiers(self, sequence: Sequence, group: int, index: int) -> Key | None:
        if not self._tiers or (index + 1) * self._size > len(sequence.token_ids):
            return None
        key = Key(group, self._hash(sequence, index))
        return key if key in self._tiers else None

    def publish(self, sequence: Sequence) -> None:
        """Offer its newly filled blocks."""
        if self.is_on and sequence.num_computed // self._size > sequence.num_published_blocks:
            num_full = self._num_known(sequence) // self._size
            for index in range(sequence.num_published_blocks, num_full):
                self._offer(sequence, index, self._size)
            sequence.num_published_blocks = num_full

    def publish_rest(self, sequence: Sequence) -> None:
        """Offer the part-filled block of a sequence that leaves the batch."""
        job, (index, count) = sequence.job, divmod(self._num_known(sequence), self._size)
        is_beam = job.search is not None and sequence.num_output_tokens  # one leaves at every step
        if is_beam or job.failure:
            return
        if self.is_on and self._pools[-1].may_lag:  # some may have been filled since their turn
            for each in range(index):
                self._offer(sequence, each, self._size, first_group=len(self._needed))
        # Even if another starts with it, or the count of cached blocks would tell that one does.
        if count and self._takes_parts and job.has_plain_tokens:
            self._offer(sequence, index, count)

    def _num_known(self, sequence: Sequence) -> int:
        """A step that outlives its sequence computes a token that is never recorded."""
        return min(sequence.num_computed, len(sequence.token_ids))

    def _offer(self, sequence: Sequence, index: int, count: int, first_group: int = 0) -> None:
        job, start, is_full = sequence.job, index * self._size, count == self._size
        parent, token_ids = self._parent(sequence, index), sequence.token_ids[start : start + count]
        block_hash = self._hash(sequence, index) if is_full else hash_block(parent, token_ids)
        priority = job.retention.at(start)
        entry = Entry(block_hash, parent if index else b"", priority, 0, is_full, job.tenant)
        for group, (pool, table) in enumerate(zip(self._pools, sequence.block_tables, strict=True)):
            if group < first_group or table[index] == NO_BLOCK:
                continue
            lags = pool.may_lag and sequence.num_drafter_computed < start + count
            if lags or (group, index) in job.blocks_with_gaps:
                continue
            is_new = pool.publish(table[index], entry)
            if is_new and group == 0 and self._takes_parts and job.has_plain_tokens:
                pool.siblings.add(block_hash, parent, token_ids)

    def _count_blocks(self, sequence: Sequence, most: int) -> int:
        """The most leading blocks of which all that the next token can see are cached."""
        best, last_missing = 0, dict[BlockPool, int]()
        for index in range(most):
            block_hash = self._hash(sequence, index)
            for group, pool in enumerate(self._needed):
                if pool.find(block_hash) == NO_BLOCK and Key(group, block_hash) not in self._tiers:
                    if index not in pool.window.hidden_blocks(most * self._size, self._size):
                        return best
                    last_missing[pool] = index
            end = (index + 1) * self._size
            if all(i in p.window.hidden_blocks(end, self._size) for p, i in last_missing.items()):
                best = index + 1
        return best

    def _is_in_tiers(self, sequence: Sequence, index: int) -> bool:
        return all(self.key_in_tiers(sequence, g, index) for g in range(len(self._needed)))

    def _extended(self, sequence: Sequence, num_tokens: int, last_blocks: list[int]) -> Prefix:
        prefix = self.look_up(sequence, num_tokens)
        for table, block in zip(prefix.tables, last_blocks, strict=True):
            table[-1] = block
        return prefix

    def _parent(self, sequence: Sequence, index: int) -> bytes:
        if index:
            return self._hash(sequence, index - 1)
        return salted(self.root_hash, sequence.job.cache_salt, sequence.job.adapter_digest)

    def _hash(self, sequence: Sequence, index: int) -> bytes:
        job, hashes, size = sequence.job, sequence.block_hashes, self._size
        for start in range(len(hashes) * size, (index + 1) * size, size):
            parent = hashes[-1] if hashes else self._parent(sequence, 0)
            positions = job.position_ids_of(start, start + size) if job.position_ids else ()
            token_ids = sequence.token_ids[start : start + size]
            if job.brings_embeddings and job.embeddings:
                parent = job.embeddings.mix_into(parent, token_ids)
            if job.media:
                parent = mix_into(parent, job.media.spans, start, start + size)
            hashes.append(hash_block(parent, token_ids, positions))
        return hashes[index]
