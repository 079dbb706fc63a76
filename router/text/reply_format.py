"""Choosing how a model's replies are read: by the settings, or else by its tokenizer's files."""

import logging
from collections.abc import Collection
from typing import Any, NamedTuple

from ...core.config.settings import ReasoningParser, ToolParser
from ...core.utils.errors import SetupError
from .reasoning import TAGS, Tags, tags_of
from .tool_parsers.format import CallFormat
from .tool_parsers.json_formats import HERMES
from .tool_parsers.regions.harmony import HARMONY
from .tool_parsers.regions.response_template import (
    TRIAL_CALL,
    UnfollowedError,
    format_from,
    read_trial,
)
from .tool_parsers.selection import FORMATS, format_of

logger = logging.getLogger(__name__)

_TOOL_PARSER_WITH: dict[str, ToolParser] = {"openai_gptoss": "openai", "hf": "hf"}
"""These read a whole reply, so each needs the other of its pair."""


class ReplyFormat(NamedTuple):
    calls: CallFormat
    reasoning_tags: Tags | None = None
    """None if there is no reasoning, or if `calls` has a layout that delimits it."""
    is_guess: bool = False
    """Whether Hermes's format is only the fallback, because the template shows no other."""
    why_no_tools: str = ""


def choose_format(
    chat_template: str,
    response_template: Any,
    added_tokens: Collection[str],
    tool_parser: ToolParser | None,
    reasoning_parser: ReasoningParser | None,
) -> ReplyFormat:
    tool_parser = _paired(tool_parser, reasoning_parser)
    if tool_parser == "hf":
        try:
            return _by_response_template(response_template, added_tokens)
        except UnfollowedError as error:
            raise SetupError(f"The parser hf cannot be used: {error}.") from None
    form = FORMATS[tool_parser] if tool_parser else format_of(chat_template, added_tokens)
    if form is HARMONY and (tool_parser or reasoning_parser in (None, "none")):
        return ReplyFormat(HARMONY)
    if form is HARMONY:  # another reasoning parser was asked for
        form = None
    tags = TAGS[reasoning_parser] if reasoning_parser else tags_of(chat_template)
    built_in = ReplyFormat(form or HERMES, tags, not tool_parser and form in (None, HERMES))
    if response_template is None or tool_parser or reasoning_parser:
        return built_in
    try:
        described = _by_response_template(response_template, added_tokens)
    except UnfollowedError as error:
        logger.warning("Replies are read by the chat template alone, because %s.", error)
        return built_in if form else built_in._replace(why_no_tools=str(error))
    is_known = form and (described.why_no_tools or _reads_alike(described.calls, built_in))
    return built_in if is_known else described


def _paired(tool_parser: ToolParser | None, reasoning_parser: str | None) -> ToolParser | None:
    if reasoning_parser in (None, "none"):
        return tool_parser
    needed = _TOOL_PARSER_WITH.get(reasoning_parser)
    if tool_parser not in (None, needed) and (needed or tool_parser in _TOOL_PARSER_WITH.values()):
        raise SetupError(
            f"tool_parser {tool_parser} cannot be used with reasoning_parser {reasoning_parser}, "
            "because one of them reads the whole reply. Leave the other unset."
        )
    return tool_parser or needed


def _by_response_template(template: Any, added_tokens: Collection[str]) -> ReplyFormat:
    if template is None:
        raise UnfollowedError("tokenizer_config.json has no response_template")
    try:
        form = format_from(template, added_tokens)
    except UnfollowedError as error:
        raise UnfollowedError(f"the response_template cannot be followed: {error}") from None
    has_calls = form.layout and form.layout.of_kind("tool_calls")
    return ReplyFormat(
        form, why_no_tools="" if has_calls else "the response_template has no tool_calls"
    )


def _reads_alike(described: CallFormat, built_in: ReplyFormat) -> bool:
    """If so, the built-in format is the better, since it knows how its models damage calls."""
    assert described.layout is not None
    tags = built_in.reasoning_tags
    if bool(tags) != bool(described.layout.of_kind("reasoning")):
        return False
    thought = f"{tags.opening}\nHm{tags.closing}" if tags else ""
    read = read_trial(described, f"{thought}So{built_in.calls.write([TRIAL_CALL])}")
    return read is not None and [text.strip() for text in read] == ["Hm" * bool(tags), "So"]
