"""Prefix caching: publishing a sequence's blocks by hash, and finding those it need not compute."""

import functools
from typing import NamedTuple

from ...core.config.engine import KvCacheConfig
from ...core.protocol.media_spans import mix_into
from ...core.utils.hashing import hash_block, salted, snapshot_hash
from ..types.kv_connector import NO_BLOCK, BlockTables
from ..types.sequence import Sequence
from .blocks.entry import Entry
from .group_managers import GroupManager
from .offload.tier import Key
from .offload.tiers import Tiers


class Prefix(NamedTuple):
    """A sequence's first tokens, and those of their blocks that are in the pool."""

    tables: BlockTables
    num_tokens: int


class PrefixCache:
    """Hashes are chained at the first group's block size. A block has the hash at its end."""

    def __init__(
        self, groups: list[GroupManager], tiers: Tiers, root_hash: bytes, config: KvCacheConfig
    ) -> None:
        self.root_hash = root_hash
        self.is_on = config.enable_block_reuse
        self._groups = groups
        self._tiers = tiers
        self.tokens_per_block = self._size = groups[0].tokens_per_block
        self._num_required = sum(not group.may_lag for group in groups)  # those come first
        is_uniform = all(group.tokens_per_block == self._size for group in groups)
        self._reuses_parts = self.is_on and config.enable_partial_reuse and is_uniform

    def match(self, sequence: Sequence, may_copy: bool) -> Prefix:
        """The longest cached prefix that leaves to compute each token whose output is wanted.

        The tiers have the blocks that it lacks. Or else it may end in part of a block, to copy.
        """
        limit = len(sequence.token_ids) - 1
        if sequence.state.next_prompt_output < sequence.prompt_len:
            limit = sequence.state.next_prompt_output
        start = self._longest_hit(sequence, limit if self.is_on else 0, self._num_required)
        prefix, end = self.look_up(sequence, start), min(limit, start + self._size - 1)
        if end == start or not self._reuses_parts:
            return prefix
        required = range(self._num_required)
        is_in_tiers = all(self._in_tiers(sequence, group, start + self._size) for group in required)
        is_whole = all(group not in required for group, _ in self.missing(prefix))
        if may_copy and sequence.request.has_plain_tokens and is_whole:
            parent, rest = self._hash_at(sequence, start), sequence.token_ids[start:end]
            count, block_hash = self._groups[0].pool.siblings.closest(parent, rest)
            blocks = [group.pool.find(block_hash) for group in self._groups]
            is_best = start + count == end or not is_in_tiers
            if count and NO_BLOCK not in blocks[: self._num_required] and is_best:
                prefix = self.look_up(sequence, start + count)
                for table, block in zip(prefix.tables, blocks, strict=True):
                    table[-1] = block
                return prefix
        return self.look_up(sequence, end) if is_in_tiers else prefix

    def look_up(self, sequence: Sequence, num_tokens: int) -> Prefix:
        """Whichever full blocks of these tokens the pools have, and the next token can see."""
        tables = []
        for group, manager in enumerate(self._groups):
            hidden = manager.hidden_blocks(num_tokens)
            table = [NO_BLOCK] * manager.blocks_for(num_tokens)
            for index, end in enumerate(manager.reusable_ends(num_tokens) if self.is_on else ()):
                if index not in hidden:
                    table[index] = self.find(sequence, group, end)
            tables.append(table)
        return Prefix(tables, num_tokens)

    def find(self, sequence: Sequence, group: int, end: int) -> int:
        """The pool's block that ends after so many of its tokens, or `NO_BLOCK`."""
        return self._groups[group].pool.find(self._name(sequence, group, end))

    def longest_kv_hit(self, sequence: Sequence) -> int:
        """How many tokens would hit if there were a snapshot of the recurrent state there."""
        num_groups = sum(not (each.may_lag or each.is_recurrent) for each in self._groups)
        limit = len(sequence.token_ids) - 1 if self.is_on else 0
        return self._longest_hit(sequence, limit, num_groups)

    def missing(self, prefix: Prefix) -> list[tuple[int, int]]:
        """The group and the index of each block that it needs and the pools lack."""
        return [
            (group, index)
            for group, table in enumerate(prefix.tables)
            for index in self._groups[group].blocks_to_load(table, prefix.num_tokens)
        ]

    def key_in_tiers(
        self, sequence: Sequence, group: int, index: int, num_tokens: int
    ) -> Key | None:
        """Of a block that is to hold some of its first `num_tokens`, if a tier has that."""
        manager = self._groups[group]
        ends = manager.reusable_ends(
            num_tokens if manager.is_recurrent else len(sequence.token_ids)
        )
        return self._in_tiers(sequence, group, ends[index]) if index < len(ends) else None

    def publish(self, sequence: Sequence) -> None:
        """Cache its newly filled blocks."""
        if self.is_on and sequence.num_computed >= sequence.num_published + self._size:
            end = self._num_known(sequence) // self._size * self._size
            for group in range(len(self._groups)):
                self._publish_full(sequence, group, sequence.num_published, end)
            sequence.num_published = end

    def publish_rest(self, sequence: Sequence) -> None:
        """Cache the part-filled block of a sequence that leaves the batch."""
        request, end = sequence.request, self._num_known(sequence)
        is_beam = request.beams and sequence.num_output_tokens  # one leaves at every step
        if is_beam or sequence.state.failure or not self.is_on:
            return
        for group in range(self._num_required, len(self._groups)):  # they may have caught up
            self._publish_full(sequence, group, 0, end)
        # Even if another starts with it, or the count of cached blocks would reveal that one does.
        if end % self._size and self._reuses_parts and request.has_plain_tokens:
            for group in range(len(self._groups)):
                self._publish(sequence, group, end - end % self._size, end)

    def publish_snapshot(self, sequence: Sequence, group: int, block: int, end: int) -> None:
        """Cache a recurrent state. Events show it as a child of the block at whose end it is."""
        parent, request = self._hash_at(sequence, end), sequence.request
        priority = request.retention.at(end - self._size)
        entry = Entry(snapshot_hash(parent), parent, priority, tenant=request.tenant)
        self._groups[group].pool.publish(block, entry)

    def _in_tiers(self, sequence: Sequence, group: int, end: int) -> Key | None:
        if not self._tiers or end > len(sequence.token_ids):
            return None
        key = Key(group, self._name(sequence, group, end))
        return key if key in self._tiers else None

    def _num_known(self, sequence: Sequence) -> int:
        """A step that outlives its sequence computes a token that is never recorded."""
        return min(sequence.num_computed, len(sequence.token_ids))

    def _publish_full(self, sequence: Sequence, group: int, start: int, end: int) -> None:
        size = self._groups[group].tokens_per_block
        for index in range(start // size, end // size):
            self._publish(sequence, group, index * size, (index + 1) * size)

    def _publish(self, sequence: Sequence, group: int, start: int, end: int) -> None:
        manager, request = self._groups[group], sequence.request
        index, is_full = start // manager.tokens_per_block, end - start == manager.tokens_per_block
        block = sequence.block_tables[group][index]
        lags = manager.may_lag and sequence.num_draft_computed < end
        if block == NO_BLOCK or lags or (group, index) in sequence.state.blocks_with_gaps:
            return
        parent, token_ids = self._hash_at(sequence, start), sequence.token_ids[start:end]
        block_hash = self._hash_at(sequence, end) if is_full else hash_block(parent, token_ids)
        priority = request.retention.at(start)
        entry = Entry(block_hash, parent if start else b"", priority, 0, is_full, request.tenant)
        is_new = manager.pool.publish(block, entry)
        if is_new and group == 0 and self._reuses_parts and request.has_plain_tokens:
            manager.pool.siblings.add(block_hash, parent, token_ids)

    def _longest_hit(self, sequence: Sequence, num_tokens: int, num_groups: int) -> int:
        """A window that hits at one length may miss at a shorter one, so groups are asked again."""

        def is_cached(group: int, end: int) -> bool:
            block_hash = self._name(sequence, group, end)
            is_in_pool = self._groups[group].pool.find(block_hash) != NO_BLOCK
            return is_in_pool or Key(group, block_hash) in self._tiers

        group = num_agreed = 0
        while num_agreed < num_groups:
            hit = self._groups[group].longest_hit(functools.partial(is_cached, group), num_tokens)
            num_agreed = num_agreed + 1 if hit == num_tokens else 1
            group, num_tokens = (group + 1) % num_groups, hit
        return num_tokens

    def _name(self, sequence: Sequence, group: int, end: int) -> bytes:
        block_hash = self._hash_at(sequence, end)
        return snapshot_hash(block_hash) if self._groups[group].is_recurrent else block_hash

    def _hash_at(self, sequence: Sequence, end: int) -> bytes:
        """Of its first `end` tokens, which are a whole number of blocks."""
        hashes, size = sequence.block_hashes, self._size
        if 0 < end <= len(hashes) * size:
            return hashes[end // size - 1]
        request, adapter = sequence.request, sequence.request.adapter
        if end == 0:
            return salted(self.root_hash, request.cache_salt, adapter.digest)
        for start in range(len(hashes) * size, end, size):
            parent = hashes[-1] if hashes else self._hash_at(sequence, 0)
            positions = request.position_ids_of(start, start + size) if request.position_ids else ()
            token_ids = sequence.token_ids[start : start + size]
            if adapter.has_inline_embeddings and adapter.embeddings:
                parent = adapter.embeddings.mix_into(parent, token_ids)
            if request.media:
                parent = mix_into(parent, request.media.spans, start, start + size)
            hashes.append(hash_block(parent, token_ids, positions))
        return hashes[-1]
