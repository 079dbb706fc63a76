"""Which blocks a step reads recurrent states from and writes them to, and which become snapshots.

A state is valid after exactly one token, and a step cannot be taken back. So a running sequence has
a block of its own, which its steps write over. It moves to another block only to leave a state
intact: one that it shares, a snapshot, or one from which a failed step may have to start again.
Each drafted token gets a block too, and the sequence goes on in that of the last accepted one.

Only its own block is promised to a sequence. A snapshot or a draft is left out if there is no room.
"""

from ..types.kv_connector import NO_BLOCK
from ..types.retention import Priority
from ..types.scheduler_output import Chunk, ChunkStates
from ..types.sequence import Sequence
from .group_managers import GroupManager
from .offload.tiers import Tiers
from .prefix_cache import PrefixCache

NUM_SPARE = 1
"""Blocks that are kept free, so that a sequence that must move to go on always can."""

PROMPT_SNAPSHOTS = 3
"""The most that `plan_snapshots` asks for."""

_PROMPT_TAIL = 16  # tokens that prompt the reply, which a chat's next turn may render otherwise
_OUTPUT_INTERVAL = 128  # tokens between the snapshots of an output
_OUTPUT_SNAPSHOTS = 2  # the latest ones are kept, since the next turn may differ near the end


class RecurrentStates:
    def __init__(
        self, group: int, manager: GroupManager, tiers: Tiers, prefix_cache: PrefixCache
    ) -> None:
        self.group, self.pool = group, manager.pool
        self._tiers = tiers
        self._prefix_cache = prefix_cache
        self._block_size = size = prefix_cache.tokens_per_block
        self._interval = -(-_OUTPUT_INTERVAL // size) * size

    @property
    def num_available(self) -> int:
        return self.pool.num_available - NUM_SPARE

    def plan_snapshots(self, sequence: Sequence, num_cached: int) -> None:
        """Choose the lengths at which to cache its state, besides those in its output."""
        start = num_cached  # a state that came from a tier or a pull is not in the pool's cache yet
        shared = self._prefix_cache.longest_kv_hit(sequence)  # others had this prefix, so more may
        near_end = (sequence.prompt_len - _PROMPT_TAIL) // self._block_size * self._block_size
        sequence.snapshots = start, shared, near_end

    def may_step(self, sequence: Sequence) -> bool:
        """After a failed step it writes over no state, and so needs a block for each step."""
        if sequence.state.has_failed_step and sequence.next_state == NO_BLOCK:
            sequence.next_state = self._take(num_to_leave=0)
            return sequence.next_state != NO_BLOCK
        return True

    def reserve_drafts(self, sequence: Sequence, count: int) -> int:
        """Returns for how many there is room. Its next chunk must have that many."""
        blocks = sequence.draft_states
        while len(blocks) < count and (block := self._take()) != NO_BLOCK:
            blocks.append(block)
        return len(blocks)

    def begin(self, sequence: Sequence, chunk: Chunk) -> None:
        """Give the chunk its blocks, which it holds until `finish` or `release`."""
        table, size = sequence.block_tables[self.group], self._block_size
        start, end = chunk.position, chunk.position + len(chunk.token_ids) - chunk.num_drafted
        source = table[0] if start else NO_BLOCK
        self.pool.hold([source])
        if sequence.next_state == NO_BLOCK and self._lacks_snapshot(sequence, start):
            sequence.next_state = self._take()
        if sequence.next_state != NO_BLOCK:
            self.pool.release(table)
            table[0], sequence.next_state = sequence.next_state, NO_BLOCK
        self.pool.hold(table)
        destinations = dict(enumerate([table[0], *sequence.draft_states], end))
        sequence.draft_states = []
        for length in range(start - start % size + size, end, size):
            if self._lacks_snapshot(sequence, length) and (block := self._take()) != NO_BLOCK:
                destinations[length] = block
        chunk.states = ChunkStates(source, destinations, sequence.state.has_failed_step)

    def finish(self, sequence: Sequence, chunk: Chunk) -> None:
        """Call it once `num_computed` counts the chunk, and any draft tokens that were accepted."""
        assert chunk.states is not None
        source, destinations, _ = chunk.states
        if chunk.num_drafted and sequence.num_computed in destinations:
            table = sequence.block_tables[self.group]
            self.pool.release(table)
            table[0] = destinations[sequence.num_computed]
            self.pool.hold(table)
        # A source that was written over has the length of a destination, and not its old one.
        lengths = {source: chunk.position} | {block: n for n, block in destinations.items()}
        for block, length in lengths.items():
            if length < sequence.num_computed and self._wants_snapshot(sequence, length):
                self._publish(sequence, block, length)
        self.release(chunk)

    def release(self, chunk: Chunk) -> None:
        assert chunk.states is not None
        self.pool.release([chunk.states.source, *chunk.states.destinations.values()])

    def free(self, sequence: Sequence) -> None:
        self.pool.release([sequence.next_state])
        sequence.next_state = NO_BLOCK

    def _wants_snapshot(self, sequence: Sequence, length: int) -> bool:
        """In an output the first is at the end of the prompt's last block, soon after a pull."""
        if length % self._block_size or not length or not self._prefix_cache.is_on:
            return False
        if length in sequence.snapshots:
            return True
        since_prompt = length - sequence.prompt_len
        is_recent = len(sequence.token_ids) - length < _OUTPUT_SNAPSHOTS * self._interval
        is_due = since_prompt >= 0 and since_prompt % self._interval < self._block_size
        return is_due and is_recent and not sequence.request.beams

    def _lacks_snapshot(self, sequence: Sequence, length: int) -> bool:
        return self._wants_snapshot(sequence, length) and self._find(sequence, length) == NO_BLOCK

    def _publish(self, sequence: Sequence, block: int, length: int) -> None:
        if sequence.state.failure:  # its state may be garbage
            return
        self._prefix_cache.publish_snapshot(sequence, self.group, block, length)
        outdated = length - _OUTPUT_SNAPSHOTS * self._interval
        if outdated >= sequence.prompt_len:
            self.pool.set_priority(self._find(sequence, outdated), Priority(0))

    def _find(self, sequence: Sequence, length: int) -> int:
        return self._prefix_cache.find(sequence, self.group, length)

    def _take(self, num_to_leave: int = NUM_SPARE) -> int:
        """A block, or `NO_BLOCK`. The tiers also start to save the one that goes next."""
        pool, save = self.pool, self._tiers.save
        if pool.num_available <= num_to_leave:
            return NO_BLOCK
        is_saved = save(self.group, pool, 2) or save(self.group, pool, 1)
        return pool.allocate() if is_saved else NO_BLOCK
