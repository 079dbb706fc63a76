"""The stages, and how they share ten minutes."""

from collections.abc import Sequence
from typing import NamedTuple

from .manifest import KitError

TOTAL_S = 570  # which leaves time to kill the last stage
_MOST_BUDGETS = 3


class Stage(NamedTuple):
    name: str
    budget_s: float
    description: str


USUAL = (
    Stage("install", 30, "record the card, versions, copy bandwidth and matrix rate"),
    Stage("smoke", 50, "a tiny model with graphs; `doctor`, whose NIXL pull must succeed"),
    Stage("kernels", 150, "tests/cuda, but for the fleets"),
    Stage("fleets", 80, "the fleet tests: pulls, release and resume, a killed source"),
    Stage("steps", 100, "time attention and whole steps on Llama-3-8B's shapes"),
    Stage("serving", 80, "`up` and `bench`, split and mixed, on 8 layers of those shapes"),
    Stage("layers", 50, "a layer each of Qwen3-30B-A3B and DeepSeek-V3 FP8, against torch"),
)
OPTIONAL = (
    Stage("transformers", 200, "time transformers' generate and generate_batch"),
    Stage("sanitizer", 300, "the kernel tests under compute-sanitizer"),
)
STAGES = USUAL + OPTIONAL


def choose(words: Sequence[str]) -> list[Stage]:
    """By name or number, in their usual order."""
    known = {key: each for number, each in enumerate(STAGES) for key in (each.name, str(number))}
    if unknown := [word for word in words if word not in known]:
        raise KitError(
            f"There is no stage {', '.join(map(repr, unknown))}. "
            f"Choose from {', '.join(each.name for each in STAGES)}, or 0 to {len(STAGES) - 1}."
        )
    return [each for each in STAGES if each in map(known.get, words)] if words else list(USUAL)


def time_allowed_s(budgets_s: Sequence[float], left_s: float) -> float:
    """For the first of these stages: whatever the others' budgets leave, up to a limit.

    If there is not time for all the budgets, each is cut in proportion.
    """
    own_s, total_s = budgets_s[0], sum(budgets_s)
    share_s = max(left_s * own_s / total_s, left_s - (total_s - own_s))
    return max(0, min(share_s, _MOST_BUDGETS * own_s))
