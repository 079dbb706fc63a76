"""Prompts in English. Random tokens make a model repeat itself, which flatters any drafter."""

import random
from collections.abc import Iterable
from dataclasses import dataclass
from pydoc_data.topics import topics

from splitserve.loadtest.load.prompts import Prompt, UserPrompt
from splitserve.loadtest.load.workload import RequestSpec, Workload
from splitserve.models.config.checkpoint import Checkpoint
from splitserve.router.text.tokenizer import Tokenizer

_TASKS = (
    "Write a long essay about {}.",
    "Write a long story that involves {}.",
    "Tell a curious child all about {}, in detail.",
    "Write a long letter to a friend about {}.",
)
_SUBJECTS = (
    *("lighthouses", "the printing press", "honey bees", "a night train", "volcanoes", "chess"),
    *("baking bread", "the Silk Road", "coral reefs", "an old violin", "the Moon", "city parks"),
    *("migrating birds", "a winter market", "bridges", "public libraries", "tides", "map making"),
)
_ABOUT_A_PASSAGE = "Write a long essay for beginners on why this matters, with everyday examples."


def python_reference() -> str:
    """English prose with some code, which every Python has: the text behind `help("while")`."""
    return "\n".join(dict.fromkeys(topics.values()))


def spread_excerpts(text: str, count: int, length: int) -> str:
    """Joins excerpts of `length` characters, from evenly spread places."""
    stride = max(length, len(text) // count)
    return "\n".join(text[start : start + length] for start in range(0, len(text), stride))


@dataclass(frozen=True)
class Verbatim(UserPrompt):
    def render(self, content_seed: int, as_text: bool) -> Prompt:
        return self.content


def workload_of(prompts: Iterable[list[int]], max_tokens: int) -> Workload:
    return Workload(tuple(RequestSpec(Verbatim(ids), max_tokens) for ids in prompts))


class Prose:
    """Prompts as token ids, so that every server gets the same. Each run draws other ones."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        files = {path.name: path.read_bytes() for path in checkpoint.tokenizer_files()}
        self._tokenizer = Tokenizer(files, None)
        self._text = self._tokenizer.encode(python_reference(), False)
        self._seen: set[tuple[int, ...]] = set()

    def passage(self, length: int) -> list[int]:
        """No two begin with the same 8 tokens, so that no prefix cache helps."""
        while True:
            start = random.randrange(len(self._text) - length)
            if (beginning := tuple(self._text[start : start + 8])) not in self._seen:
                self._seen.add(beginning)
                return self._text[start : start + length]

    def question(self) -> list[int]:
        """A short chat that asks for a long answer."""
        task = random.choice(_TASKS).format(random.choice(_SUBJECTS))
        return self._tokenizer.encode(self._chat({"user": task}), False)

    def question_on_passage(self, length: int) -> list[int]:
        """The passage is the system message, since a default one would be a shared prefix."""
        chat = self._chat({"system": "PASSAGE", "user": _ABOUT_A_PASSAGE})
        before, after = (self._tokenizer.encode(part, False) for part in chat.split("PASSAGE"))
        return [*before, *self.passage(max(8, length - len(before) - len(after))), *after]

    def _chat(self, turns: dict[str, str]) -> str:
        messages = [{"role": role, "content": content} for role, content in turns.items()]
        return self._tokenizer.render_chat(messages, True, False, {})
