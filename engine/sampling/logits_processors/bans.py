"""Logits processors that rule tokens out."""

import copy
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

from splitserve.v1.inference_pb2 import ModelInfo, Request

from ....core.utils.hashing import TOKEN_BYTES, pack_tokens
from ....core.utils.stop_words import Word
from ...types.logits_processor import LogitsProcessor
from ...types.logits_update import LogitsUpdate
from ...types.request import EngineRequest


@dataclass
class MinTokens(LogitsProcessor):
    min_len: int  # prompt included
    ending_ids: frozenset[int]

    def process(self, token_ids: list[int], update: LogitsUpdate) -> None:
        if len(token_ids) < self.min_len:
            update.ban(self.ending_ids)


@dataclass
class Suppressed(LogitsProcessor):
    """The model's own bans, from its generation_config.json."""

    prompt_len: int
    always: list[int]
    at_first: list[int]

    def process(self, token_ids: list[int], update: LogitsUpdate) -> None:
        update.ban(self.always)
        if len(token_ids) == self.prompt_len:
            update.ban(self.at_first)


class BadWords(LogitsProcessor):
    def __init__(self, words: Iterable[Word]) -> None:
        self._endings: dict[bytes, bytes] = {}
        for word in map(pack_tokens, words):
            opening = word[:-TOKEN_BYTES]
            self._endings[opening] = self._endings.get(opening, b"") + word[-TOKEN_BYTES:]
        self._sizes = sorted({len(opening) for opening in self._endings})

    def process(self, token_ids: list[int], update: LogitsUpdate) -> None:
        tail = _ending_at(token_ids, len(token_ids), self._sizes[-1] // TOKEN_BYTES)
        openings = (tail[len(tail) - size :] for size in self._sizes if size <= len(tail))
        update.ban_packed(b"".join(self._endings.get(opening, b"") for opening in openings))


class NoRepeatNgrams(LogitsProcessor):
    """It keeps the tokens that have followed each run. Forks share those of the prompt."""

    def __init__(self, size: int, prompt: list[int]) -> None:
        self._length = size - 1
        self._in_prompt: dict[bytes, bytearray] = {}
        self._in_output: dict[bytes, bytes] = {}
        packed, size_bytes = pack_tokens(prompt), size * TOKEN_BYTES
        starts = range(0, len(packed) - size_bytes + 1, TOKEN_BYTES)
        for ngram in {packed[start : start + size_bytes] for start in starts}:
            followers = self._in_prompt.setdefault(ngram[:-TOKEN_BYTES], bytearray())
            followers += ngram[-TOKEN_BYTES:]

    def observe(self, token_ids: list[int], index: int) -> None:
        if index >= self._length:
            opening = _ending_at(token_ids, index, self._length)
            self._in_output[opening] = self._in_output.get(opening, b"") + pack_tokens(
                [token_ids[index]]
            )

    def process(self, token_ids: list[int], update: LogitsUpdate) -> None:
        opening = _ending_at(token_ids, len(token_ids), self._length)
        update.ban_packed(self._in_output.get(opening, b"") + self._in_prompt.get(opening, b""))

    def fork(self) -> Self:
        fork = copy.copy(self)
        fork._in_output = dict(self._in_output)
        return fork


def _ending_at(token_ids: list[int], end: int, length: int) -> bytes:
    return pack_tokens(token_ids[max(0, end - length) : end])


def from_request(
    request: Request, parsed: EngineRequest, model: ModelInfo
) -> Iterator[LogitsProcessor]:
    if parsed.min_tokens:
        single = {word.token_ids[0] for word in request.stop_words if len(word.token_ids) == 1}
        yield MinTokens(len(parsed.prompt) + parsed.min_tokens, parsed.end_ids | single)
    if request.bad_words:
        yield BadWords(tuple(word.token_ids) for word in request.bad_words)
    if size := request.sampling_config.no_repeat_ngram_size:
        yield NoRepeatNgrams(size, parsed.prompt)
    if model.suppressed_ids:
        yield Suppressed(len(parsed.prompt), list(model.suppressed_ids), [])
    if parsed.media and any(ids := (model.media.suppressed_ids, model.media.suppressed_first_ids)):
        yield Suppressed(len(parsed.prompt), *map(list, ids))
