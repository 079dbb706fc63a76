"""Draws the README's plot from what `vs_peers.py --json` wrote."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from peers.rows import PEER_NAMES

from splitserve.loadtest.charts import bar_chart

OURS = "splitserve, default fleet"
GROUPS = {
    "stream": "One stream\n(tokens/s)",
    "prefill": "Prefill of 1,500\n(tokens/s)",
    "clients": "16 clients\n(tokens/s)",
    "gap": "Steadiness beside long\nprompts (1 / p99 gap)",
    "goodput": "Goodput\n(requests/s)",
}


def against_best_peer(key: str, figure: dict[str, Any]) -> dict[str, float]:
    """From the ratios that the targets are judged on, turned so that higher is better."""
    ratios = {name: ratio for name, ratio in figure["ratios"].items() if name in PEER_NAMES}
    if key == "goodput":  # whose ratio is only a bound if a peer passed at no rate
        ours, scores = figure["rounds"]["default"][0], {n: figure["rounds"][n][0] for n in ratios}
    else:
        ours, scores = 1, {name: r if key == "gap" else 1 / r for name, r in ratios.items()}
    best = max(scores.values(), default=0)
    return {name: score / best for name, score in {OURS: ours, **scores}.items()} if best else {}


def draw(model: str, figures: dict[str, Any]) -> str:
    groups = {GROUPS[key]: against_best_peer(key, figures[key]) for key in GROUPS if key in figures}
    if not (groups := {label: scores for label, scores in groups.items() if scores}):
        sys.exit(f"Error: {model} has no figure beside a peer's.")
    series = {name: [each.get(name) for each in groups.values()] for name in (OURS, *PEER_NAMES)}
    title = f"{Path(model).name} with 16-bit weights, on the same cores"
    unit = "Against the best peer. Higher is better."
    return bar_chart(title, list(groups), series, unit=unit, width=920)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", type=Path)
    parser.add_argument("svg", type=Path)
    parser.add_argument("--model", help="The default is the first in the file.")
    options = parser.parse_args()
    results = json.loads(options.json.read_text())
    if (model := options.model or next(iter(results))) not in results:
        parser.error(f"{options.json} has only {', '.join(results)}")
    options.svg.write_text(draw(model, results[model]["figures"]))
