"""The GPU path against the card's own limits and against torch, with random weights.

It needs no download. Exits with 1 if a target is missed, or a result is wrong.
"""

import argparse
import importlib
import os
import sys
from pathlib import Path

from on_gpu.card import Card
from report import Targets, describe_machine

from splitserve.core.utils.errors import SetupError

PARTS = {
    "steps": "on_gpu.llama",
    "serving": "on_gpu.serving",
    "layers": "on_gpu.layers",
    "transformers": "on_gpu.against_transformers",
}


def measure(part: str, targets: Targets, is_toy: bool) -> None:
    if is_toy:
        os.environ["TRITON_INTERPRET"] = "1"
    card = Card(is_toy)
    print(f"{card.name}, with {describe_machine()}", flush=True)
    importlib.import_module(PARTS[part]).measure(card, targets)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=PARTS, default="steps")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures here too")
    toy = "run toy sizes with no GPU, to check this script. The figures mean nothing"
    parser.add_argument("--dry-run", action="store_true", help=toy)
    arguments = parser.parse_args()
    targets = Targets(arguments.json, are_judged=not arguments.dry_run)
    measure(arguments.part, targets, arguments.dry_run)
    return int(bool(targets.num_missed or targets.problems))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except SetupError as error:
        sys.exit(f"Error: {error}")
