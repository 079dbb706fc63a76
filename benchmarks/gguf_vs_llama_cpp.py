"""GGUF files against llama.cpp on the same file. Exits with 1 if a target is missed.

llama.cpp is built, and makes the files, as for vs_peers.py. Ours is the default fleet with its
drafts off, so both read every weight for every token. The servers take turns.
"""

import argparse
import functools
import sys
from collections.abc import Callable

import perplexity
from peers import llama_cpp_peer, speed
from peers.contenders import Contender, Server, Servers
from peers.prose import python_reference, workload_of
from peers.rows import Figure, median_ratio
from peers.sizes import LONG_PROMPT, PERPLEXITY_WINDOW
from report import Targets, describe_machine

from splitserve.core.config.settings import DEFAULT_MODEL
from splitserve.loadtest.load.workload import Workload
from splitserve.models.config.checkpoint import Checkpoint, find_checkpoint

_PARTS = ("decode", "prefill", "perplexity")
_STREAM_TOKENS = 128
_NUM_WINDOWS = 8


def race(
    servers: Servers,
    quant: str,
    title: str,
    measure: Callable[[Server, Workload], float],
    workloads: list[Workload],
) -> float:
    """Our rate over theirs."""
    ours = Contender("default", quantization=quant, drafts=False, is_gguf=True)
    rates: dict[Contender, list[float]] = {ours: [], Contender("llama.cpp", None, quant): []}
    for workload in workloads:
        for contender, own in rates.items():
            with servers.turn(contender) as server:
                own.append(measure(server, workload))
    figure = Figure(title, "tokens/s")
    figure.add({str(contender): own for contender, own in rates.items()})
    figure.show()
    return median_ratio(*rates.values())


def measure_speed(
    checkpoint: Checkpoint, quant: str, parts: list[str], num_rounds: int, targets: Targets
) -> None:
    prose, rounds = (servers := Servers(checkpoint)).prose, range(num_rounds)
    questions = [workload_of([prose.question() for _ in range(8)], _STREAM_TOKENS) for _ in rounds]
    prompts = [workload_of([prose.passage(LONG_PROMPT)], 1) for _ in rounds]
    races = {"decode": (speed.one_stream, questions), "prefill": (speed.prefill, prompts)}
    try:
        for part in filter(races.__contains__, parts):
            ratio = race(servers, quant, part.capitalize(), *races[part])
            targets.at_least(
                f"{part.capitalize()} of {quant}, against llama.cpp", ratio, 1, "times"
            )
    finally:
        servers.stop_all()


def measure_rounding(checkpoint: Checkpoint, quant: str, targets: Targets) -> None:
    """In float32, no product rounds its inputs."""
    file = find_checkpoint(str(llama_cpp_peer.prepare(checkpoint, quant)))
    text = python_reference(), PERPLEXITY_WINDOW, _NUM_WINDOWS
    score = functools.partial(perplexity.of_second_halves, file, None, *text)
    rounded, exact = score("bfloat16"), score("float32")
    name = f"Perplexity of {quant}: {rounded:.3f} over float32's {exact:.3f}"
    targets.at_most(name, 100 * (rounded / exact - 1), 1, "%")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--quants", nargs="+", default=["Q8_0", "Q4_K_M"])
    parser.add_argument("--parts", nargs="+", choices=_PARTS, default=_PARTS)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    print(describe_machine())
    checkpoint, targets = find_checkpoint(arguments.model), Targets()
    for quant in arguments.quants:
        measure_speed(checkpoint, quant, arguments.parts, arguments.rounds, targets)
        if "perplexity" in arguments.parts:
            measure_rounding(checkpoint, quant, targets)
    return min(1, targets.num_missed)


if __name__ == "__main__":
    sys.exit(main())
