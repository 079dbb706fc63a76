"""How quick `plan` is, and what simulated balancing gains. Exits with 1 if a target is missed."""

import argparse
import itertools
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from report import Targets, describe_machine

from splitserve.cluster.process import SPLITSERVE
from splitserve.core.config.loading import load_settings
from splitserve.loadtest.load.limits import Slo
from splitserve.loadtest.load.prompts import Segment, SyntheticPrompt
from splitserve.loadtest.load.workload import RequestSpec, Workload, synthetic_workload
from splitserve.planner.costs.measure import Measurer
from splitserve.planner.costs.model import WorkerCosts
from splitserve.planner.fleet import Fleet
from splitserve.planner.simulation.run import simulate
from splitserve.planner.trial import Trial

_LLAMA_8B = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "intermediate_size": 14_336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
}
_NUM_WORKERS = 16
_SETS = ["device=cpu", "num_threads=1", "max_num_tokens=128"]
_SHAPES = [((300, 700), (10, 30)), ((20, 60), (150, 350))]  # tokens in, and out
_NUM_PHASES = 4


def time_a_plan(model: Path, trace: Path, targets: Targets) -> None:
    flags = ["--hardware=h100-sxm", "--devices=1000", f"--trace={trace}"]
    start = time.monotonic()
    subprocess.run([*SPLITSERVE, "plan", str(model), *flags], check=True)
    targets.at_most("Planning 1,000 GPUs", time.monotonic() - start, 60, "s")


def swinging_workload(swing: int) -> Workload:
    requests = list[RequestSpec]()
    for phase in range(_NUM_PHASES):
        for spec in synthetic_workload(swing, *_SHAPES[phase % 2], seed=phase).requests:
            prompt = SyntheticPrompt((Segment(str(len(requests)), spec.prompt.num_tokens or 0),))
            requests.append(RequestSpec(prompt, spec.max_tokens, phase * swing + spec.time_s))
    return Workload(tuple(requests))


def make_trial(costs: WorkerCosts, num_contexts: int, workload: Workload, balances: bool) -> Trial:
    """The limits are five times a lone long prompt's time, and twelve times a lone stream's gap."""
    prompt_s, step_s = costs.step_s(500, 1, 0, costs.pairs(0, 500)), costs.step_s(1, 1, 0, 0)
    limits = Slo(ttft_ms=5 * 1000 * prompt_s, itl_ms=12 * 1000 * step_s)
    balance = {"enable": balances, "ttft_ms": limits.ttft_ms, "itl_ms": limits.itl_ms}
    settings = load_settings(flags={"auto_balance_config": balance})
    given = settings.workers["mixed"]
    fleets = [
        Fleet.of("context", num_contexts, costs, given, 128),
        Fleet.of("generation", _NUM_WORKERS - num_contexts, costs, given, 128),
    ]
    return Trial(fleets, workload, limits, settings)


def compare_balancing(swing: int, targets: Targets) -> None:
    """With the costs of the default model on one of this machine's cores."""
    measurer = Measurer(load_settings(sets=_SETS).workers["mixed"], (), _SETS)
    (costs,), workload = measurer.measure(1).layouts, swinging_workload(swing)
    estimate = 0.4 * _NUM_WORKERS / costs.step_s(500, 1, 0, 0)
    best, best_count = 0.0, 0
    for count in sorted(range(1, _NUM_WORKERS), key=lambda count: abs(count - _NUM_WORKERS / 2)):
        trial = make_trial(costs, count, workload, balances=False)
        if (not best or trial.probe(best * 1.01)) and trial.search(best * 1.01 or estimate) > best:
            best, best_count = trial.goodput, count
    print(f"The best of all fixed splits has {best_count} context servers: {best:.2f} requests/s.")
    trial = make_trial(costs, _NUM_WORKERS // 2, workload, balances=True)
    rate = trial.search(1.3 * best)
    print(trial.limits)
    changes = simulate(trial.fleets, workload.at_rate(rate), trial.settings).role_changes
    num_turns = sum(a != b for (_, a), (_, b) in itertools.pairwise(changes))
    print(
        f"Balanced: {rate:.2f} requests/s, with a swing every {swing / rate:.0f} s. "
        f"In {_NUM_PHASES} phases it moved {len(changes)} workers, with {num_turns} turns."
    )
    targets.at_least("Simulated goodput, against the best fixed split's", rate / best, 1.3, "x")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trace", type=Path, help="Azure's. Without it, only balancing is tried.")
    parser.add_argument("--swing", type=int, default=3000, help="The requests in each phase.")
    arguments, targets = parser.parse_args(), Targets()
    print(describe_machine())
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(_LLAMA_8B))
        if arguments.trace:
            time_a_plan(Path(folder), arguments.trace, targets)
    compare_balancing(arguments.swing, targets)
    return min(1, targets.num_missed)


if __name__ == "__main__":
    sys.exit(main())
