"""A reply's tool calls: the complete ones, and the one that is being parsed."""

import functools
import json
import re
from collections.abc import Callable, Container, Mapping
from typing import Any

from splitserve.v1.chat_pb2 import ToolCallDelta

from ..markers import without_breaks
from ..schemas.parts import Arguments, Document, arguments_of
from .cursor import MalformedError

HELD_CHARACTERS = 64
"""A call streams once its arguments are longer. Until then it can still turn out to be text."""


class Schemas(dict[str, str]):
    """Each tool's `parameters` by its name, with parsed forms that call buffers share."""

    def __init__(self, texts: Mapping[str, str]) -> None:
        super().__init__(texts)
        self.parsed = parsed = functools.cache(lambda name: json.loads(texts.get(name) or "{}"))
        self.arguments = functools.cache(lambda name: arguments_of(Document(parsed(name))))


class CallBuffer:
    """Readers leave off the arguments' last brace, so only a complete call is ever valid JSON."""

    def __init__(
        self, schemas: Mapping[str, str], enforced: Container[str], on_call: Callable[[], None]
    ) -> None:
        self.calls: list[tuple[str, str]] = []
        self.name = ""
        """The open call's tool. Empty if it names none that is allowed."""
        self.may_stream = True
        self._schemas = schemas if isinstance(schemas, Schemas) else Schemas(schemas)
        self._enforced = enforced
        self._on_call = on_call
        self._deltas: list[ToolCallDelta] = []
        self._pieces: list[str] = []
        self._num_sent = 0  # of the pieces
        self._size = 0

    @property
    def is_enforced(self) -> bool:
        return self.name in self._enforced

    @property
    def schema(self) -> dict[str, Any]:
        return self._schemas.parsed(self.name)

    @property
    def properties(self) -> dict[str, Any]:
        return self.parameters.schemas

    @property
    def parameters(self) -> Arguments:
        return self._schemas.arguments(self.name)

    @property
    def arguments(self) -> str:
        return "".join(self._pieces)

    def open(self, name: str, is_bare: bool) -> None:
        """A call with no opening tag has bypassed the grammar, so it cannot be a strict tool's."""
        is_allowed = name in self._schemas and not (is_bare and name in self._enforced)
        self.name = name if is_allowed else ""

    def write(self, text: str) -> None:
        if text := without_breaks(text):
            self._pieces.append(text)
            self._size += len(text)

    def close(self) -> None:
        if not self.name:
            raise MalformedError
        self.write("}")
        self._send(is_complete=True)
        self.calls.append((self.name, self.arguments))
        self._reset()
        self._on_call()

    def drop(self) -> None:
        """Discard the open call. A reader may read on, so as to find no calls in its values."""
        if self._num_sent:
            ending = _unrepairable_ending("".join(self._pieces[: self._num_sent]))
            delta = ToolCallDelta(index=len(self.calls), arguments=ending, is_dropped=True)
            self._deltas.append(delta)
        self._reset()

    def take_deltas(self) -> list[ToolCallDelta]:
        is_due = self.name and self.may_stream and self._size > HELD_CHARACTERS
        if is_due and self._num_sent < len(self._pieces):
            self._send(is_complete=False)
        deltas, self._deltas = self._deltas, []
        return deltas

    def _send(self, is_complete: bool) -> None:
        delta = ToolCallDelta(index=len(self.calls), name="" if self._num_sent else self.name)
        delta.arguments, delta.is_complete = "".join(self._pieces[self._num_sent :]), is_complete
        self._deltas.append(delta)
        self._num_sent = len(self._pieces)

    def _reset(self) -> None:
        self.name, self.may_stream = "", True
        self._pieces, self._num_sent, self._size = [], 0, 0


def _unrepairable_ending(sent: str) -> str:
    """Some clients, such as LangChain, close unfinished JSON and run it. A stray `]` stops them."""
    parts = re.sub(r"\\.", "", sent).split('"')
    outside = "".join(parts[::2])
    return '"' * (len(parts) % 2 == 0) + "]" * (outside.count("[") - outside.count("]") + 1)
