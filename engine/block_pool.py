"""Who holds each block of one cache group, and which blocks can be found by hash."""

from collections import Counter, OrderedDict
from collections.abc import Sequence

from splitserve.v1.worker_pb2 import BlockCounts


class BlockPool:
    def __init__(self, num_blocks: int) -> None:
        self._num_holders = [0] * num_blocks
        self._num_leases: Counter[int] = Counter()
        self._hash_of: dict[int, bytes] = {}
        self._block_of: dict[bytes, int] = {}
        # Blocks that nobody holds, in the order that they are given out: the empty ones, and
        # then the cached ones from the least recently used.
        self._unheld: OrderedDict[int, None] = OrderedDict.fromkeys(range(num_blocks))
        self._num_empty = num_blocks

    @property
    def num_available(self) -> int:
        return len(self._unheld)

    def num_holders(self, block: int) -> int:
        return self._num_holders[block]

    def find(self, block_hash: bytes) -> int | None:
        return self._block_of.get(block_hash)

    def allocate(self) -> int:
        block, _ = self._unheld.popitem(last=False)
        if block in self._hash_of:
            del self._block_of[self._hash_of.pop(block)]
        else:
            self._num_empty -= 1
        self._num_holders[block] = 1
        return block

    def hold(self, blocks: Sequence[int]) -> None:
        """Share blocks that are held or cached."""
        for block in blocks:
            self._unheld.pop(block, None)
            self._num_holders[block] += 1

    def release(self, blocks: Sequence[int]) -> None:
        # Backwards, so that a prefix outlives the blocks that are useless without it.
        for block in reversed(blocks):
            assert self._num_holders[block] > 0, f"block {block} was released twice"
            self._num_holders[block] -= 1
            if self._num_holders[block] == 0:
                self._unheld[block] = None
                if block not in self._hash_of:
                    self._unheld.move_to_end(block, last=False)
                    self._num_empty += 1

    def publish(self, block: int, block_hash: bytes) -> None:
        """Offer a held, fully written block for reuse, unless one like it is on offer."""
        if block_hash not in self._block_of:
            self._block_of[block_hash] = block
            self._hash_of[block] = block_hash

    def lease(self, blocks: Sequence[int]) -> None:
        self.hold(blocks)
        self._num_leases.update(blocks)

    def end_lease(self, blocks: Sequence[int]) -> None:
        self._num_leases -= Counter(blocks)
        self.release(blocks)

    def counts(self) -> BlockCounts:
        total, leased = len(self._num_holders), len(self._num_leases)
        return BlockCounts(
            total=total,
            free=self._num_empty,
            cached=len(self._unheld) - self._num_empty,
            in_use=total - len(self._unheld) - leased,
            leased=leased,
        )
