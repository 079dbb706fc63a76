"""Extracting tool calls from streamed text. What turns out not to be a call stays text."""

import re
from collections.abc import Container, Mapping

from splitserve.v1.chat_pb2 import ToolCallDelta

from .call_buffer import CallBuffer
from .cursor import SPACE, Cursor, MalformedError, Reading
from .format import CallFormat

_TAIL_CHARACTERS = 32
_IN_LINE_OR_CODE = re.compile(r"(\S *|```\w*\s*)\Z")  # where a bare call is only talked about


class CallParser:
    def __init__(
        self,
        form: CallFormat,
        schemas: Mapping[str, str],
        enforced: Container[str] = (),
        in_reasoning: bool = False,
        ends_at_call: bool = False,
    ) -> None:
        """`schemas` has each tool's `parameters` by name. A grammar guards the `enforced` ones.

        With `in_reasoning`, calls become text again if any text follows them. With `ends_at_call`,
        what follows the first call is discarded.
        """
        self._form = form
        self._in_reasoning = in_reasoning
        self._ends_at_call = ends_at_call
        self._cursor = Cursor()
        self._buffer = CallBuffer(schemas, enforced, self._forget_call)
        self._reader = form.reader(form, self._cursor, self._buffer, in_reasoning)
        self._passed: list[str] = []
        self._held: list[str] = []  # white space, which belongs to a call that it touches
        self._tail = ""  # of the text since the last call
        self._reading = self._read()

    @property
    def calls(self) -> list[tuple[str, str]]:
        """Each whole call's name and arguments."""
        return self._buffer.calls

    def add(self, text: str) -> str:
        self._cursor.add(text)
        return self._advance() if text else ""

    def flush(self, is_cut: bool = False) -> str:
        """A call needs its closing tag if the reply `is_cut`, since more may have been meant."""
        self._cursor.end(is_cut)
        text = self._advance()
        if self._in_reasoning and is_cut:
            self.calls.clear()
        held, self._held = self._held, []
        return text if self.calls else text + "".join(held)

    def take_deltas(self) -> list[ToolCallDelta]:
        """The call deltas since the last time. They have no ids yet."""
        return self._buffer.take_deltas()

    def _advance(self) -> str:
        next(self._reading, None)
        passed, self._passed = self._passed, []
        return "".join(passed)

    def _read(self) -> Reading[None]:
        form, cursor = self._form, self._cursor
        if not form.opening:
            yield from cursor.run(SPACE)
            self._pass()
            if (yield from cursor.peek(cursor.take(form.first_character, *form.tags))):
                yield from self._read_group(is_bare=False)
        starts = tuple(filter(None, (form.opening, form.bare_start)))
        while not (self._ends_at_call and self.calls):
            text, start = yield from cursor.until(starts)
            if not text and not start:
                return
            self._pass()
            if start and start == form.opening:
                yield from self._read_group(is_bare=False)
            elif start and not _IN_LINE_OR_CODE.search(self._tail):
                yield from self._read_group(is_bare=True)
            else:
                cursor.advance(len(start))
                self._pass()

    def _read_group(self, is_bare: bool) -> Reading[None]:
        try:
            yield from self._reader.read(is_bare)
        except MalformedError:
            self._buffer.drop()
        self._pass()

    def _pass(self) -> None:
        """Pass on what has been read as plain text."""
        text = self._cursor.release()
        if shown := text.rstrip():
            self._passed += (*self._held, shown)
            self._held = []
            if self._in_reasoning:
                self.calls.clear()
        self._held.append(text[len(shown) :])
        self._tail = (self._tail + text)[-_TAIL_CHARACTERS:]

    def _forget_call(self) -> None:
        text, self._tail = self._cursor.release(), ""
        if self._in_reasoning:
            self._held.append(text)
        else:
            self._held = []
