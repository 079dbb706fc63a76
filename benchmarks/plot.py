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
    "stream": "Speed of one stream",
    "prefill": "Speed of a prefill\nof 1,500 tokens",
    "clients": "Throughput\nof 16 clients",
    "goodput": "Goodput",
    "gap": "p99 gap beside long\nprompts (lower is better)",
}


def against_best_peer(key: str, figure: dict[str, Any]) -> dict[str, float]:
    """From the ratios that the targets are judged on, which are ours over each peer's."""
    ratios = {name: ratio for name, ratio in figure["ratios"].items() if name in PEER_NAMES}
    if not ratios:
        return {}
    ours = (max if key == "gap" else min)(ratios.values())
    if key == "goodput":  # which may be 0 on either side
        rates = {name: figure["rounds"][name][0] for name in ratios}
        return {OURS: ours} | {name: r and r / max(rates.values()) for name, r in rates.items()}
    return {OURS: ours} | {name: ours / ratio for name, ratio in ratios.items()}


def draw(model: str, figures: dict[str, Any]) -> str:
    groups = {GROUPS[key]: against_best_peer(key, figures[key]) for key in GROUPS if key in figures}
    if not (groups := {label: scores for label, scores in groups.items() if scores}):
        sys.exit(f"Error: {model} has no figure beside a peer's.")
    series = {name: [each.get(name) for each in groups.values()] for name in (OURS, *PEER_NAMES)}
    title = f"{Path(model).name} with 16-bit weights, on the same cores"
    unit = "As ratios to the best peer."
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
    if any(row["verdict"] == "not judged" for row in results[model]["targets"].values()):
        parser.error(f"{options.json} has figures from --quick, which mean nothing")
    options.svg.write_text(draw(model, results[model]["figures"]))
