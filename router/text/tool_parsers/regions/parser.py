"""Splitting a streamed reply into reasoning, content and calls by its layout."""

from collections.abc import Container, Mapping
from typing import NamedTuple

from ..cursor import MalformedError, Reading
from ..format import CallFormat
from ..layout import Delimiter, Region
from ..parser import CallParser
from .readers import RegionReader
from .scanning import Found, skip, until

_AS_IT_IS = Region("content", None, None, strips=False)
_MAX_EMPTY_MATCHES = 4  # in a row, after which they would go on for ever


class Start(NamedTuple):
    """Where the prompt leaves a reply."""

    region: Region | None = None
    last_character: str = ""
    has_reasoning: bool = False
    has_content: bool = False


class _Text:
    """The text of all regions of one kind."""

    def __init__(self, is_begun: bool) -> None:
        self.is_begun = is_begun
        self._is_in_region = is_begun
        self._pieces: list[str] = []
        self._held: list[str] = []  # white space that may end a region

    def add(self, text: str, region: Region) -> None:
        if not (text := text.lstrip() if region.strips and not self._is_in_region else text):
            return
        if self.is_begun and not self._is_in_region:
            self._pieces.append(region.joint)
        self.is_begun = self._is_in_region = True
        if shown := text.rstrip() if region.strips else text:
            self._pieces += (*self._held, shown)
            self._held = []
        self._held += filter(None, [text[len(shown) :]])

    def end_region(self) -> None:
        self._is_in_region, self._held = False, []

    def take(self) -> str:
        pieces, self._pieces = self._pieces, []
        return "".join(pieces)


class RegionParser(CallParser):
    """Returns the content, and sets the reasoning aside. A malformed call is content."""

    def __init__(
        self,
        form: CallFormat,
        schemas: Mapping[str, str],
        enforced: Container[str] = (),
        ends_at_call: bool = False,
        start: Start = Start(),  # noqa: B008 (it is immutable)
        is_verbatim: bool = False,
    ) -> None:
        """If it `is_verbatim`, reasoning keeps its delimiters and its white space."""
        super().__init__(form, schemas, enforced, ends_at_call=ends_at_call)
        assert form.layout is not None
        self._layout = layout = form.layout
        self._is_verbatim = is_verbatim
        self._content = _Text(start.has_content)
        self._reasoning = _Text(start.has_reasoning and self._is_reasoning(start.region))
        self._has_reasoning = start.has_reasoning
        self._cursor.follow(start.last_character)
        closing = layout.outside and layout.outside.closing
        self._watched_outside = (*layout.openings, *filter(None, [closing]))
        self._enter(start.region if start.last_character else None)  # else `^` opens it again

    @classmethod
    def start_after(cls, form: CallFormat, turn: str) -> Start:
        """`turn` is as much of the assistant's turn as the prompt has."""
        parser = cls(form, {})
        parser.add(turn)
        parser.flush()
        region = parser._region if parser._region and parser._region.opening else None
        has_reasoning = parser._reasoning.is_begun if parser.is_open else parser._has_reasoning
        return Start(region, turn[-1:], has_reasoning, parser._content.is_begun)

    @property
    def is_open(self) -> bool:
        """Whether the reasoning is."""
        return self._is_reasoning(self._region)

    def take(self) -> str:
        """The reasoning since the last call."""
        return self._reasoning.take()

    def _advance(self) -> str:
        next(self._reading, None)
        return self._content.take()

    def _read(self) -> Reading[None]:
        cursor, num_empty = self._cursor, 0
        while not (self._ends_at_call and self.calls):
            text, found = yield from until(cursor, self._watched)
            self._pass()
            if found is None:
                if not text:
                    return
                continue
            is_empty, opened = not found.match[0], self._layout.openings.get(found.delimiter)
            if is_empty and not opened and cursor.at == len(cursor.text):
                return  # the region stays open, since a reply goes on where a prompt ends
            num_empty = num_empty + 1 if is_empty and not text else 0
            if num_empty > _MAX_EMPTY_MATCHES:
                if not (yield from cursor.characters(1)):
                    return
                self._pass()
            elif opened and opened.kind == "tool_calls":
                yield from self._read_calls(found)
            else:
                self._cross(found, opened)

    def _cross(self, found: Found, opened: Region | None) -> None:
        """Go past a delimiter, into the region that it opens or else to the outside."""
        self._cursor.advance(len(found.match[0]))
        delimiter = self._cursor.release()
        if self._is_verbatim and self._is_reasoning(opened or self._region):
            self._reasoning.add(delimiter, _AS_IT_IS)
        elif not self._is_verbatim:
            self._reasoning.end_region()
        self._content.end_region()
        self._has_reasoning |= self.is_open
        self._enter(opened)

    def _read_calls(self, found: Found) -> Reading[None]:
        assert isinstance(self._reader, RegionReader)
        opening = self._cursor.advance(len(found.match[0]))
        if opening and (repeated := (yield from skip(self._cursor, found.delimiter))):
            found = repeated
        self._reader.name = found.match.groupdict().get("name") or ""
        try:
            yield from self._reader.read(is_bare=self._form.opening not in opening)
            self._enter(None)
        except MalformedError:
            self._buffer.drop()
            if self._region is None or self._region.kind != "content":
                self._region = _AS_IT_IS
            self._pass()

    def _enter(self, region: Region | None) -> None:
        self._region = region or self._layout.outside
        closings: tuple[Delimiter, ...] = tuple(filter(None, [region and region.closing]))
        self._watched = closings if region else self._watched_outside

    def _pass(self) -> None:
        text, region = self._cursor.release(), self._region
        if region is None:
            return
        if region.kind == "content":
            self._content.add(text, region)
        else:
            self._reasoning.add(text, _AS_IT_IS if self._is_verbatim else region)

    def _forget_call(self) -> None:
        self._cursor.release()
        self._content.end_region()

    @staticmethod
    def _is_reasoning(region: Region | None) -> bool:
        return region is not None and region.kind == "reasoning"
