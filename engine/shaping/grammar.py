"""Following a compiled grammar."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from ...core.errors import invalid
from .edits import Edits
from .shaper import Shaper

if TYPE_CHECKING:
    from llguidance import LLMatcher


@dataclass
class Grammar(Shaper):
    param: str  # the field that it came in
    matcher: "LLMatcher"

    def observe(self, token_ids: list[int], index: int) -> None:
        self.matcher.consume_token(token_ids[index])

    def edit(self, token_ids: list[int], edits: Edits) -> None:
        mask = self.matcher.compute_bitmask()
        if self.matcher.is_error():
            cause = " ".join(self.matcher.get_error().split())[:300]
            raise invalid(self.param, f"cannot be followed any further: {cause}")
        size_bytes = -(-edits.vocab_size // 32) * 4
        edits.masks[edits.line] = mask[:size_bytes].ljust(size_bytes, b"\0")

    def fork(self) -> Self:
        return type(self)(self.param, self.matcher.deep_copy())
