"""The default fleet against llama.cpp, vLLM and OpenVINO GenAI. Exits with 1 if a target is missed.

All run on the cores that this process may use (see `taskset`), take turns, and are called over
HTTP. It needs Linux, `unshare`, `ip` and a C++ compiler. The first run installs the peers under
~/.cache/splitserve-peers, and builds llama.cpp, which takes about ten minutes on two cores.
"""

import argparse
import json
import statistics
import sys
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from peers.comparison import Comparison
from peers.contenders import MIXED, PEERS, Contender, Servers
from peers.limits import MachineLimits, ModelCosts
from peers.rows import Figure, format_table, read_rows
from peers.sizes import LONG_PROMPT, QUICK, sizes_for
from report import describe_machine, write_json

from splitserve.cli.bench.output import check_outputs
from splitserve.core.utils.errors import SetupError
from splitserve.core.utils.machine import usable_cpus
from splitserve.models.config.checkpoint import Checkpoint, find_checkpoint

MODELS = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "1.7B")]
ROWS = list(read_rows({}))
RIVALS = {name.lower(): Contender(name) for name in (MIXED.name, *PEERS)}


def measure_limits(checkpoint: Checkpoint) -> tuple[float, float]:
    """The most tokens a second that the machine allows: for one stream, and for a long prompt."""
    costs, cores = ModelCosts.of(checkpoint), usable_cpus()
    machine = MachineLimits(costs.weight_bytes)
    bandwidth = statistics.median(machine.read_bytes_per_s(cores) for _ in range(5))
    flop_per_s = statistics.median(machine.flop_per_s(cores) for _ in range(5))
    decode = bandwidth / (costs.weight_bytes + 100 * costs.kv_bytes)
    prefill = LONG_PROMPT * flop_per_s / costs.prefill_flop(LONG_PROMPT)
    print(f"Memory reads at {bandwidth / 1e9:.1f} GB/s", end="")
    print(f", which allows one stream {decode:.1f} tokens/s in bfloat16 with no drafts.")
    print(f"The cores do {flop_per_s / 1e9:.0f} GFLOP/s", end="")
    print(f", which allows a prefill of {prefill:.0f} tokens/s in bfloat16.", flush=True)
    return decode, prefill


def compare(model: str, options: argparse.Namespace, results: dict[str, Any]) -> bool:
    """Returns whether nothing failed, and no target was missed."""
    started_s, checkpoint = time.perf_counter(), find_checkpoint(model)
    print(f"\n{model}", flush=True)
    decode_limit, prefill_limit = measure_limits(checkpoint)
    sizes = QUICK if options.quick else sizes_for(prefill_limit)
    sizes = sizes.with_rounds(options.rounds) if options.rounds else sizes
    kept = results.setdefault(model, {"figures": {}, "targets": {}})
    kept |= {"limits": {"stream": decode_limit, "prefill": prefill_limit}, "sizes": asdict(sizes)}

    def save(figures: dict[str, Figure]) -> None:
        # One that was only measured for another row's sake may lack some servers.
        unchosen = set(ROWS) - set(options.rows)
        kept["figures"] |= {key: asdict(f) for key, f in figures.items() if key not in unchosen}
        for key, row in read_rows(figures).items():
            if key in options.rows:
                verdict = "not judged" if options.quick else row.verdict
                kept["targets"][key] = asdict(row) | {"verdict": verdict}
        if options.json:
            write_json(options.json, results)

    rivals = [*(RIVALS[name] for name in options.servers), *map(Contender, options.url)]
    comparison = Comparison(Servers(checkpoint), sizes, options.rows, rivals, save)
    comparison.run()
    for figure in comparison.figures.values():
        figure.show()
    rows = [row for key, row in read_rows(comparison.figures).items() if key in options.rows]
    print(f"\n{model}, the default fleet. This took {time.perf_counter() - started_s:.0f} s.\n")
    print(format_table(rows, are_judged=not options.quick), flush=True)
    return not comparison.failed and (options.quick or all(r.verdict != "MISSED" for r in rows))


def read_results(path: Path | None) -> dict[str, Any]:
    if path is None or not path.exists():
        return {}
    try:
        results = json.loads(path.read_text())
        if all({"figures", "targets"} <= each.keys() for each in results.values()):
            return results
    except (ValueError, AttributeError):
        pass
    raise SetupError(f"{path} is not from this benchmark, so figures cannot be added to it.")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    rivals = "What the default fleet is compared with."
    parser.add_argument("--servers", nargs="*", choices=RIVALS, default=list(RIVALS), help=rivals)
    parser.add_argument("--rounds", type=int, help="The default depends on the model's speed.")
    parser.add_argument("--quick", action="store_true", help="Tiny sizes, which are not judged.")
    kept = "Where the figures go, for plot.py. It keeps those that are not measured again."
    parser.add_argument("--json", type=Path, help=kept)
    guest = "A server of your own that has the same model. It sets no target. Repeatable."
    parser.add_argument("--url", action="append", default=[], help=guest)
    options = parser.parse_args()
    if options.url and len(options.models) > 1:
        parser.error("--url needs one model to be named: the one that its server has")
    if not all("://" in url for url in options.url):
        parser.error("--url must be like http://HOST:PORT")
    if options.rounds is not None and options.rounds < 1:
        parser.error("--rounds must be at least 1")
    options.servers = list(dict.fromkeys(options.servers))
    check_outputs({"--json": options.json}, [])
    results = read_results(options.json)

    versions = ", ".join(f"{name} {peer.ENVIRONMENT.version}" for name, peer in PEERS.items())
    print(f"{len(usable_cpus())} cores of {describe_machine()}; {versions}")
    are_met = [compare(model, options, results) for model in options.models]
    return 0 if all(are_met) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except SetupError as error:
        sys.exit(f"Error: {error}")
