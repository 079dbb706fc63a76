"""OpenAI's custom tools, which take free text. To the model, each is a function of one string."""

import json
import re

from ....core.utils.json_text import encodable
from ..common.parsing import ApiModel, Json

_KEY = "input"
_DECODER = json.JSONDecoder(strict=False)
_HEAD = re.compile(rf'\s*\{{\s*"{_KEY}"\s*:\s*"')
_MAX_HEAD_LENGTH = 64
# A string's characters so far. The halves of a surrogate pair stay together.
_WHOLE_CHARACTERS = re.compile(
    r'(?:[^"\\]|\\[^u]|\\u(?![dD][89abAB])\w{4}|\\u[dD][89abAB]\w\w\\u\w{4})*+'
)


class InputFormat(ApiModel):
    type: str
    syntax: str | None = None
    definition: str | None = None


def input_schema(form: InputFormat | None) -> Json:
    description = "The tool's input, as plain text."
    if form and form.definition:
        description += f" It must follow this {form.syntax or 'formal'} grammar:\n{form.definition}"
    properties = {_KEY: {"type": "string", "description": description}}
    return {"type": "object", "properties": properties, "required": [_KEY]}


def as_arguments(text: str) -> Json:
    return {_KEY: text}


def input_of(arguments: str) -> str:
    """The single string argument, by any name. Others pass whole, for the tool to refuse."""
    if head := _HEAD.match(arguments):
        return encodable(_DECODER.raw_decode(arguments, head.end() - 1)[0])
    try:
        (value,) = _DECODER.decode(arguments).values()
    except ValueError:
        return arguments
    return encodable(value) if isinstance(value, str) else arguments


class InputStream:
    """Streams as much of `input_of` as the arguments so far make certain."""

    def __init__(self) -> None:
        self.num_sent = 0
        self._held: str | None = ""  # None when no more will be sent
        self._has_begun = False

    def add(self, piece: str) -> str:
        if self._held is None:
            return ""
        held, start = self._held + piece, 0
        if not self._has_begun:
            if (head := _HEAD.match(held)) is None:
                self._held = held if len(held) < _MAX_HEAD_LENGTH else None
                return ""
            self._has_begun, start = True, head.end()
        text, end = _decode(held, start)
        self._held = held[end:] if len(held) - end < len(r"\ud800\udc00") else None
        self.num_sent += len(text)
        return text


def _decode(text: str, start: int) -> tuple[str, int]:
    """Decode the JSON string whose characters begin at `start`. Also returns where they end."""
    found = _WHOLE_CHARACTERS.match(text, start)
    assert found is not None
    return encodable(_DECODER.decode(f'"{found[0]}"')), found.end()
