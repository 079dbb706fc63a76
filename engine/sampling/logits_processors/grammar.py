"""Following a compiled grammar, within the time that its request and its tenant have for that."""

import time
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Self

from ....core.utils.errors import RequestError, invalid, overloaded
from ...types.logits_processor import LogitsProcessor
from ...types.logits_update import LogitsUpdate

if TYPE_CHECKING:
    from llguidance import LLMatcher

# Masks are computed inside the step, so every other request waits for them. An ordinary one takes
# up to a quarter of the usual time, but an ambiguous grammar's grow with the cube of the output.
_USUAL_S_PER_VOCAB_TOKEN = 50e-9
_LEAST_USUAL_S = 0.001
_SECONDS_TO_START = 0.5
_SECONDS_PER_STEP = 0.02
_LIMIT = f"{1000 * _SECONDS_PER_STEP:.0f} ms a step"


def usual_time_s(vocab_size: int) -> float:
    """What a sequence may take for each token, before that comes out of any budget."""
    return max(_LEAST_USUAL_S, vocab_size * _USUAL_S_PER_VOCAB_TOKEN)


@dataclass(eq=False)
class TimeBudget:
    left_s: float = _SECONDS_TO_START
    in_step_s: float = 0.0  # what this step has taken so far, beyond the usual

    def spend(self, time_s: float) -> None:
        self.left_s = min(self.left_s - time_s, _SECONDS_TO_START)

    def top_up(self, update: LogitsUpdate) -> None:
        """Once for each step, however many sequences share it."""
        if self not in update.topped_up:
            update.topped_up.add(self)
            self.in_step_s = 0.0
            self.left_s = min(max(0, self.left_s) + _SECONDS_PER_STEP, _SECONDS_TO_START)


@dataclass
class Grammar(LogitsProcessor):
    """Its forks, which are a request's sequences and beams, share its budgets."""

    param: str  # the field that it came in
    matcher: "LLMatcher"
    usual_s: float
    tenants_budget: TimeBudget
    budget: TimeBudget = field(default_factory=TimeBudget)
    observed_s: float = 0.0  # for the last token

    def observe(self, token_ids: list[int], index: int) -> None:
        start = time.thread_time()
        self.matcher.consume_token(token_ids[index])
        self.observed_s = time.thread_time() - start
        self._spend(self.observed_s - self.usual_s)

    def process(self, token_ids: list[int], update: LogitsUpdate) -> None:
        shared = self.tenants_budget
        self.budget.top_up(update)
        shared.top_up(update)
        if shared.left_s < -_SECONDS_TO_START:  # its requests are failing, but each too late
            raise _too_many()
        start = time.thread_time()
        mask = self.matcher.compute_bitmask()
        time_s = time.thread_time() - start
        shared.spend(excess_s := time_s + self.observed_s - self.usual_s)
        self._spend(time_s)
        self.budget.in_step_s += excess_s
        if shared.left_s < 0 and excess_s > 0:  # a retry can help only if others took the time
            raise self._too_slow() if self.budget.in_step_s > _SECONDS_PER_STEP else _too_many()
        if self.matcher.is_error():
            cause = " ".join(self.matcher.get_error().split())[:300]
            raise invalid(self.param, f"cannot be followed any further: {cause}")
        size_bytes = update.mask_size_bytes
        update.masks[update.line] = mask[:size_bytes].ljust(size_bytes, b"\0")

    def fork(self) -> Self:
        return replace(self, matcher=self.matcher.deep_copy())

    def _spend(self, time_s: float) -> None:
        self.budget.spend(time_s)
        if self.budget.left_s < 0:
            raise self._too_slow()

    def _too_slow(self) -> RequestError:
        problem = f"following it takes over {_LIMIT}, for all the request's sequences"
        return invalid(self.param, f"is too ambiguous: {problem}")


def _too_many() -> RequestError:
    return overloaded(f"Following the grammars of your requests takes over {_LIMIT} on a worker.")
