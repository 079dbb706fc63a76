"""Whether a fleet's weights fit this machine's GPUs, found out before any are loaded."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ..core.config.settings import ROLES, Role, Settings, WorkerSettings
from ..core.utils import gpus
from ..core.utils.errors import SetupError
from ..core.utils.gpus import Gpu
from .local import Placement, count_workers, share_out

logger = logging.getLogger(__name__)

Weigh = Callable[[WorkerSettings], Sequence[int]]
"""The bytes of a worker's weights, on each of its ranks."""

# Beside its weights, a rank needs a CUDA context and some working memory. Where we chose its share
# of a card, it should also have room for its fullest step, its graphs and a useful pool.
_LEAST_SPARE_BYTES = 10**9
_SPARE_SHARE_OF_WEIGHTS = 0.15
_LEAST_SPARE_BYTES_IF_SHARED = 3 * 10**9  # a step's needs follow the widths more than the weights

_TOO_LARGE = (
    "Use a quantized checkpoint or `quantization: int8`, more GPUs for each worker "
    "(tensor_parallel_size), or `--device cpu`."
)


class _RankOnGpu(NamedTuple):
    """One rank of a worker, and its share of a GPU."""

    role: Role
    gpu: Gpu
    weight_bytes: int
    share: float
    is_share_ours: bool

    @property
    def spare_bytes(self) -> float:
        if not self.is_share_ours or self.share == 1:
            return _LEAST_SPARE_BYTES
        by_weights = _LEAST_SPARE_BYTES + _SPARE_SHARE_OF_WEIGHTS * self.weight_bytes
        return max(by_weights, _LEAST_SPARE_BYTES_IF_SHARED)


class _Attempt(NamedTuple):
    placements: list[Placement]
    by_card: list[list[_RankOnGpu]]
    problem: str


def place_fleet(settings: Settings, cards: Sequence[Gpu], weigh: Weigh) -> list[Placement]:
    """Places `up`'s workers. If no counts are given and a split does not fit, one is mixed."""
    counts = count_workers(settings)
    asked = _find_placement(settings, counts, cards, weigh)
    if not asked.problem:
        for sharers in asked.by_card:
            if len(sharers) > 1:
                logger.warning("%s", _describe_sharing(sharers))
        return asked.placements
    has_counts = any(f.num_instances is not None or f.urls for f in settings.fleets.values())
    hint = "Start one worker for both phases, with `--mixed 1`."
    if not has_counts and (lost := ", ".join(_unused_by_mixed(settings))):
        hint += f" It takes the settings of mixed_servers, and so not {lost}."
    elif not has_counts:
        placements = check_gpu_memory(settings, _only_one("mixed"), cards, weigh, hint)
        logger.warning("%s So one mixed worker runs both phases, with no split.", asked.problem)
        return placements
    raise SetupError(f"{asked.problem} {_hint(settings, counts, cards, weigh, hint)}")


def check_gpu_memory(
    settings: Settings, counts: dict[Role, int], cards: Sequence[Gpu], weigh: Weigh, hint: str
) -> list[Placement]:
    """Places exactly these workers. `hint` is shown if they do not fit, but one alone would."""
    attempt = _find_placement(settings, counts, cards, weigh)
    if attempt.problem:
        raise SetupError(f"{attempt.problem} {_hint(settings, counts, cards, weigh, hint)}")
    return attempt.placements


def _only_one(role: Role) -> dict[Role, int]:
    return {each: int(each == role) for each in ROLES}


def _find_placement(
    settings: Settings, counts: dict[Role, int], cards: Sequence[Gpu], weigh: Weigh
) -> _Attempt:
    """Tries all the GPUs, then ever fewer of the largest. If none fits, returns the first try."""
    workers: dict[Role, WorkerSettings] = {
        role: worker
        for role, worker in settings.workers.items()
        if counts[role] and _takes_gpus(worker, cards)
    }
    widest = max((worker.layout.num_ranks for worker in workers.values()), default=1)
    if widest > len(cards):  # the worker itself says best why it cannot start
        workers = {}
    weights: dict[Role, Sequence[int]] = {role: weigh(worker) for role, worker in workers.items()}
    first = _attempt(settings, counts, cards, weights)
    largest = sorted(cards, key=lambda gpu: -gpu.memory_bytes)
    for count in range(len(cards), widest - 1, -1) if first.problem else ():
        if not (other := _attempt(settings, counts, largest[:count], weights)).problem:
            return other
    return first


def _takes_gpus(worker: WorkerSettings, cards: Sequence[Gpu]) -> bool:
    if not cards or not worker.may_use_gpu or not all(gpu.memory_bytes for gpu in cards):
        return False
    return worker.device == "cuda" or worker.kernels == "triton" or any(g.is_usable for g in cards)


def _attempt(
    settings: Settings,
    counts: dict[Role, int],
    cards: Sequence[Gpu],
    weights: Mapping[Role, Sequence[int]],
) -> _Attempt:
    by_name = {gpu.name: gpu for gpu in cards}
    placements = share_out(settings, counts, list(by_name))
    by_card: dict[str, list[_RankOnGpu]] = {name: [] for name in by_name}
    for role, worker, environment in placements:
        is_ours = "gpu_memory_share" not in settings.workers[role].model_fields_set
        names = environment.get(gpus.VARIABLE, "").split(",")
        for name, size in zip(names, weights.get(role, ()), strict=False):
            rank = _RankOnGpu(role, by_name[name], size, worker.gpu_memory_share, is_ours)
            if _takes_gpus(worker, [rank.gpu]):
                by_card[name].append(rank)
    problems = (problem for sharers in by_card.values() for problem in _problems(sharers))
    return _Attempt(placements, list(by_card.values()), next(problems, ""))


def _problems(sharers: Sequence[_RankOnGpu]) -> Iterator[str]:
    """Yields each reason why the ranks that share one GPU do not fit on it."""
    for each in sharers:
        gpu, share_bytes = each.gpu, each.share * each.gpu.memory_bytes
        if each.weight_bytes + each.spare_bytes <= share_bytes:
            continue
        has = f"GPU {gpu.name} has {_gb(gpu.memory_bytes)}"
        if not each.is_share_ours:
            has += f", of which gpu_memory_share ({each.share:g}) gives it {_gb(share_bytes)}"
        elif len(sharers) > 1:
            has += f" for {len(sharers)} workers, which leaves it {_gb(share_bytes)}"
        elif each.share < 1:
            has += f", and another of its cards is shared, which leaves it {_gb(share_bytes)}"
        yield (
            f"The {each.role} server needs {_gb(each.weight_bytes)} for its weights and "
            f"{_gb(each.spare_bytes)} beside them, but {has}."
        )
    # The user's own shares may add up to more than the card.
    needed_bytes = sum(each.weight_bytes + _LEAST_SPARE_BYTES for each in sharers)
    if sharers and needed_bytes > (gpu := sharers[0].gpu).memory_bytes:
        yield (
            f"The {len(sharers)} workers on GPU {gpu.name} need {_gb(needed_bytes)} for their "
            f"weights and CUDA contexts, but it has {_gb(gpu.memory_bytes)}."
        )


def _hint(
    settings: Settings, counts: dict[Role, int], cards: Sequence[Gpu], weigh: Weigh, hint: str
) -> str:
    """Chooses a hint. `hint` applies only if a worker would fit with the GPUs to itself."""
    roles: list[Role] = [role for role in ROLES if counts[role]]
    whole = {
        role: worker.model_copy(update={"gpu_memory_share": 1.0})
        for role, worker in settings.workers.items()
    }
    unshared = settings.model_copy(update={"workers": whole})
    for role in roles:
        if _find_placement(unshared, _only_one(role), cards, weigh).problem:
            return _TOO_LARGE
    if sum(counts.values()) == 1:
        return "Raise gpu_memory_share."
    if any("gpu_memory_share" in settings.workers[role].model_fields_set for role in roles):
        return f"Change gpu_memory_share, or {hint[0].lower()}{hint[1:]}"
    return hint


def _unused_by_mixed(settings: Settings) -> Iterator[str]:
    """Yields the user's settings for a split fleet that a mixed worker would not use."""
    if settings.router.auto_balance_config.enable:
        yield "auto_balance_config"
    for part in (settings.workers, settings.fleets):
        kept = dict(_leaves(part["mixed"].model_dump()))
        for role in ("context", "generation"):
            for path, value in _leaves(part[role].model_dump(exclude_unset=True)):
                if kept.get(path) != value:
                    yield f"{role}_servers.{path}"


def _leaves(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _describe_sharing(sharers: Sequence[_RankOnGpu]) -> str:
    gpu, roles = sharers[0].gpu, ", ".join(rank.role for rank in sharers)
    weight_bytes = sum(rank.weight_bytes for rank in sharers)
    return (
        f"GPU {gpu.name} is shared by {len(sharers)} workers ({roles}). They take turns on the "
        f"chip, and their copies of the weights take {_gb(weight_bytes)} of its "
        f"{_gb(gpu.memory_bytes)}."
    )


def _gb(size_bytes: float) -> str:
    return f"{size_bytes / 1e9:.1f} GB"
