"""Reading the calls in a region, after its opening. Its closing counts only outside a value."""

import contextlib
import json
from dataclasses import dataclass
from typing import Any

from ..cursor import MalformedError, Reading
from ..json_formats import JsonReader
from ..json_values import copy_value, escaped, expect
from ..keyed_formats import PythonReader
from ..layout import Delimiter, Element, Layout
from ..tagged_values import ValueType, ValueWriter
from .scanning import skip, until

_END_TAG = Delimiter(r"</[\w:]+>")  # such as `</function>`, which a template may leave unsaid


@dataclass
class RegionReader(JsonReader):
    """For a region whose opening names the tool, and whose text is the arguments."""

    name: str = ""

    @property
    def layout(self) -> Layout:
        assert self.form.layout is not None
        return self.form.layout

    def read(self, is_bare: bool) -> Reading[None]:
        self.buffer.open(self.name, is_bare)
        yield from self.read_arguments()
        yield from self.expect_end()
        self.buffer.close()

    def expect_end(self) -> Reading[None]:
        if not (yield from self.skip_end()):
            raise MalformedError

    def skip_end(self) -> Reading[bool]:
        """The next call's opening, or the reply's end, is as good as the closing."""
        cursor, (region,) = self.cursor, self.layout.of_kind("tool_calls")
        if region.closing and (yield from skip(cursor, region.closing)):
            yield from skip(cursor, region.closing)  # models repeat it
            return True
        has_next = region.opening and (yield from cursor.peek(skip(cursor, region.opening)))
        return bool(has_next) or (yield from self.has_finished())


class ObjectReader(RegionReader):
    def read(self, is_bare: bool) -> Reading[None]:
        yield from self.read_call(is_bare)
        yield from self.expect_end()
        self.buffer.close()

    def read_call(self, is_bare: bool) -> Reading[None]:
        name_key, arguments_key = self.layout.keys
        yield from self.read_named(is_bare, name_key, (arguments_key,))


class ObjectListReader(ObjectReader):
    def read(self, is_bare: bool) -> Reading[None]:
        yield from expect(self.cursor, "[")
        yield from self.read_list(is_bare)


class PythonListReader(RegionReader, PythonReader):
    def read(self, is_bare: bool) -> Reading[None]:
        yield from expect(self.cursor, "[")
        yield from self.read_list(is_bare)


class ElementReader(RegionReader):
    """Each argument is between tags. A call is ambiguous if a value has one of them."""

    def read(self, is_bare: bool) -> Reading[None]:
        cursor, buffer, element = self.cursor, self.buffer, self.layout.element
        assert element is not None
        buffer.open(self.name, is_bare)
        buffer.write("{")
        keys = set[str]()
        try:
            while found := (yield from skip(cursor, element.start)):
                if (key := found.match["key"]) in keys:
                    raise MalformedError
                buffer.write(f'{", " * bool(keys)}"{escaped(key)}": ')
                keys.add(key)
                yield from self._read_value(element, key)
            if not (yield from self.skip_end()):
                yield from skip(cursor, _END_TAG)
                yield from self.expect_end()
            if not buffer.is_enforced and (yield from cursor.peek(self._has_spare_end(element))):
                raise MalformedError
        except MalformedError:
            if keys:  # nothing tells a later call from one that a value quotes
                buffer.drop()
                yield from cursor.wait_for_end()
                cursor.advance(len(cursor.text))
            raise
        buffer.close()

    def _has_spare_end(self, element: Element) -> Reading[bool]:
        """Whether a value ends before the next call starts. Then it only quoted a call's end."""
        (region,) = self.layout.of_kind("tool_calls")
        while region.opening:
            text, found = yield from until(self.cursor, (region.opening, element.end))
            if found or not text:
                return found is not None and found.delimiter is element.end
        return False

    def _read_value(self, element: Element, key: str) -> Reading[None]:
        cursor, buffer = self.cursor, self.buffer
        schemas, _, others = buffer.parameters
        schema = schemas.get(key, others)
        if buffer.is_enforced:
            kind = ValueType(schema, buffer.schema, key in schemas or bool(others))
        else:  # transformers leaves a value as text if no schema gives it a type
            kind = ValueType(schema := schema or {"type": "string"}, buffer.schema, False)
        if element.is_json and not (buffer.is_enforced and element.may_be_text):
            kind = _JsonFirst(schema, buffer.schema, element.may_be_text)
        if (yield from cursor.peek(cursor.skip(*kind.json_starts))):
            yield from copy_value(cursor, buffer.write)
            if not (yield from skip(cursor, element.end)):
                raise MalformedError
            return
        writer = ValueWriter(kind, buffer.write)
        watched = (element.end,) if buffer.is_enforced else (element.end, element.start)
        while True:
            text, found = yield from until(cursor, watched)
            writer.add(text)
            if found and found.delimiter is element.end:
                cursor.advance(len(found.match[0]))
                return writer.close()
            if found or not text:
                raise MalformedError


class _JsonFirst(ValueType):
    """A value that is JSON if it can be, whatever its schema says."""

    def __init__(self, schema: Any, root: Any, may_be_text: bool) -> None:
        super().__init__(schema, root, is_enforced=False)
        self._may_be_text = may_be_text
        self._any = ValueType({}, {}, is_enforced=False)
        if not may_be_text:
            self.json_starts = ("[", "{", '"')

    def is_string(self, start: str) -> bool:
        return self._may_be_text and self._any.is_string(start) and not start.startswith('"')

    def value_of(self, text: str) -> Any:
        with contextlib.suppress(ValueError, RecursionError):
            json.dumps(value := json.loads(text), allow_nan=False)
            return super().value_of(value) if isinstance(value, str) else value
        if not self._may_be_text:
            raise MalformedError
        return super().value_of(text)
