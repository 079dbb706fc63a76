"""The formats whose arguments are JSON."""

import json
import re
from dataclasses import replace

from ....core.utils.json_text import encodable
from .cursor import SPACE, WORD, MalformedError, Reading
from .format import NAME, CallFormat, Reader
from .json_values import copy_members, copy_value, expect, parse_value, read_key, read_string

_NAMED = f'{{"name": "{NAME}", "arguments": '
_ARGUMENT_KEYS = ("arguments", "parameters")  # the second is Llama's, and models mix them up
_ABOUT_CALL = {"id": re.compile(r'"(call.*|[A-Za-z0-9]{9})"'), "type": re.compile('"function"')}
"""Metadata keys that may stand beside the arguments, with the values that identify them."""
_CALLS_BEGIN, _CALLS_END, _CALL_BEGIN, _CALL_END, _SEP = _DEEPSEEK_TAGS = tuple(
    f"<\uff5ctool\u2581{name}\uff5c>".replace(" ", "\u2581")
    for name in ("calls begin", "calls end", "call begin", "call end", "sep")
)


class _JsonReader(Reader):
    def open(self, name: str, is_bare: bool = False) -> None:
        self.buffer.open(name, is_bare)
        if not self.buffer.name:
            raise MalformedError

    def read_named(self, is_bare: bool = False) -> Reading[None]:
        """An object with a name and arguments, in either order."""
        cursor, buffer = self.cursor, self.buffer
        others, has_arguments = dict[str, list[str]](), False
        yield from expect(cursor, "{")
        while True:
            key = yield from read_key(cursor)
            if key == "name" and not buffer.name:
                quote = yield from expect(cursor, '"', "'")
                self.open((yield from read_string(cursor, quote)), is_bare)
            elif key in _ARGUMENT_KEYS and not has_arguments:
                has_arguments = True
                yield from self.read_arguments()
            else:
                yield from copy_value(cursor, others.setdefault(key, []).append)
            if not (yield from cursor.skip(",")):
                break
        # With an object among the arguments, a lost brace could be either one's.
        if not (yield from cursor.skip("}")) and (
            buffer.arguments.count("{") != 1
            or not (yield from cursor.peek(cursor.skip(self.form.closing)))
        ):
            raise MalformedError
        other_keys = {key for key in others if not self._is_about_call(key, "".join(others[key]))}
        if other_keys and other_keys & {"name", *_ARGUMENT_KEYS, *buffer.properties}:
            raise MalformedError  # an argument that has strayed out of its object
        if not has_arguments:
            # With no opening tag, it may well be an answer in JSON that has a name.
            if other_keys or not self.form.opening:
                raise MalformedError
            buffer.write("{")

    def _is_about_call(self, key: str, value: str) -> bool:
        if key not in _ABOUT_CALL:
            return False
        if key not in self.buffer.properties or _ABOUT_CALL[key].fullmatch(value):
            return True
        return key in json.loads(f"{self.buffer.arguments or '{'}}}")

    def read_arguments(self) -> Reading[None]:
        """An object, or a string with one in it, as OpenAI's API has it."""
        start = yield from expect(self.cursor, "{", '"', "null")
        if start == "{":
            yield from copy_members(self.cursor, self.buffer.write)
            return
        text = (yield from read_string(self.cursor, start)) if start == '"' else ""
        if not isinstance(value := parse_value(text or "{}"), dict):
            raise MalformedError
        written = json.dumps(value, ensure_ascii=False).removesuffix("}")
        self.buffer.write(encodable(written))

    def close_at_brace(self) -> Reading[None]:
        """Close a call that no tag ends. If JSON follows, a stray quote or brace ended it early."""
        if (yield from self.cursor.take('"')) or (
            yield from self.cursor.peek(self._has_next_key())
        ):
            raise MalformedError
        self.buffer.close()

    def _has_next_key(self) -> Reading[bool]:
        return bool((yield from self.cursor.take(",")) and (yield from self.cursor.skip('"', "'")))


class _Hermes(_JsonReader):
    def read(self, is_bare: bool) -> Reading[None]:
        cursor, form = self.cursor, self.form
        yield from cursor.skip_all(form.opening)
        while True:
            self.buffer.may_stream = not is_bare  # only its closing tag will show that it is a call
            yield from self.read_named(is_bare)
            if (yield from self._read_closing()):
                self.buffer.close()
                return
            has_next = yield from cursor.peek(cursor.skip(form.bare_start))
            if is_bare or not (has_next or (yield from self._ends_unclosed())):
                raise MalformedError
            self.buffer.close()
            if not has_next:
                return

    def _read_closing(self) -> Reading[bool]:
        mark = self.cursor.mark()
        yield from self.cursor.skip_all("}")
        if not (is_closed := (yield from self.cursor.skip_all(self.form.closing))):
            self.cursor.back_to(mark)
        return is_closed

    def _ends_unclosed(self) -> Reading[bool]:
        cursor = self.cursor
        if (yield from cursor.peek(cursor.skip(self.form.opening))):
            return True
        if (yield from cursor.is_at_end()) or cursor.is_cut:
            return not cursor.is_cut
        has_more_json = yield from cursor.peek(cursor.skip(",", '"'))
        return not has_more_json and "\n" in (yield from cursor.peek(cursor.run(SPACE)))


class _Llama(_JsonReader):
    def read(self, is_bare: bool) -> Reading[None]:
        yield from self.read_named()
        yield from self.close_at_brace()


class _Mistral(_JsonReader):
    """Reads both Mistral formats: a JSON list of calls, and a name before its arguments."""

    def read(self, is_bare: bool) -> Reading[None]:
        cursor = self.cursor
        yield from cursor.skip_all(self.form.opening)
        if (yield from cursor.skip_all("[")) or (yield from cursor.peek(cursor.skip("{"))):
            yield from self._read_list()
            return
        yield from cursor.run(SPACE)
        self.open((yield from cursor.run(WORD)))
        if (yield from cursor.skip_all("[CALL_ID]")):
            yield from cursor.run(WORD)
        yield from cursor.skip_all("[ARGS]")
        yield from self.read_arguments()
        yield from self.close_at_brace()

    def _read_list(self) -> Reading[None]:
        cursor = self.cursor
        while True:
            yield from self.read_named()
            if (yield from cursor.skip_all("]")) or (yield from self.has_finished()):
                self.buffer.close()
                return
            yield from expect(cursor, ",")
            if not (yield from cursor.peek(cursor.skip("{"))):
                raise MalformedError
            self.buffer.close()


class _DeepSeek(_JsonReader):
    """Reads V3's calls, whose arguments are in a code block, and V3.1's."""

    def read(self, is_bare: bool) -> Reading[None]:
        cursor, has_next = self.cursor, True
        yield from cursor.skip_all(_CALLS_BEGIN)
        while has_next:
            yield from cursor.skip_all(_CALL_BEGIN)
            self.open((yield from self._read_name()), is_bare)
            while (yield from cursor.skip("```")):
                yield from cursor.take("json")
            yield from self.read_arguments()
            yield from cursor.skip_all("```")
            is_closed = yield from cursor.skip_all(_CALL_END, _CALLS_END)
            has_next = yield from cursor.peek(self._starts_call())
            if not (is_closed or has_next or (yield from self.has_finished())):
                raise MalformedError
            self.buffer.close()

    def _starts_call(self) -> Reading[bool]:
        yield from self.cursor.run(SPACE)
        has_name = yield from self.cursor.run(WORD)
        return bool((yield from self.cursor.take(_SEP if has_name else _CALL_BEGIN)))

    def _read_name(self) -> Reading[str]:
        yield from self.cursor.run(SPACE)
        first = yield from self.cursor.run(WORD)
        yield from self.cursor.skip_all(_SEP)
        return (first == "function" and (yield from self.cursor.run(WORD))) or first


HERMES = CallFormat(
    _Hermes,
    ("<tool_call>", "</tool_call>"),
    opening="<tool_call>",
    head=f"\n{_NAMED}",
    tail="}\n",
    closing="</tool_call>",
    between="\n",
    bare_start='{"name"',
)
LLAMA3 = CallFormat(
    _Llama, (), opening="", head=_NAMED.replace("arguments", "parameters"), tail="}"
)
MISTRAL_ARGS = CallFormat(
    _Mistral,
    ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    opening="[TOOL_CALLS]",
    head=f"{NAME}[ARGS]",
    between="",
)
MISTRAL = replace(
    MISTRAL_ARGS, lead="[", head=_NAMED, tail="}", separator=", ", closing="]", between=None
)
DEEPSEEK_V31 = CallFormat(
    _DeepSeek,
    _DEEPSEEK_TAGS,
    opening=_CALLS_BEGIN,
    head=f"{_CALL_BEGIN}{NAME}{_SEP}",
    tail=_CALL_END,
    closing=_CALLS_END,
    separator="",
    bare_start=_CALL_BEGIN,
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V31,
    head=f"{_CALL_BEGIN}function{_SEP}{NAME}\n```json\n",
    tail=f"\n```{_CALL_END}",
    separator="\n",
)
