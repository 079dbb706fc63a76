"""Costs that are simple enough to check a simulation by hand."""

from dataclasses import replace

from splitserve.core.config.loading import load_settings
from splitserve.planner.costs.model import Costs, Curve, WorkerCosts
from splitserve.planner.fleet import Fleet

STEP_S, TOKEN_S, PULL_S = 0.010, 0.0002, 0.003
WORKER = WorkerCosts(
    by_tokens=Curve.line(STEP_S, TOKEN_S),
    by_sampled_rows=Curve.line(0, 0),
    key_s=0,
    pair_s=0,
    by_pulled_tokens=Curve.line(PULL_S, 0),
    kv_tokens=100_000,
    max_seq_len=8192,
)
COSTS = Costs("some/model", "a made-up GPU", "cuda", "measured", (WORKER,))


def fleets_of(*sets, chunk=512, costs=None, **counts):
    """And the router's settings."""
    settings, costs = load_settings(sets=sets), replace(WORKER, **costs or {})
    fleets = [Fleet.of(r, n, costs, settings.workers[r], chunk) for r, n in counts.items()]
    return fleets, settings
