"""Finding delimiters that are regular expressions, in text that is still arriving."""

import functools
from typing import NamedTuple

import regex

from ..cursor import Cursor, Reading
from ..layout import Delimiter

MAX_DELIMITER_LENGTH = 256
"""A longer match does not count. That bounds the text that is held back and searched again."""


class Found(NamedTuple):
    delimiter: Delimiter
    match: regex.Match[str]


def until(cursor: Cursor, delimiters: tuple[Delimiter, ...]) -> Reading[tuple[str, Found | None]]:
    """Returns some text, and the delimiter that is next if it stopped there. Neither at the end."""
    has_ended = False
    while True:
        if has_ended or cursor.at < len(cursor.text):
            window = cursor.previous + cursor.text[cursor.at : cursor.at + 2 * MAX_DELIMITER_LENGTH]
            start = len(cursor.previous)
            end, found = _search(window, start, delimiters, has_ended)
            if found or end > start or has_ended:
                return cursor.advance(end - start), found
        has_ended = not (yield from cursor.more())


def skip(cursor: Cursor, *delimiters: Delimiter) -> Reading[Found | None]:
    """Consume a delimiter and the white space before it, or else nothing."""
    mark = cursor.mark()
    while True:
        text, found = yield from until(cursor, delimiters)
        if text.strip() or not (text or found):
            cursor.back_to(mark)
            return None
        if found:
            cursor.advance(len(found.match[0]))
            return found


def _search(
    window: str, start: int, delimiters: tuple[Delimiter, ...], has_ended: bool
) -> tuple[int, Found | None]:
    """The earliest and then the longest match, or else the end of what can be part of none."""
    end = len(window)
    hint = _any_of(delimiters).search(window, start, partial=True)
    if hint is None or (hint.partial and hint.start() == end):
        return end, None
    for delimiter in () if has_ended else delimiters:
        recent = max(start, len(window) - MAX_DELIMITER_LENGTH)
        if unsettled := delimiter.unsettled.search(window, recent, partial=True):
            end = min(end, unsettled.start())
    matches = [Found(each, m) for each in delimiters if (m := _first_match(each, window, start))]
    best = min(matches, key=lambda found: (found.match.start(), -found.match.end()), default=None)
    return (
        (best.match.start(), best)
        if best and (has_ended or best.match.start() < end)
        else (end, None)
    )


def _first_match(delimiter: Delimiter, window: str, start: int) -> regex.Match[str] | None:
    while (match := delimiter.pattern.search(window, start)) and len(
        match[0]
    ) > MAX_DELIMITER_LENGTH:
        start = match.start() + 1
    return match


@functools.lru_cache(64)
def _any_of(delimiters: tuple[Delimiter, ...]) -> regex.Pattern[str]:
    """One search then rules them all out, as it does for most tokens."""
    patterns = "|".join(f"(?:{each.pattern.pattern})" for each in delimiters)
    return regex.compile(patterns or "(?!)", regex.DOTALL)
