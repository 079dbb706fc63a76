"""Runs of tokens that end an output."""

import bisect
from array import array
from collections.abc import Iterable

from .hashing import TOKEN_BYTES, pack_tokens

Word = tuple[int, ...]


class StopWords:
    """Immutable, so that all of a request's sequences can share one."""

    def __init__(self, words: Iterable[Iterable[int]] = ()) -> None:
        self.words = tuple(sorted(map(pack_tokens, words)))
        self._max_tokens = max(map(len, self.words), default=0) // TOKEN_BYTES
        self._last_ids = {array("i", word)[-1] for word in self.words}

    def match(self, token_ids: list[int], num_output_tokens: int) -> Word:
        """The longest word that the output ends with, or (). A word cannot start in the prompt."""
        if token_ids[-1] not in self._last_ids:
            return ()
        tail = pack_tokens(token_ids[len(token_ids) - min(num_output_tokens, self._max_tokens) :])
        if not tail.endswith(self.words):
            return ()
        return tuple(array("i", max(filter(tail.endswith, self.words), key=len)))

    def num_settled(self, token_ids: list[int]) -> int:
        """How many leading tokens cannot be part of a word that later tokens complete."""
        packed = pack_tokens(token_ids)
        for count in range(len(token_ids)):
            rest = packed[count * TOKEN_BYTES :]
            after = bisect.bisect_right(self.words, rest)  # the first that could extend it
            if after < len(self.words) and self.words[after].startswith(rest):
                return count
        return len(token_ids)
