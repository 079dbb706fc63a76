"""splitserve against OpenVINO GenAI and the machine's limits. Exits with 1 if a target is missed.

All run on the cores that this process may use (see `taskset`), and take turns. Every figure is
taken through HTTP, by the load tester. It needs Linux, `unshare` and a C++ compiler, and installs
OpenVINO with its exporter (6 GB) under ~/.cache.
"""

import argparse
import json
import sys
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import hand_off
import overhead
import perplexity
from peers import latency, openvino_peer, speed
from peers.contenders import Servers
from peers.rows import Row
from report import Targets, describe_machine

from splitserve.cli.bench.output import check_outputs
from splitserve.core.utils.errors import SetupError
from splitserve.core.utils.machine import usable_cpus
from splitserve.models.config.checkpoint import find_checkpoint

MODELS = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")]
RACES = {
    "decode": speed.decode,
    "prefill": speed.prefill,
    "throughput": speed.throughput,
    "latency": latency.under_load,
}
PARTS = [*RACES, "hand-off", "perplexity", "overhead"]


def compare(model: str, options: argparse.Namespace, targets: Targets) -> Iterator[Row]:
    servers = Servers(find_checkpoint(model), options.url)
    for part, race in RACES.items():
        if part in options.parts:
            try:
                yield from race(servers, options.rounds, targets)
            finally:
                servers.stop()
    print()
    if "hand-off" in options.parts:
        hand_off.run(model, targets)
    if "perplexity" in options.parts:
        perplexity.run(model, targets)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--rounds", type=int, default=3, help="Short measurements take multiples.")
    parser.add_argument("--json", type=Path, help="Where the figures go, for plot.py.")
    guest = "A server of your own that has the same model, such as llama.cpp's. Repeatable."
    parser.add_argument("--url", action="append", default=[], help=guest)
    options = parser.parse_args()
    if options.url and len(options.models) > 1:
        parser.error("--url needs one model to be named: the one that its server has")
    if options.rounds < 1 or not all("://" in url for url in options.url):
        parser.error("--rounds must be at least 1, and --url like http://HOST:PORT")

    check_outputs({"--json": options.json}, [])

    targets, results = Targets(), {}
    cores = len(usable_cpus())
    print(f"{cores} cores of {describe_machine()}, OpenVINO GenAI {openvino_peer.VERSION}")
    for model in options.models:
        print(f"\n{model}", flush=True)
        for row in compare(model, options, targets):
            results.setdefault(model, []).append(asdict(row))
            if options.json:  # as they come, so that a later failure loses none
                options.json.write_text(json.dumps(results, indent=1))
    if "overhead" in options.parts:
        overhead.run(targets)
    return min(1, targets.num_missed)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except SetupError as error:
        sys.exit(f"Error: {error}")
