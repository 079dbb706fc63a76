"""Prompts whose content can be renewed, so that no run finds another's in the server's cache."""

import hashlib
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

from splitserve.v1.inference_pb2 import Request

Messages = list[dict[str, Any]]
Prompt = list[int] | str | Messages

# Ids 30 to 93 are single ASCII characters in most vocabularies, and exist in the smallest.
_TOKEN_IDS = bytes(30 + byte % 64 for byte in range(256))
# With a space before it, each is one token in the usual tokenizers.
_WORDS = """
    the of and to in is it that for on with as at by from or an be this not are was but all can
    one had her his they we you out up so if no my do go new old day way man time year work life
    hand part world house water night point home word book city road light line name
    """.split()  # noqa: SIM905
_TAG_LENGTH = 4  # 64 ** 4 tags


class Segment(NamedTuple):
    """A run of synthetic tokens. Segments with the same key share a prefix."""

    key: str
    length: int


@dataclass(frozen=True)
class SyntheticPrompt:
    segments: tuple[Segment, ...]

    @property
    def num_tokens(self) -> int:
        return sum(segment.length for segment in self.segments)

    def render(self, content_seed: int, as_text: bool) -> Prompt:
        noise = b"".join(
            hashlib.shake_128(f"{content_seed}/{key}".encode()).digest(length)
            for key, length in self.segments
        )
        if as_text:
            return " ".join(_WORDS[byte % len(_WORDS)] for byte in noise)
        return list(noise.translate(_TOKEN_IDS))

    def clipped(self, num_tokens: int) -> "SyntheticPrompt":
        """Keeps the first tokens, since those are the prefix that it shares with others."""
        kept = []
        for key, length in self.segments:
            if num_tokens > 0:
                kept.append(Segment(key, min(length, num_tokens)))
            num_tokens -= length
        return SyntheticPrompt(tuple(kept))


@dataclass(frozen=True)
class UserPrompt:
    """A prompt from a user's file. A short tag, the same throughout a run, is put before it."""

    content: Prompt
    lap: int = 0  # how often it was sent before. Each lap has its own tag.
    num_tokens = None  # only the server can count them

    def render(self, content_seed: int, as_text: bool) -> Prompt:
        content: Any = self.content
        tag = SyntheticPrompt((Segment(f"tag {self.lap}", _TAG_LENGTH),))
        if isinstance(content[0], int):
            return tag.render(content_seed, as_text=False) + content
        words = tag.render(content_seed, as_text=True)
        if isinstance(content, str):
            return f"{words}\n{content}"
        first, *rest = content
        return [first | {"content": f"{words}\n{first['content']}"}, *rest]


@dataclass(frozen=True)
class RecordedPrompt:
    """A dumped request's prompt. Each run keeps its tokens, and renews its `cache_salt`."""

    token_ids: list[int]
    cache_scope: str  # the same for requests that had the same salt
    settings: Request

    @property
    def num_tokens(self) -> int:
        return len(self.token_ids)

    def render(self, content_seed: int, as_text: bool) -> Prompt:
        return self.token_ids

    def clipped(self, num_tokens: int) -> Self:
        return replace(self, token_ids=self.token_ids[:num_tokens])
