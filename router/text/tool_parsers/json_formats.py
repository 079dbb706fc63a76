"""The formats whose arguments are JSON."""

import json
import re
from dataclasses import replace

from ....core.utils.json_text import encodable
from .cursor import SPACE, WORD, MalformedError, Reading
from .format import INDEX, NAME, CallFormat, Reader
from .json_values import copy_members, copy_value, expect, parse_value, read_key, read_string

_NAMED = f'{{"name": "{NAME}", "arguments": '
_ARGUMENT_KEYS = ("arguments", "parameters")  # the second is Llama's, and models mix them up
_ABOUT_CALL = {"id": re.compile(r'"(call.*|[A-Za-z0-9]{9})"'), "type": re.compile('"function"')}
"""Metadata keys that may stand beside the arguments, with the values that identify them."""
_CALLS_BEGIN, _CALLS_END, _CALL_BEGIN, _CALL_END, _SEP = _DEEPSEEK_TAGS = tuple(
    f"<\uff5ctool\u2581{name}\uff5c>".replace(" ", "\u2581")
    for name in ("calls begin", "calls end", "call begin", "call end", "sep")
)
_KIMI_TAGS = tuple(
    f"<|tool_{name}|>"
    for name in (
        "calls_section_begin",
        "calls_section_end",
        "call_begin",
        "call_end",
        "call_argument_begin",
    )
)
LLAMA4_WRAPPERS = ("<|python_start|>", "<|python_end|>")


class JsonReader(Reader):
    def skip_opening(self) -> Reading[bool]:
        """Returns whether it found a tag that a format with no opening has no grammar for."""
        if opening := self.form.opening:
            yield from self.cursor.skip_all(opening)
            return False
        return bool(self.form.tags) and (yield from self.cursor.skip_all(*self.form.tags))

    def expect_end(self) -> Reading[None]:
        """Read the tag after a group. The next group, or the reply's end, is as good."""
        cursor, form = self.cursor, self.form
        if not form.opening:
            yield from self.skip_opening()
        elif (tag := form.closing.lstrip("]")) and not (
            (yield from cursor.skip_all(tag))
            or (yield from cursor.peek(cursor.skip(form.opening)))
            or (yield from self.has_finished())
        ):
            raise MalformedError

    def read_list(self, is_bare: bool) -> Reading[None]:
        """Calls with commas between them, after any bracket before the first."""
        cursor, has_next = self.cursor, True
        while has_next:
            yield from self.read_call(is_bare)
            if has_next := bool((yield from cursor.skip(","))):
                if not (yield from cursor.peek(self.starts_call())):
                    raise MalformedError
            elif (yield from cursor.skip_all("]")):
                yield from self.expect_end()
            elif not (yield from self.has_finished()):
                raise MalformedError
            self.buffer.close()

    def read_call(self, is_bare: bool) -> Reading[None]:
        """One of a list."""
        return self.read_named(is_bare)

    def starts_call(self) -> Reading[bool]:
        return bool((yield from self.cursor.skip("{")))

    def read_word(self) -> Reading[str]:
        yield from self.cursor.run(SPACE)
        return (yield from self.cursor.run(WORD))

    def open(self, name: str, is_bare: bool = False) -> None:
        self.buffer.open(name, is_bare)
        if not self.buffer.name:
            raise MalformedError

    def read_named(
        self,
        is_bare: bool = False,
        name_key: str = "name",
        argument_keys: tuple[str, ...] = _ARGUMENT_KEYS,
    ) -> Reading[None]:
        """An object with a name and arguments, in either order."""
        cursor, buffer, dialect = self.cursor, self.buffer, self.form.dialect
        others, has_arguments = dict[str, list[str]](), False
        yield from expect(cursor, "{")
        while True:
            key = yield from read_key(cursor, dialect)
            if key == name_key and not buffer.name:
                quote = yield from expect(cursor, *dialect.quotes)
                self.open((yield from read_string(cursor, quote, dialect)), is_bare)
            elif key in argument_keys and not has_arguments:
                has_arguments = True
                yield from self.read_arguments()
            else:
                yield from copy_value(cursor, others.setdefault(key, []).append, dialect)
            if not (yield from cursor.skip(",")):
                break
        # With an object among the arguments, a lost brace could be either one's.
        if not (yield from cursor.skip("}")) and (
            buffer.arguments.count("{") != 1
            or not (yield from cursor.peek(cursor.skip(self.form.closing)))
        ):
            raise MalformedError
        other_keys = {key for key in others if not self._is_about_call(key, "".join(others[key]))}
        if other_keys and other_keys & {name_key, *argument_keys, *buffer.properties}:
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
            yield from copy_members(self.cursor, self.buffer.write, self.form.dialect)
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


class _Hermes(JsonReader):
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


class _Llama(JsonReader):
    def read(self, is_bare: bool) -> Reading[None]:
        is_bare, has_next = (yield from self.skip_opening()), True
        while has_next:
            yield from self.read_named(is_bare)
            yield from self.expect_end()
            yield from self.close_at_brace()
            has_next = self.form.allows_many and (yield from self.cursor.peek(self.starts_call()))


class _Mistral(JsonReader):
    """Reads a JSON list of calls, and Mistral's later format: a name before its arguments."""

    def read(self, is_bare: bool) -> Reading[None]:
        cursor = self.cursor
        yield from cursor.skip_all(self.form.opening)
        if (yield from cursor.skip_all("[")) or (yield from cursor.peek(cursor.skip("{"))):
            yield from self.read_list(is_bare)
            return
        self.open((yield from self.read_word()))
        if (yield from cursor.skip_all("[CALL_ID]")):
            yield from cursor.run(WORD)
        yield from cursor.skip_all("[ARGS]")
        yield from self.read_arguments()
        yield from self.close_at_brace()


class _Sections(JsonReader):
    """Reads DeepSeek's and Kimi's calls. DeepSeek V3 has the arguments in a code block."""

    def read(self, is_bare: bool) -> Reading[None]:
        cursor, has_next = self.cursor, True
        calls_begin, calls_end, call_begin, call_end, _ = self.form.tags
        yield from cursor.skip_all(calls_begin)
        while has_next:
            yield from cursor.skip_all(call_begin)
            self.buffer.open((yield from self.read_name()), is_bare)
            while (yield from cursor.skip("```")):
                yield from cursor.take("json")
            yield from self.read_arguments()
            yield from cursor.skip_all("```")
            is_closed = yield from cursor.skip_all(call_end, calls_end)
            has_next = yield from cursor.peek(self.starts_call())
            if not (is_closed or has_next or (yield from self.has_finished())):
                raise MalformedError
            self.buffer.close()

    def starts_call(self) -> Reading[bool]:
        *_, call_begin, _, separator = self.form.tags
        has_name = yield from self.read_word()
        return bool((yield from self.cursor.take(separator if has_name else call_begin)))

    def read_name(self) -> Reading[str]:
        first = yield from self.read_word()
        yield from self.cursor.skip_all(self.form.tags[-1])
        return (first == "function" and (yield from self.cursor.run(WORD))) or first


class _Kimi(_Sections):
    def read_word(self) -> Reading[str]:
        """The name in an id, which is `functions.NAME:INDEX`."""
        word = yield from super().read_word()
        if word and (yield from self.cursor.take(":")):
            yield from self.cursor.run(WORD)
        return word.removeprefix("functions.")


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
LLAMA4_JSON = replace(LLAMA3, tags=LLAMA4_WRAPPERS, separator="")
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
GRANITE = replace(MISTRAL, tags=("<|tool_call|>",), opening="<|tool_call|>")
NEMOTRON = replace(
    MISTRAL, tags=("<TOOLCALL>", "</TOOLCALL>"), opening="<TOOLCALL>", closing="]</TOOLCALL>"
)
DEEPSEEK_V31 = CallFormat(
    _Sections,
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
KIMI_K2 = CallFormat(
    _Kimi,
    _KIMI_TAGS,
    opening="<|tool_calls_section_begin|>",
    head=f"<|tool_call_begin|>functions.{NAME}:{INDEX}<|tool_call_argument_begin|>",
    tail="<|tool_call_end|>",
    closing="<|tool_calls_section_end|>",
    separator="",
    bare_start="<|tool_call_begin|>",
)
