"""A reply's reasoning: which tags a model puts around it, and splitting it from the rest."""

import re
from typing import NamedTuple, get_args

from splitserve.v1.inference_pb2 import Request

from ...core.config.settings import ReasoningParser
from .detokenizer import start_of_partial_match
from .tool_parsers.format import TEXT, Speller, TokenOf

PROMPT_TAIL = 24  # tokens that are enough for a tag, even at one for each letter
AFTER_REASONING = r"/\n{0,3}/"  # in a grammar. MiniMax M2 writes three before a call.


class Tags(NamedTuple):
    opening: str
    closing: str

    @property
    def markers(self) -> tuple[str, ...]:
        """The parts for which a tokenizer may have a single token."""
        return tuple(re.sub(r"\w+$", "", tag) for tag in self)


_THINK, _GEMMA = Tags("<think>", "</think>"), Tags("<|channel>thought", "<channel|>")
MISTRAL_TAGS = Tags("[THINK]", "[/THINK]")
_OTHER_TAGS: dict[str, Tags | None] = {"mistral": MISTRAL_TAGS, "gemma4": _GEMMA}
_OTHER_TAGS |= dict.fromkeys(("openai_gptoss", "hf", "none"))  # the first two have layouts
TAGS: dict[ReasoningParser, Tags | None] = {
    name: _OTHER_TAGS.get(name, _THINK) for name in get_args(ReasoningParser)
}


def tags_of(template: str) -> Tags | None:
    known = (_GEMMA, _THINK, MISTRAL_TAGS)
    return next((tags for tags in known if any(tag in template for tag in tags)), None)


def is_asked_for(request: Request) -> bool:
    config = request.output_config
    return config.split_reasoning if config.HasField("split_reasoning") else bool(request.messages)


def stays_in_text(request: Request) -> bool:
    """Whether it is a chat whose reasoning stays in the text. Calls in that still do not count."""
    is_chat = bool(request.messages) or request.output_config.starts_text
    return is_chat and not is_asked_for(request)


class Reasoning:
    """Splits off the reasoning that starts a reply. Line breaks beside its tags are dropped."""

    def __init__(self, tags: Tags, is_open: bool) -> None:
        """`is_open` if the prompt has the opening tag."""
        self.tags = tags
        self.is_open = is_open
        self._read = self._read_start
        self._held = self._found = ""
        self._is_at_edge = True  # no text has followed the last tag

    def lead_in(self, token_of: TokenOf) -> str:
        """The grammar rules for `GuidedDecodingParams.lead_in`, which match the reasoning."""
        spell, rule = Speller(self.tags.markers, token_of), f"thought {AFTER_REASONING}"
        if not self.is_open:  # GLM-4.5 starts with a line break
            openings = " | ".join(spell(start + self.tags.opening) for start in ("", "\n"))
            rule = f"(({openings}) {rule})?"
        return f"lead_in: {rule}\n{spell.up_to('thought', self.tags.closing)}\n{TEXT}"

    def add(self, text: str) -> str:
        """Returns the text that is now known not to be reasoning."""
        self._held += text
        return self._read()

    def flush(self) -> str:
        held, self._held = self._held, ""
        if self.is_open:
            self._found += held.strip("\n") if self._is_at_edge else held
        return "" if self.is_open else held

    def take(self) -> str:
        """The reasoning since the last call."""
        found, self._found = self._found, ""
        return found

    def _read_start(self) -> str:
        start = self._held.lstrip()
        if start.startswith(self.tags.opening):
            self._held, self.is_open = start.removeprefix(self.tags.opening), True
        elif self.tags.opening.startswith(start):
            return ""
        self._is_at_edge = self.is_open
        self._read = self._read_reasoning if self.is_open else self._read_rest
        return self._read()

    def _read_reasoning(self) -> str:
        self._skip_line_breaks()
        inside, is_closed, rest = self._held.partition(self.tags.closing)
        if not is_closed:
            inside = inside[: start_of_partial_match(inside, self.tags.closing)]
        self._found += (inside := inside.rstrip("\n"))
        if not is_closed:
            self._held = self._held[len(inside) :]
            return ""
        self._held, self._read, self.is_open, self._is_at_edge = rest, self._read_rest, False, True
        return self._read()

    def _read_rest(self) -> str:
        self._skip_line_breaks()
        held, self._held = self._held, ""
        return held

    def _skip_line_breaks(self) -> None:
        if self._is_at_edge:
            self._held = self._held.lstrip("\n")
            self._is_at_edge = not self._held


class VerbatimReasoning(Reasoning):
    """Loses no text: the tags are part of the reasoning, and no line break is dropped."""

    def add(self, text: str) -> str:
        found, unread = self._found, self._held + text
        rest = super().add(text)
        self._found = found + unread[: len(unread) - len(self._held) - len(rest)]
        return rest

    def flush(self) -> str:
        self._is_at_edge = False
        return super().flush()

    def _read_rest(self) -> str:
        self._is_at_edge = False
        return super()._read_rest()
