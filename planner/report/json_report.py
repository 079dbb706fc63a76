"""A search's result, for programs. docs/benchmarking.md explains the keys."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from ...core.config.settings import DECODING_ROLES
from ..problem import Problem
from ..result import Candidate, SearchResult
from .bottleneck import describe_bottleneck

FORMAT_VERSION = 1  # goes up when a key is removed or changes its meaning

_POINT_KEYS = ("rate", "share_met", "p90_ttft_ms", "p90_itl_ms", "cached_share")


def render_json(problem: Problem, result: SearchResult, notes: Sequence[str]) -> str:
    costs = problem.costs
    report = {
        "format_version": FORMAT_VERSION,
        "is_simulated": True,
        "model": costs.model,
        "costs": {"source": costs.source, "hardware": costs.hardware},
        "devices": problem.num_devices,
        "limits": asdict(problem.limits),
        "winner": _candidate(result.winner) if result.winner.goodput else None,
        "best_split": _candidate(result.best(is_split=True)),
        "best_mixed": _candidate(result.best(is_split=False)),
        "candidates": list(map(_candidate, result.candidates)),
        "splits": list(map(_candidate, result.splits)),
        "bottleneck": describe_bottleneck(result.winner),
        "load_changes": [
            {"load": load} | {key: getattr(point, key) for key in _POINT_KEYS}
            for load, point in result.load_changes.items()
        ],
        "notes": [*notes, *costs.notes],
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
        "settings": {
            fleet.role: fleet.costs.settings | {"max_num_tokens": fleet.settings.max_num_tokens}
            for fleet in candidate.fleets
        },
    }
