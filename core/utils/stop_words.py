"""Runs of tokens that end an output."""

import bisect
from array import array
from collections.abc import Iterable, Sequence
from typing import AnyStr

from .hashing import TOKEN_BYTES, pack_tokens

Word = tuple[int, ...]


def first_partial_match(words: Sequence[AnyStr], text: AnyStr, step: int = 1) -> int:
    """The first place from which one of the sorted `words` continues `text`, or else its end."""
    for start in range(0, len(text), step):
        # If any word starts with the rest, the next in sorted order does.
        after = bisect.bisect_right(words, rest := text[start:])
        if after < len(words) and words[after][: len(rest)] == rest:
            return start
    return len(text)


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
        return first_partial_match(self.words, pack_tokens(token_ids), TOKEN_BYTES) // TOKEN_BYTES
