"""Finding the block that starts most like a run of tokens, among those with the same parent."""

import itertools

from sortedcontainers import SortedList

from ....core.utils.hashing import TOKEN_BYTES, pack_tokens


class Siblings:
    """Sorted by parent and tokens, so the best match is a neighbour."""

    def __init__(self) -> None:
        self._contents = SortedList()  # of (the parent's hash and the tokens, the block's hash)
        self._content_of: dict[bytes, bytes] = {}

    def add(self, block_hash: bytes, parent: bytes, token_ids: list[int]) -> None:
        self._content_of[block_hash] = content = parent + pack_tokens(token_ids)
        self._contents.add((content, block_hash))

    def discard(self, block_hash: bytes) -> None:
        if content := self._content_of.pop(block_hash, None):
            self._contents.remove((content, block_hash))

    def closest(self, parent: bytes, token_ids: list[int]) -> tuple[int, bytes]:
        """How many leading tokens it has in common, and its hash."""
        wanted = parent + pack_tokens(token_ids)
        place, best = self._contents.bisect_left((wanted,)), (0, b"")
        for content, block_hash in self._contents.islice(max(0, place - 1), place + 1):
            if content.startswith(parent):
                pairs = zip(content[len(parent) :], wanted[len(parent) :], strict=False)
                num_bytes = sum(1 for _ in itertools.takewhile(lambda p: p[0] == p[1], pairs))
                best = max(best, (num_bytes // TOKEN_BYTES, block_hash))
        return best
