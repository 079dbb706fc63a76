"""Parsing calls whose values stand between tags, with no way to escape a tag.

A tag inside a value may be part of it, or may show that the model dropped another tag. The context
decides, sometimes only at the reply's end. If it is ambiguous, there is no call.
"""

import bisect
import enum
import itertools
import re
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple

from .cursor import SPACE, MalformedError, Reading
from .format import Reader
from .json_values import copy_value, escaped
from .tagged_values import ValueType, ValueWriter

_MAX_LOOKAHEAD = 8  # tags
_MAX_AMBIGUOUS = 64  # keys in one value. For each, the rest of the call is searched.
_MAX_TAG_LENGTH = 256
_LIKE_A_TAG = re.compile(r"(</?|(?<![^\n])/)(param|arg_|function)[^<>\n]*>?\Z")
_INDENT = re.compile(r"\n[ \t]+\Z")


class Kind(enum.Enum):
    OPENING = enum.auto()
    HEAD = enum.auto()
    KEY = enum.auto()
    VALUE_END = enum.auto()
    TAIL = enum.auto()
    CLOSING = enum.auto()
    TEXT = enum.auto()
    REPLY_END = enum.auto()


class Tag(NamedTuple):
    kind: Kind
    name: str = ""


_ENDINGS = (Kind.TAIL, Kind.CLOSING)


@dataclass
class _Value:
    """What has been seen in the value that is being read."""

    key: str
    writer: ValueWriter
    num_open_calls: int = 0
    num_open_values: int = 0
    quotes_call: bool = False
    num_ambiguous: int = 0


@dataclass
class TaggedReader(Reader):
    """A subclass knows how one format spells its tags."""

    VALUE_START: ClassVar[str]
    VALUE_END: ClassVar[str]
    LAST_TAG: ClassVar[Kind]
    """The first tag after a call's last value."""
    STOPS: ClassVar[tuple[str, ...]]
    """How each tag starts, with and without any line break that is no part of a value."""
    BOUNDS: ClassVar[re.Pattern[str]]
    """The starts of calls with values, damaged or not, as group 1, and their ends."""

    _keys: set[str] = field(default_factory=set)
    _strays: list[str] = field(default_factory=list)  # what followed an end tag that closed nothing
    _indented_keys: set[str] = field(default_factory=set)  # in a value, and with no end tag
    _is_on_own_lines: bool = False  # the value, between its tags
    _bounds: list[tuple[int, int]] | None = None  # see `_count_spare_ends`

    def read_tag(self) -> Reading[Tag]:
        """Read the next tag after any white space. The caller rewinds if it is `TEXT`."""
        raise NotImplementedError

    def key_tag(self, key: str) -> str:
        raise NotImplementedError

    def read(self, is_bare: bool) -> Reading[None]:
        if not _starts_call((yield from self._look()), may_lack_head=True):
            yield from self.cursor.take(self.form.opening, self.form.bare_start)
            raise MalformedError
        while (yield from self._read_call(is_bare)):
            pass

    def _read_call(self, is_bare: bool) -> Reading[bool]:
        """Returns whether its group has another."""
        heads = yield from self._read_all(Kind.OPENING, Kind.HEAD)
        names = {tag.name for tag in heads if tag.kind is Kind.HEAD}
        self.buffer.open(names.pop() if len(names) == 1 else "", is_bare)
        self.buffer.write("{")
        self._keys, self._strays, self._indented_keys = set(), [], set()
        while (yield from self._look())[0].kind is Kind.KEY:
            yield from self._read_argument()
        endings = {tag.kind for tag in (yield from self._read_all(*_ENDINGS))}
        after = yield from self._look()
        has_next, is_last = _starts_call(after), after[0].kind is Kind.REPLY_END
        if Kind.CLOSING not in endings and not has_next:
            is_ended = Kind.TAIL in endings or (self.LAST_TAG is Kind.CLOSING and self._keys)
            is_apart = is_last or (Kind.TAIL in endings and not is_bare)
            if self.cursor.is_cut or not (is_ended and is_apart):
                raise MalformedError
        if self._may_lack_a_key() or self._indented_keys - self._keys:
            raise MalformedError
        self.buffer.close()
        return has_next and after[0].kind is Kind.HEAD and Kind.CLOSING not in endings

    def _read_argument(self) -> Reading[None]:
        cursor, buffer, mark = self.cursor, self.buffer, self.cursor.mark()
        key = (yield from self.read_tag()).name
        self._is_on_own_lines = not self._is_inline and cursor.since(mark).endswith("\n")
        if not (self._is_inline or self._is_on_own_lines or buffer.is_enforced) and (
            yield from cursor.peek(cursor.take("\r\n"))
        ):
            buffer.drop()  # nothing tells the value's own line ends from those beside its tags
        may_be_repeated = not buffer.is_enforced and (yield from self._repeats(key))
        if key not in buffer.properties and (bare := key.strip(" \"'")) in buffer.properties:
            key = key if buffer.is_enforced else bare
        if key in self._keys or may_be_repeated:
            buffer.drop()
        buffer.write(f'{", " * bool(self._keys)}"{escaped(key)}": ')
        self._keys.add(key)
        kind = self._type_of(key)
        if (yield from cursor.peek(cursor.skip(*kind.json_starts))):
            try:
                yield from copy_value(cursor, buffer.write)
                if (yield from self._look())[0].kind is Kind.TEXT:
                    raise MalformedError
                yield from self._read_all(Kind.VALUE_END)
                return
            except MalformedError:
                buffer.drop()
        value = _Value(key, ValueWriter(kind, buffer.write))
        yield from self._read_value(value)
        value.writer.close()
        self._strays += value.writer.marked_texts()

    def _repeats(self, key: str) -> Reading[bool]:
        """Skips a repeated key. Returns whether the value may start with its own tag instead."""
        if self._is_inline:
            return bool((yield from self.cursor.take(self.VALUE_START)))
        while (yield from self.cursor.take(self.key_tag(key))):
            pass
        return False

    def _read_value(self, value: _Value) -> Reading[None]:
        cursor = self.cursor
        while True:
            text, stop = yield from cursor.until(self.STOPS)
            if not text and not stop:
                raise MalformedError
            value.writer.add(text)
            if not stop:
                continue
            if (yield from self._ends_at(value, stop, (yield from self._look()))):
                if not (yield from self._read_all(Kind.VALUE_END)) and self._has_damaged_end(value):
                    self.buffer.drop()
                if self._is_on_own_lines and not self.buffer.is_enforced:
                    self._check_indents(value.writer.text, stop)
                return
            is_flush = not self._is_on_own_lines and value.writer.last.strip() not in ("", "`")
            could_end = stop[0] == "\n" or is_flush  # where a value's end tag would stand
            is_placed = stop[0] == "\n" or value.writer.last in ("", "\n", ">")  # in no sentence
            value.writer.add(cursor.advance(len(stop)))
            if stop.lstrip() == self.VALUE_START:
                value.num_open_values += is_placed
            elif stop.lstrip() == self.VALUE_END and value.num_open_values:
                value.num_open_values -= 1
            elif stop.lstrip() == self.VALUE_END and could_end and not self.buffer.is_enforced:
                value.writer.mark()

    def _check_indents(self, text: str, stop: str) -> None:
        """Where tags are indented, spaces may be the value's, and a key may be a quotation."""
        if stop[0] != "\n" and _INDENT.search(text[-_MAX_TAG_LENGTH:]):
            self.buffer.drop()
        unclosed = text.rpartition(self.VALUE_END)[2]
        lines = {f"{line.lstrip()}\n" for line in unclosed.split("\n")[1:] if line[:1].isspace()}
        self._indented_keys |= {key for key in self.buffer.properties if self.key_tag(key) in lines}

    def _has_damaged_end(self, value: _Value) -> bool:
        """Whether a value with no end tag may have had one, misspelt or followed by other text."""
        text = value.writer.text.rstrip()
        if self.VALUE_END[:-1] in text or text.endswith(f"</{value.key}>"):
            return True
        return bool(_LIKE_A_TAG.search(text[-_MAX_TAG_LENGTH:]))

    def _ends_at(self, value: _Value, stop: str, tags: list[Tag]) -> Reading[bool]:
        first, second = (tag.kind for tag in [*tags, Tag(Kind.TEXT)][:2])
        if self.buffer.is_enforced:  # the grammar ended it at the first chance
            return first is Kind.VALUE_END and (stop[0] == "\n" or self._is_inline)
        if (first, second) == (Kind.HEAD, Kind.KEY):
            value.num_open_calls += 1
            value.quotes_call = True
        elif value.num_open_calls:
            value.num_open_calls -= first is Kind.VALUE_END and second in _ENDINGS
        elif first is Kind.VALUE_END:
            return (yield from self._ends_at_its_tag(value, stop, tags))
        elif stop[0] == "\n" or not self._is_on_own_lines or not value.writer.last:
            return (yield from self._ends_without_its_tag(value, tags))
        return False

    def _ends_at_its_tag(self, value: _Value, stop: str, tags: list[Tag]) -> Reading[bool]:
        after = _without(tags, Kind.VALUE_END)
        if not after or after[0].kind is Kind.TEXT:
            return False
        if len(tags) - len(after) > 1:  # repeated, or else the value ends with the tag
            if value.num_open_values or (stop[0] != "\n" and value.writer.last.isspace()):
                return False
            if stop[0] != "\n":
                if self._is_inline or (yield from self.cursor.peek(self.cursor.take(stop * 2))):
                    self.buffer.drop()
                return False
        if after[0].kind is Kind.KEY:
            return not value.num_open_values or (yield from self._is_next_key(value, after[0].name))
        if after[0].kind not in _ENDINGS:
            return after[0].kind is Kind.REPLY_END or _starts_call(after)
        rest = _without(after, *_ENDINGS)
        is_sure = bool(rest) and rest[0].kind in (Kind.OPENING, Kind.HEAD, Kind.REPLY_END)
        return is_sure or (yield from self._count_spare_ends()) < 2

    def _ends_without_its_tag(self, value: _Value, tags: list[Tag]) -> Reading[bool]:
        if tags[0].kind is Kind.KEY:
            if not self.buffer.properties:  # nothing tells a key from a quotation
                self.buffer.drop()
            key = tags[0].name
            return key in self.buffer.properties and (yield from self._is_next_key(value, key))
        if tags[0].kind is not self.LAST_TAG or value.quotes_call:
            return False
        rest = _without(tags, *_ENDINGS)
        if not (_starts_call(rest) or (rest and rest[0].kind is Kind.REPLY_END)):
            return False
        return not (yield from self._count_spare_ends()) and not self.cursor.is_cut

    def _is_next_key(self, value: _Value, key: str) -> Reading[bool]:
        """True if the key is not yet given, a value of its type follows, and it comes only once."""
        cursor, buffer = self.cursor, self.buffer
        if key in self._keys or not buffer.name:
            return False
        yield from cursor.wait_for_end()
        end, start = re.escape(self.VALUE_END), self.key_tag(key).rstrip("\n")
        bound = next((m for m in self.BOUNDS.finditer(cursor.text, cursor.at) if not m[1]), None)
        _, _, rest = cursor.text[cursor.at : bound and bound.end()].partition(start)
        its_end = f"\n{end}" if self._is_on_own_lines else f"{end}(?!`)"
        own, *after = re.split(its_end, rest, maxsplit=1)
        is_quoted = (
            not after
            or (self._is_on_own_lines and own[:1] not in "\n")
            or re.match(rf"\s*({end}|[^<\s])", after[0])
            or re.search(rf"{end}\s*{re.escape(start)}", rest)
            or not self._type_of(key).fits(own.strip().removeprefix(self.VALUE_START))
        )
        value.num_ambiguous += 1
        if value.num_ambiguous > _MAX_AMBIGUOUS or not (is_quoted or key in buffer.properties):
            buffer.drop()
        return not is_quoted

    def _count_spare_ends(self) -> Reading[int]:
        """How many calls end from here on without starting. With two, the first end is quoted."""
        if self.in_reasoning:  # text after it makes it no call in any case
            return 0
        cursor = self.cursor
        yield from cursor.wait_for_end()
        if self._bounds is None:  # each one's distance from the end, and the count from there on
            self._bounds, count = [(0, 0)], 0
            for match in reversed(list(self.BOUNDS.finditer(cursor.text, cursor.at))):
                count = max(0, count + (-1 if match[1] else 1))
                self._bounds.append((len(cursor.text) - match.start(), count))
        left = len(cursor.text) - cursor.at
        return self._bounds[bisect.bisect_right(self._bounds, left, key=lambda b: b[0]) - 1][1]

    def _may_lack_a_key(self) -> bool:
        """Whether the end of a value could be another argument, whose key was dropped."""
        if not self.buffer.properties:
            return bool(self._strays)
        missing = self.buffer.properties.keys() - self._keys if self._strays else ()
        return any(self._type_of(key).fits(text) for key in missing for text in self._strays)

    @property
    def _is_inline(self) -> bool:
        """Whether the format puts no line breaks around a value."""
        return f"\n{self.VALUE_END}" not in self.STOPS

    def _type_of(self, key: str) -> ValueType:
        buffer = self.buffer
        schemas, _, others = buffer.parameters
        is_enforced = buffer.is_enforced and (key in schemas or bool(others))
        return ValueType(schemas.get(key, others), buffer.schema, is_enforced)

    def _look(self) -> Reading[list[Tag]]:
        """Peek at the next tags, up to a key or to plain text."""
        tags, mark = list[Tag](), self.cursor.mark()
        while len(tags) < _MAX_LOOKAHEAD:
            tags.append(tag := (yield from self.read_tag()))
            if tag.kind in (Kind.KEY, Kind.TEXT, Kind.REPLY_END):
                break
        self.cursor.back_to(mark)
        return tags

    def _read_all(self, *kinds: Kind) -> Reading[list[Tag]]:
        tags = list[Tag]()
        while True:
            mark = self.cursor.mark()
            if (tag := (yield from self.read_tag())).kind not in kinds:
                self.cursor.back_to(mark)
                return tags
            tags.append(tag)

    def read_plain_tag(self) -> Reading[Tag | None]:
        """Read a tag that has no name, other than the opening."""
        cursor = self.cursor
        yield from cursor.run(SPACE)
        if cursor.at == len(cursor.text):
            return Tag(Kind.REPLY_END)
        kinds = {self.VALUE_END: Kind.VALUE_END, self.form.closing: Kind.CLOSING}
        kinds[self.form.tail.strip()] = Kind.TAIL
        return Tag(kinds[found]) if (found := (yield from cursor.take(*kinds))) else None


def _without(tags: list[Tag], *kinds: Kind) -> list[Tag]:
    return list(itertools.dropwhile(lambda tag: tag.kind in kinds, tags))


def _starts_call(tags: list[Tag], may_lack_head: bool = False) -> bool:
    rest = _without(tags, Kind.OPENING, Kind.HEAD)
    if not rest or rest[0].kind not in (Kind.KEY, *_ENDINGS):
        return False
    has_head = any(tag.kind is Kind.HEAD for tag in tags[: -len(rest)])
    return has_head or (may_lack_head and rest[0].kind is Kind.KEY)
