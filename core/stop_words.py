"""Runs of tokens that end an output."""

from collections.abc import Iterable

Word = tuple[int, ...]


class StopWords:
    def __init__(self, words: Iterable[Iterable[int]] = ()) -> None:
        self._by_last_token: dict[int, list[Word]] = {}
        for word in sorted(map(tuple, words), key=len, reverse=True):
            self._by_last_token.setdefault(word[-1], []).append(word)
        self.words = [word for group in self._by_last_token.values() for word in group]
        self._openings = {word[:length] for word in self.words for length in range(1, len(word))}

    def match(self, token_ids: list[int], num_output_tokens: int) -> Word:
        """The longest word that the output ends with, or (). None starts in the prompt."""
        for word in self._by_last_token.get(token_ids[-1], ()):
            if len(word) <= num_output_tokens and tuple(token_ids[-len(word) :]) == word:
                return word
        return ()

    def num_settled(self, token_ids: list[int]) -> int:
        """How many of these tokens can be no part of a word that later ones complete."""
        starts = range(len(token_ids))
        return next((i for i in starts if tuple(token_ids[i:]) in self._openings), len(token_ids))
