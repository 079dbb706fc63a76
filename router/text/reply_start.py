"""Where a prompt leaves the reply, and so what may come before a grammar starts."""

from splitserve.v1.inference_pb2 import Request

from ...core.utils.errors import invalid
from . import tools
from .reasoning import AFTER_REASONING, is_asked_for, stays_in_text
from .tokenizer import Tokenizer
from .tool_parsers.format import TEXT, Speller
from .tool_parsers.regions.parser import RegionParser, Start

_FIRST_TAIL = 64  # tokens that are searched for the start of the assistant's turn, before more are


def has_regions(request: Request, tokenizer: Tokenizer) -> bool:
    """Whether its reply is read by the layout of the model's format."""
    is_read = is_asked_for(request) or stays_in_text(request) or tools.may_call(request)
    return is_read and tokenizer.call_format.layout is not None


def region_start(request: Request, tokenizer: Tokenizer) -> Start:
    form, prompt, length = tokenizer.call_format, request.input_token_ids, _FIRST_TAIL
    assert form.layout is not None
    while True:
        tail = tokenizer.decode(prompt[-length:])
        if ends := [match.end() for match in form.layout.anchor.pattern.finditer(tail)]:
            return RegionParser.start_after(form, tail[ends[-1] :])
        if length >= len(prompt):
            return RegionParser.start_after(form, "")
        length *= 8


def lead_in(request: Request, tokenizer: Tokenizer) -> str:
    """The rules for `GuidedDecodingParams.lead_in`, or none if its grammar starts at once."""
    if has_regions(request, tokenizer):
        return _lead_in_of_regions(request, tokenizer)
    reasoning = tokenizer.reasoning_for(request)
    return reasoning.lead_in(tokenizer.added_token_id) if reasoning else ""


def _lead_in_of_regions(request: Request, tokenizer: Tokenizer) -> str:
    """The reasoning, and then the content's opening, which the tools' grammar has for itself."""
    form, start = tokenizer.call_format, region_start(request, tokenizer)
    assert form.layout is not None
    if start.region and start.region.kind == "content":
        if tools.is_enforced(request):
            problem = "cannot be enforced in a message that is continued, in this model's format"
            raise invalid("tools", problem)
        return ""
    spell, parts, rules = Speller(form.tags, tokenizer.added_token_id), list[str](), [TEXT]
    thoughts = [start.region] if start.region else form.layout.of_kind("reasoning")
    if thoughts and thoughts[0].closing and (start.region or not start.has_reasoning):
        opening, closing = thoughts[0].examples
        thought = f"thought {AFTER_REASONING}" if thoughts[0].strips else "thought"
        parts.append(thought if start.region else f"({spell(opening)} {thought})?")
        rules.append(spell.up_to("thought", closing))
    if (contents := form.layout.of_kind("content")) and not tools.is_enforced(request):
        parts.append(spell(contents[0].examples[0]))
    return "\n".join([f"lead_in: {' '.join(parts)}", *rules]) if parts else ""
