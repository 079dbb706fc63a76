"""Keeping text that only spells a marker, such as `<|end|>`, from acting as one.

`BREAK` goes before the last character of each, so that neither a tokenizer nor a parser finds it.
It is taken out again afterwards.
"""

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import Any

BREAK = "\ufdd2"  # a noncharacter, which Unicode sets aside for such uses


def without_breaks(text: str) -> str:
    return text.replace(BREAK, "")


class Markers:
    def __init__(self, texts: Iterable[str]) -> None:
        self.texts = sorted({text for text in texts if len(text) > 1 and not text.isspace()})
        self.max_length = max(map(len, self.texts), default=0)
        self.pattern = re.compile(_all_but_last(self.texts) if self.texts else "(?!)")
        """Matches a marker up to its last character."""

    def broken(self, value: Any) -> Any:
        """A JSON value, with the markers in all of its strings broken."""
        match value:
            case str():
                return self.pattern.sub(_with_break, value)
            case list():
                return [self.broken(item) for item in value]
            case dict():
                return {self.broken(key): self.broken(item) for key, item in value.items()}
        return value

    def spellings(self, stop: str) -> Iterator[str]:
        """The forms that a stop string has in broken text. It may begin inside a marker."""
        yield stop
        yield (broken := self.broken(stop))
        for length in range(2, min(len(stop) + 1, self.max_length)):
            if any(text.endswith(stop[:length]) for text in self.texts):
                yield broken[: length - 1] + BREAK + broken[length - 1 :]


class MarkerBreaker:
    """Breaks the markers that a model spells with ordinary tokens. It holds no text back."""

    def __init__(self, markers: Markers) -> None:
        self._pattern, self._length = markers.pattern, markers.max_length
        self._tail = ""

    def add(self, text: str, is_marker: bool) -> str:
        if is_marker:
            self._tail = ""
            return text
        start, whole = len(self._tail), self._tail + text
        self._tail = whole[-self._length :]
        if not self._pattern.search(whole):
            return text
        ends = [match.end() for match in self._pattern.finditer(whole) if match.end() >= start]
        return BREAK.join(whole[a:b] for a, b in itertools.pairwise([start, *ends, None]))


def _with_break(match: re.Match[str]) -> str:
    """A replacement template would be looked up for every string, which takes most of the time."""
    return match[0] + BREAK


def _all_but_last(texts: list[str]) -> str:
    """A pattern in the shape of a trie, since a tokenizer may have thousands of markers."""
    branches = []
    for first, group in itertools.groupby(texts, lambda text: text[0]):
        rests, letter = [text[1:] for text in group], re.escape(first)
        branches.append(letter + _all_but_last(rests) if rests[0] else f"(?={letter})")
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
