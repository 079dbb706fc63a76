"""Logits processors that other packages register. A request names one, and never brings code."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any

from grpc import StatusCode

from ....core.utils.errors import RequestError, SetupError, first_line
from ...types.logits_processor import LogitsProcessor
from ...types.logits_update import LogitsUpdate

logger = logging.getLogger(__name__)

ENTRY_POINT_GROUP = "splitserve.logits_processors"

Processor = Callable[[list[int], list[int], Any], Any]
"""Takes the prompt, the output so far and a line of logits. Changes that, or returns another."""


def load_processors() -> dict[str, Processor]:
    processors = {}
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            processors[entry.name] = entry.load()
        except Exception as error:  # somebody else's import
            problem = f"{entry.name} ({entry.value}): {first_line(error)}"
            raise SetupError(f"Cannot load the logits processor {problem}.") from None
    return processors


@dataclass
class Plugin(LogitsProcessor):
    name: str
    function: Processor
    prompt_len: int

    def process(self, token_ids: list[int], update: LogitsUpdate) -> None:
        prompt, output = token_ids[: self.prompt_len], token_ids[self.prompt_len :]

        def run(logits: Any) -> None:
            try:
                if (processed := self.function(prompt, output, logits)) is not None:
                    logits.copy_(processed)
            except (Exception, SystemExit) as error:
                failed = f"The logits processor {self.name} failed"
                logger.error("%s with %s.", failed, type(error).__name__)  # it may quote the prompt
                message = f"{failed}: {first_line(error)}"
                raise RequestError(StatusCode.INTERNAL, message) from None

        update.functions[update.line] = run
