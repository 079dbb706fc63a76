"""The files that `plan` writes: its result as JSON, the winner's config, and a plot of goodput."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import yaml

from ...core.config.settings import DECODING_ROLES, Settings
from ...loadtest.charts import xy_chart
from ..costs.hardware import GPUS_PER_HOST
from ..fleet import Fleet
from ..problem import Candidate, Point, Problem, SearchResult
from .causes import describe_bottleneck

FORMAT_VERSION = 1  # goes up when a key is removed or changes its meaning

_POINT_KEYS = (
    "rate",
    "share_met",
    "unserved_share",
    "p90_ttft_ms",
    "p90_itl_ms",
    "p90_tpot_ms",
    "cached_share",
    "num_requests",
)


def render_json(problem: Problem, result: SearchResult, notes: Sequence[str]) -> str:
    costs = problem.costs
    report = {
        "format_version": FORMAT_VERSION,
        "is_simulated": True,
        "model": costs.model,
        "costs": {"source": costs.source, "hardware": costs.hardware},
        "devices": result.winner.num_devices if problem.rate else problem.num_devices,
        "rate": problem.rate,
        "limits": asdict(problem.limits),
        "winner": _candidate(result.winner) if result.is_solved else None,
        "best_split": _candidate(result.best(is_split=True)),
        "best_mixed": _candidate(result.best(is_split=False)),
        "candidates": list(map(_candidate, result.candidates)),
        "splits": list(map(_candidate, result.splits)),
        "bottleneck": describe_bottleneck(result.winner),
        "load_changes": [
            {"load": load} | {key: getattr(point, key) for key in _POINT_KEYS}
            for load, point in result.load_changes.items()
        ],
        "notes": list(notes),
    }
    return json.dumps(report, allow_nan=False) + "\n"


def _candidate(candidate: Candidate | None) -> dict[str, Any] | None:
    if candidate is None:
        return None
    return {
        "name": candidate.name,
        **dict.fromkeys(DECODING_ROLES, 0),
        **{fleet.role: fleet.num_workers for fleet in candidate.fleets},
        "devices": candidate.num_devices,
        "goodput": candidate.goodput,
        "is_scaled": candidate.is_scaled,
        "shortfall": candidate.shortfall and _shortfall(candidate.shortfall),
        "settings": {fleet.role: _settings(fleet) for fleet in candidate.fleets},
    }


def _settings(fleet: Fleet) -> dict[str, Any]:
    drafts = fleet.settings.model_dump(include={"speculative_config"}, exclude_unset=True)
    return fleet.costs.settings | {"max_num_tokens": fleet.settings.max_num_tokens} | drafts


def _shortfall(point: Point) -> dict[str, Any]:
    return {
        "rate": point.rate,
        "share_met": point.share_met,
        "unserved_share": point.unserved_share,
        "misses": {name: miss._asdict() for name, miss in point.misses.items()},
    }


def render_config(candidate: Candidate, given: Settings, model: str) -> str:
    """A config for `up`, `up --ray` or the Helm chart, with the user's own settings in it."""
    tree: dict[str, Any] = {"model": model}
    tree |= given.router.model_dump(mode="json", exclude_unset=True)
    fleets = {fleet.role: fleet for fleet in candidate.fleets}
    for role in DECODING_ROLES:
        section: dict[str, Any] = {"num_instances": 0}
        if fleet := fleets.get(role):
            section["num_instances"] = fleet.num_workers
            section |= given.fleets[role].model_dump(include={"router"}, exclude_unset=True)
            own = fleet.settings.model_dump(mode="json", exclude_unset=True, exclude={"model"})
            section |= {key: value for key, value in own.items() if key not in tree}
            if fleet.costs.num_threads:
                section["device"] = "cpu"
            elif fleet.num_devices > GPUS_PER_HOST * fleet.num_workers:
                section.setdefault("ranks_per_host", GPUS_PER_HOST)
        tree[f"{role}_servers"] = section
    return yaml.safe_dump(tree, sort_keys=False)


def svg_plot(result: SearchResult) -> str:
    splits = [(each.fleets[0].num_workers, each.goodput) for each in result.splits]
    series = {"Split": splits} if splits else {}
    if mixed := result.best(is_split=False):
        end = max((count for count, _ in splits), default=1)
        series[f"Best mixed fleet, {mixed.name}"] = [(0, mixed.goodput), (end, mixed.goodput)]
    return xy_chart(
        "Simulated goodput", series, x_label="context servers", unit="requests/s", marks="both"
    )
