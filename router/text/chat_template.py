"""A model's chat template, and which conversations it takes. That is found out by trying.

A conversation's *shape* has a letter for each message:

    s system      a assistant        c one call     C one call and text
    d developer   e one with no text m many calls   M many calls and text
    u user        t a tool's answer
"""

import functools
import itertools
import re
from collections.abc import Iterable, Iterator

from ...core.tenancy.tenant_cache import TenantCache
from ...core.tenancy.tenants import current_tenant
from ...core.utils.errors import RequestError
from .image_parts import has_images, with_parts
from .schemas.parts import Json
from .tokenizer import Tokenizer
from .tool_parsers.parser import CallParser

SYSTEM_ROLES = ("system", "developer")

_LETTERS = {"system": "s", "developer": "d", "user": "u", "tool": "t"}
_ROLES = {letter: role for role, letter in _LETTERS.items()}
_MAX_KNOWN_SHAPES = 512

# Trial messages use these as text, since no template filter changes digits.
_MARK = re.compile(r"8675\d{6}")
_TOOL_NAME = "trial_tool"
_ARGUMENT = {"text": {"type": "string", "description": "A text."}}
_SCHEMA = {"type": "object", "properties": _ARGUMENT, "required": ["text"]}
_FUNCTION = {"name": _TOOL_NAME, "description": "A tool.", "parameters": _SCHEMA}
_TOOLS = [{"type": "function", "function": _FUNCTION}]
_COMMENT = re.compile(r"\{#.*?#\}", re.DOTALL)


def shape_of(messages: Iterable[Json]) -> str:
    return "".join(map(letter_of, messages))


def letter_of(message: Json) -> str:
    if (role := message["role"]) != "assistant":
        return _LETTERS[role]
    return ("aCM" if message["content"] else "ecm")[min(len(message.get("tool_calls", ())), 2)]


class ChatTemplate:
    """One of a model's templates: the one for requests with tools, or the one for the rest."""

    def __init__(self, tokenizer: Tokenizer, has_tools: bool) -> None:
        self.source = tokenizer.chat_template(has_tools)
        self._tokenizer = tokenizer
        self._trial_tools = _TOOLS if has_tools else []
        self._known_shapes = TenantCache[bool](_MAX_KNOWN_SHAPES)
        # A template that just prints any role does not show that the model knows this one.
        self.knows_developer = bool(
            re.search("""['"]developer['"]""", _COMMENT.sub("", self.source))
        )
        self._wants_parts = False  # for every message, and not only for those with images
        if not self._takes("u"):
            self._wants_parts = True  # as some vision models' do, even when served for text
            self._wants_parts = tokenizer.takes_images or self._takes("u")
        self.lists_tools = _TOOL_NAME in self._try([{"role": "user", "content": "Hi"}])

    def render(
        self, messages: list[Json], tools: list[Json], variables: Json, opens: bool, continues: bool
    ) -> str:
        """`opens` the assistant's turn, or `continues` the last message, or neither."""
        messages = [with_parts(m) if self._wants_parts or has_images(m) else m for m in messages]
        return self._tokenizer.render_chat(messages, opens, continues, variables, tools)

    @functools.cached_property
    def writes_unread_calls(self) -> bool:
        """Whether it renders tool calls in a format that the parser would not recognize."""
        question, turn, answer = _trial_messages("uct", itertools.count())
        _, _, rest = self._try([question, turn, answer]).partition(question["content"])
        name = turn["tool_calls"][0]["function"]["name"]
        parser = CallParser(self._tokenizer.call_format, {name: ""})
        parser.add(rest)
        parser.flush()
        return self.lists_tools and name in rest and not parser.calls

    def takes(self, shape: str) -> bool:
        if (answer := self._known_shapes.get(tenant := current_tenant.get(), shape)) is None:
            answer = self._known_shapes.put(tenant, shape, self._takes(shape))
        return answer

    def _takes(self, shape: str) -> bool:
        """Whether the prompt keeps all the text, with each later system message in its place.

        Moving one of those to the top would invalidate the cached prefix of all earlier turns.
        """
        numbers = itertools.count()
        messages = list(_trial_messages(shape, numbers))
        prompt = self._try(messages)
        places = {found[0]: found.start() for found in _MARK.finditer(prompt)}
        if len(places) != next(numbers) or (self._trial_tools and _TOOL_NAME not in prompt):
            return False
        turns = itertools.dropwhile(lambda m: m["role"] in SYSTEM_ROLES, messages)
        in_order = [places[m["content"]] for m in turns if m["role"] != "tool" and m["content"]]
        return in_order == sorted(in_order)

    def _try(self, messages: list[Json]) -> str:
        opens = bool(messages) and messages[-1]["role"] != "assistant"
        try:
            return self.render(messages, self._trial_tools, {}, opens, continues=False)
        except RequestError:
            return ""


template_of = functools.lru_cache(8)(ChatTemplate)


def _trial_messages(shape: str, numbers: Iterator[int]) -> Iterator[Json]:
    marks = (f"8675{number:06}" for number in numbers)
    for letter, answers in re.findall("([^t]?)(t*)", shape):
        count = max(2, len(answers)) if letter in ("m", "M") else int(letter in ("c", "C"))
        calls = [_trial_call(next(marks)) for _ in range(count)]
        if letter:
            content = "" if letter in "ecm" else next(marks)
            message = {"role": _ROLES.get(letter, "assistant"), "content": content}
            yield message | {"tool_calls": calls} if calls else message
        ids = itertools.cycle([call["id"] for call in calls] or ["unmatched"])
        for _ in answers:
            yield {"role": "tool", "content": next(marks), "tool_call_id": next(ids)}


def _trial_call(mark: str) -> Json:
    function = {"name": "trial_call", "arguments": {"text": mark}}
    return {"id": f"idx{mark[-6:]}", "type": "function", "function": function}
