"""The grammar of a reply with calls, in Lark's syntax."""

import json
import re
from collections.abc import Callable, Sequence

from ....core.utils.json_text import json_rule
from ..schemas.probe import check_grammar_size
from ..schemas.relaxing import ToolSchema
from .format import NAME, CallFormat, Json

TokenOf = Callable[[str], int | None]
"""The token that a tag is, if it is one."""

TEXT = "TEXT: /(?s:.*)/"


def spelled(text: str, tags: Sequence[str], token_of: TokenOf) -> str:
    ids = {tag: token_id for tag in tags if (token_id := token_of(tag)) is not None}
    parts = re.split(f"({'|'.join(map(re.escape, ids))})", text) if ids else [text]
    return " ".join(
        f"<[{ids[part]}]>" if part in ids else json.dumps(part) for part in parts if part
    )


def text_up_to(rule: str, tag: str, token_of: TokenOf) -> str:
    """Text cannot hold a tag that is a token, and must stop at the first that is spelled out."""
    return f"{rule}{'[lazy]' * (token_of(tag) is None)}: TEXT {spelled(tag, [tag], token_of)}"


def call_grammar(
    form: CallFormat,
    schemas: dict[str, ToolSchema],
    allows_many: bool,
    token_of: TokenOf,
    otherwise: Json | str | None,
) -> str:
    """Instead of calls a reply may be nothing else (None), any `text`, or JSON of a schema."""

    def spell(text: str) -> str:
        return spelled(text, form.tags, token_of)

    def more(separator: str | None, rule: str) -> str:
        return f" ({spell(separator)} {rule})*" if allows_many and separator is not None else ""

    choices = " | ".join(f"call_{index}" for index in range(len(schemas)))
    rules = [
        f"calls: {spell(form.opening)} group{more(form.between, f'{spell(form.opening)} group')}",
        f"group: {spell(form.lead)} call{more(form.separator, 'call')} {spell(form.closing)}",
        f"call: {choices}",
        TEXT,
    ]
    if otherwise is None:
        rules.append("start: calls")
    elif isinstance(otherwise, dict):
        rules += ["start: calls | answer", f"answer: {json_rule(otherwise)}"]
    elif form.opening:
        rules += ["start: (opened group)* TEXT", text_up_to("opened", form.opening, token_of)]
    else:
        rules.append(r"start: calls | /\s*[^{\s](?s:.*)/")
    size_bytes = 0
    for index, (name, schema) in enumerate(schemas.items()):
        head = spell(form.head.replace(NAME, name))
        rules.append(f"call_{index}: {head} arguments_{index} {spell(form.tail)}")
        for rule in form.argument_rules(f"arguments_{index}", schema, spell):
            check_grammar_size(size_bytes := size_bytes + len(rule))
            rules.append(rule)
    return "\n".join(rules)
