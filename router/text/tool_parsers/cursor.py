"""A cursor over text that is still arriving. A `Reading` is a generator that yields to wait."""

import functools
import re
from collections.abc import Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]

SPACE = re.compile(r"\s*")
WORD = re.compile(r"[\w.-]*")
_MAX_REPEATS = 8  # or a long run would be read again from each of its tags


class MalformedError(Exception):
    """The text read since the last call is not a valid tool call."""


class Cursor:
    """Results do not depend on how the text was chunked, and old text is not scanned again."""

    def __init__(self) -> None:
        self.text = ""  # a window, with all that is left once `wait_for_end` has returned
        self.at = 0
        self.has_ended = False
        self.is_cut = False
        """Whether it ended before the model had finished."""
        self._new: list[str] = []
        self._taken: list[str] = []
        self._before_window = ""

    @property
    def previous(self) -> str:
        """The last character that was consumed, if any."""
        return self.text[self.at - 1] if self.at else self._before_window

    def follow(self, character: str) -> None:
        """Say that the text goes on from an earlier one, which ends in this character."""
        self._before_window = character

    def add(self, text: str) -> None:
        if text:
            self._new.append(text)

    def end(self, is_cut: bool) -> None:
        self.has_ended, self.is_cut = True, is_cut

    def release(self) -> str:
        """The text consumed since the last release."""
        taken, self._taken = self._taken, []
        return "".join(taken)

    def advance(self, count: int) -> str:
        self._taken.append(piece := self.text[self.at : self.at + count])
        self.at += len(piece)
        return piece

    def mark(self) -> int:
        return len(self._taken)

    def since(self, mark: int) -> str:
        return "".join(self._taken[mark:])

    def back_to(self, mark: int) -> None:
        again = self.since(mark)
        del self._taken[mark:]
        if len(again) <= self.at:
            self.at -= len(again)
        else:
            self.text, self.at = again + self.text[self.at :], 0

    def peek(self, reading: Reading[T]) -> Reading[T]:
        mark = self.mark()
        found = yield from reading
        self.back_to(mark)
        return found

    def characters(self, count: int) -> Reading[str]:
        """Consume `count` characters, or fewer at the end."""
        while len(self.text) - self.at < count and (yield from self.more()):
            pass
        return self.advance(count)

    def take(self, *literals: str) -> Reading[str]:
        """Consume the literal that comes next, if any. None may be a prefix of another."""
        while True:
            may_come = False
            for literal in filter(None, literals):
                if (here := self.text[self.at : self.at + len(literal)]) == literal:
                    return self.advance(len(literal))
                may_come |= literal.startswith(here)
            if not may_come or not (yield from self.more()):
                return ""

    def skip(self, *literals: str) -> Reading[str]:
        """Like `take`, after any white space. That is not consumed if no literal follows."""
        mark = self.mark()
        yield from self.run(SPACE)
        if not (found := (yield from self.take(*literals))):
            self.back_to(mark)
        return found

    def skip_all(self, *tags: str) -> Reading[bool]:
        """Skip a tag and its repeats, which models write. Returns whether there was one."""
        count = 0
        while count < _MAX_REPEATS and (yield from self.skip(*tags)):
            count += 1
        return count > 0

    def run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Consume a run of characters. The pattern must be a starred character class."""
        mark = self.mark()
        while match := characters.match(self.text, self.at):
            self.advance(len(match[0]))
            if self.at < len(self.text) or not (yield from self.more()):
                break
        return self.since(mark)

    def until(self, literals: tuple[str, ...]) -> Reading[tuple[str, str]]:
        """Returns some text and the literal that stopped it. Both are empty at the end."""
        while True:
            match = _whole_or_begun(literals).search(self.text, self.at)
            count = (match.start() if match else len(self.text)) - self.at
            if (literal := (match and match[1]) or "") or count:
                return self.advance(count), literal
            if not (yield from self.more()):
                return self.advance(len(self.text)), ""

    def is_at_end(self) -> Reading[bool]:
        """Whether only white space is left."""
        mark = self.mark()
        yield from self.run(SPACE)
        is_last = self.at == len(self.text)
        self.back_to(mark)
        return is_last

    def wait_for_end(self) -> Reading[None]:
        while not self.has_ended:
            yield
        yield from self.more()

    def more(self) -> Reading[bool]:
        """Wait for more text. False if there is none."""
        while not self._new:
            if self.has_ended:
                return False
            yield
        self._before_window = self.previous
        self.text, self.at, self._new = self.text[self.at :] + "".join(self._new), 0, []
        return True


@functools.cache
def _whole_or_begun(literals: tuple[str, ...]) -> re.Pattern[str]:
    starts = {literal[:count] for literal in literals for count in range(1, len(literal))}
    whole, begun = ("|".join(map(re.escape, each)) or "(?!)" for each in (literals, starts))
    return re.compile(rf"({whole})|(?:{begun})\Z")
