"""How fast KV moves between workers of different shapes, against two of one rank each.

Exits with 1 if a target is missed.
"""

import argparse
import statistics
import sys

from hand_off import PROMPT_LENGTH, measure_hand_off
from report import Targets, describe_machine

from splitserve.core.config.settings import DEFAULT_MODEL

_ALIKE = "1P1D"
_SPLITS = ("1P:tp3+1D", "1P+1D:tp3", "1P:pp2+1D:pp3", "1P:tp3+1D:pp2")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--fleets", default=",".join(_SPLITS), help="as for `splitserve bench`")
    arguments, targets = parser.parse_args(), Targets()
    print(f"{arguments.model} on {describe_machine()}; pulls of {PROMPT_LENGTH} tokens")

    def measure(split: str) -> float:
        figures = measure_hand_off(arguments.model, split=split)
        speed = figures.size_bytes / figures.pull_s / 1e9
        print(f"{split:<20}{1e3 * figures.pull_s:6.1f} ms {speed:6.2f} GB/s", flush=True)
        return speed

    before = measure(_ALIKE)
    speeds = {split: measure(split) for split in arguments.fleets.split(",")}
    alike = statistics.mean([before, measure(_ALIKE)])
    for split, speed in speeds.items():
        targets.at_least(f"{split}, against {_ALIKE}", 100 * speed / alike, 50, "%")
    return min(1, targets.num_missed)


if __name__ == "__main__":
    sys.exit(main())
