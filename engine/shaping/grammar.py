"""Following a compiled grammar."""

import time
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from ...core.errors import invalid
from .edits import Edits
from .shaper import Shaper

if TYPE_CHECKING:
    from llguidance import LLMatcher

# Masks are computed inside the step. Most take well under a millisecond, but those of an ambiguous
# grammar grow with the cube of the output's length.
_SECONDS_TO_START = 0.5
_SECONDS_PER_TOKEN = 0.02


@dataclass
class Grammar(Shaper):
    param: str  # the field that it came in
    matcher: "LLMatcher"
    time_left_s: float = _SECONDS_TO_START

    def observe(self, token_ids: list[int], index: int) -> None:
        start = time.thread_time()
        self.matcher.consume_token(token_ids[index])
        self._spend(time.thread_time() - start - _SECONDS_PER_TOKEN)

    def edit(self, token_ids: list[int], edits: Edits) -> None:
        start = time.thread_time()
        mask = self.matcher.compute_bitmask()
        self._spend(time.thread_time() - start)
        if self.matcher.is_error():
            cause = " ".join(self.matcher.get_error().split())[:300]
            raise invalid(self.param, f"cannot be followed any further: {cause}")
        size_bytes = edits.mask_size_bytes
        edits.masks[edits.line] = mask[:size_bytes].ljust(size_bytes, b"\0")

    def fork(self) -> Self:
        return replace(self, matcher=self.matcher.deep_copy())

    def _spend(self, time_s: float) -> None:
        self.time_left_s = min(self.time_left_s - time_s, _SECONDS_TO_START)
        if self.time_left_s < 0:
            limit = f"{1000 * _SECONDS_PER_TOKEN:.0f} ms a token"
            raise invalid(self.param, f"is too ambiguous: following it takes over {limit}")
