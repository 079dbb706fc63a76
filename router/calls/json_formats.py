"""The formats whose arguments are JSON."""

import json
import re
from dataclasses import replace

from .format import NAME, Call, CallFormat, Json, end_of_json, parse_json

_NAMED = f'{{"name": "{NAME}", "arguments": '
_CALLS_BEGIN, _CALLS_END, _CALL_BEGIN, _CALL_END, _SEP = _DEEPSEEK_TAGS = tuple(
    f"<\uff5ctool\u2581{name}\uff5c>".replace(" ", "\u2581")
    for name in ("calls begin", "calls end", "call begin", "call end", "sep")
)


def _call_in(value: Json) -> Call:
    """Llama says `parameters`, and models of every kind mix the two up."""
    return value["name"], value.get("arguments", value.get("parameters", {}))


class _Hermes(CallFormat):
    def read(self, group: str) -> list[Call]:
        return [_call_in(parse_json(group.removesuffix(self.closing)))]


class _Bracketed(CallFormat):
    """No tag ends a group. Its JSON's last bracket does."""

    def may_end(self, held: str, num_new: int) -> bool:
        return not {"}", "]"}.isdisjoint(held[-num_new:])


class _Llama(_Bracketed):
    def find_end(self, text: str) -> int | None:
        return end_of_json(text, 0)

    def read(self, group: str) -> list[Call]:
        value = parse_json(group)
        # An answer in JSON may well have a name.
        return [_call_in(value)] if value.keys() & {"parameters", "arguments"} else []


class _Mistral(_Bracketed):
    """It reads a list of calls, or a name before its arguments, whichever the model's age."""

    def find_end(self, text: str) -> int | None:
        if (start := text.find("{")) < 0:
            return None
        is_list = text[len(self.opening) : start].strip() == "["
        return end_of_json(text, text.rindex("[", 0, start) if is_list else start)

    def read(self, group: str) -> list[Call]:
        if named := re.match(r"\s*([\w.-]+)(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?", group):
            return [(named[1], parse_json(group[named.end() :]))]
        return list(map(_call_in, parse_json(group)))


class _DeepSeek(CallFormat):
    """It reads V3's calls, whose arguments are in a code block, and V3.1's."""

    _HEAD = re.compile(
        rf"\s*{_CALL_BEGIN}(?:function{_SEP}([\w.-]+)\s*```(?:json)?|([\w.-]+){_SEP})\s*"
    )
    _TAIL = re.compile(rf"\s*(?:```)?\s*{_CALL_END}\s*")

    def read(self, group: str) -> list[Call]:
        calls, end = list[Call](), 0
        while head := self._HEAD.match(group, end):
            arguments, end = json.JSONDecoder(strict=False).raw_decode(group, head.end())
            if (tail := self._TAIL.match(group, end)) is None:
                return []
            calls.append((head[1] or head[2], arguments))
            end = tail.end()
        return calls if group[end:] == self.closing else []


HERMES = _Hermes(
    ("<tool_call>", "</tool_call>"),
    opening="<tool_call>",
    head=f"\n{_NAMED}",
    tail="}\n",
    closing="</tool_call>",
    between="\n",
)
LLAMA3 = _Llama((), opening="", head=_NAMED.replace("arguments", "parameters"), tail="}")
MISTRAL_ARGS = _Mistral(
    ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    opening="[TOOL_CALLS]",
    head=f"{NAME}[ARGS]",
    between="",
)
MISTRAL = replace(
    MISTRAL_ARGS, lead="[", head=_NAMED, tail="}", separator=", ", closing="]", between=None
)
DEEPSEEK_V31 = _DeepSeek(
    _DEEPSEEK_TAGS,
    opening=_CALLS_BEGIN,
    head=f"{_CALL_BEGIN}{NAME}{_SEP}",
    tail=_CALL_END,
    closing=_CALLS_END,
    separator="",
)
DEEPSEEK_V3 = replace(
    DEEPSEEK_V31,
    head=f"{_CALL_BEGIN}function{_SEP}{NAME}\n```json\n",
    tail=f"\n```{_CALL_END}",
    separator="\n",
)
