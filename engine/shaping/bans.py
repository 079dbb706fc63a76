"""Shapers that rule tokens out."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self

from ...core.stop_words import Word
from .edits import Edits
from .shaper import Shaper


@dataclass
class MinTokens(Shaper):
    min_len: int  # prompt included
    ending_ids: frozenset[int]

    def edit(self, token_ids: list[int], edits: Edits) -> None:
        if len(token_ids) < self.min_len:
            edits.ban(self.ending_ids)


@dataclass
class Suppressed(Shaper):
    """The model's own bans, from its generation_config.json."""

    prompt_len: int
    always: list[int]
    at_first: list[int]

    def edit(self, token_ids: list[int], edits: Edits) -> None:
        edits.ban(self.always)
        if len(token_ids) == self.prompt_len:
            edits.ban(self.at_first)


class BadWords(Shaper):
    def __init__(self, words: Iterable[Word]) -> None:
        self._endings: dict[Word, list[int]] = {}
        for word in words:
            self._endings.setdefault(word[:-1], []).append(word[-1])
        self._lengths = {len(opening) for opening in self._endings}

    def edit(self, token_ids: list[int], edits: Edits) -> None:
        for length in self._lengths:
            edits.ban(self._endings.get(_ending_at(token_ids, len(token_ids), length), ()))


class NoRepeatNgrams(Shaper):
    def __init__(self, size: int, prompt: list[int]) -> None:
        self._length = size - 1
        self._followers: dict[Word, Word] = {}  # tuples, so that forks can share them
        for index in range(len(prompt)):
            self.observe(prompt, index)

    def observe(self, token_ids: list[int], index: int) -> None:
        if index >= self._length:
            opening = _ending_at(token_ids, index, self._length)
            if token_ids[index] not in (followers := self._followers.get(opening, ())):
                self._followers[opening] = (*followers, token_ids[index])

    def edit(self, token_ids: list[int], edits: Edits) -> None:
        edits.ban(self._followers.get(_ending_at(token_ids, len(token_ids), self._length), ()))

    def fork(self) -> Self:
        fork = copy.copy(self)
        fork._followers = dict(self._followers)
        return fork


def _ending_at(token_ids: list[int], end: int, length: int) -> Word:
    return tuple(token_ids[max(0, end - length) : end])
