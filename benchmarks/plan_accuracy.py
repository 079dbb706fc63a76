"""`plan`'s goodput against what `bench` measures. Exits with 1 if a target is missed."""

import argparse
import itertools
import os
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

from report import Targets, describe_machine

from splitserve.core.config.loading import load_settings
from splitserve.loadtest.chaos.tiny_model import write_tiny_model
from splitserve.loadtest.experiment import Experiment
from splitserve.loadtest.fleet import start_fleet
from splitserve.loadtest.load.limits import Slo
from splitserve.loadtest.load.workload import Workload, synthetic_workload
from splitserve.loadtest.plan import Plan, Search
from splitserve.loadtest.runs import run_closed_loop
from splitserve.loadtest.targets.http_target import HttpTarget
from splitserve.planner.costs.measure import Measurer
from splitserve.planner.costs.model import Costs, read_profile, render_profile
from splitserve.planner.problem import Candidate, Problem
from splitserve.planner.search import search

_CHUNK = 32
_SETS = ["device=cpu", "num_threads=1", f"max_num_tokens={_CHUNK}"]
_SMALL_POOL = "kv_cache_config.max_tokens=4096"  # which is quick to fill
_NUM_REQUESTS = 120
_WORKLOADS = {
    "prompts": synthetic_workload(_NUM_REQUESTS, (64, 192), (4, 12)),
    "answers": synthetic_workload(_NUM_REQUESTS, (16, 48), (32, 96)),
    "prefix": synthetic_workload(_NUM_REQUESTS, (160, 224), (16, 32), prefix_length=128),
}
_FLEETS = ("2M", "1P1D")
_MOST_APART = 0.15


def limits_for(costs: Costs) -> Slo:
    """They follow the machine. Fixed ones would let a fast one take all requests at once."""
    chunk_ms = 1000 * costs.layouts[0].step_s(_CHUNK, 1, 0, 0)
    return Slo(ttft_ms=round(15 * chunk_ms), itl_ms=round(2.5 * chunk_ms))


def bench(planned: Candidate, workload: Workload, limits: Slo, sets: list[str]) -> float:
    """As `bench --goodput` does it, in short strides from the planned rate.

    A plan is for a lasting load, so the pools are filled first: a block's first use is slow.
    Answers are sampled, since greedy ones repeat themselves, and are drafted nearly whole.
    """
    name, draft_len = planned.name, planned.fleets[-1].settings.speculative_config.max_draft_len
    load = Search(planned.goodput or None, max_probes=7, precision=0.05, stride=1 + _MOST_APART)
    experiment = Experiment(Plan(name, workload, (load,), limits))
    with start_fleet(name, None, [*sets, f"speculative_config.max_draft_len={draft_len}"]) as fleet:
        target = HttpTarget(fleet.url, extra_body={"temperature": 1})
        num_blocks = sum(worker["blocks"]["total"] for worker in fleet.workers)
        run_closed_loop(target, synthetic_workload(num_blocks, 4, 2).with_new_content(), 16)
        experiment.measure(name, target)
    goodput = experiment.findings.results[0].goodput
    assert goodput is not None
    print(*(f"{probe.rate:.2f}/s: {probe.share_met:.0%}" for probe in goodput.probes), sep=", ")
    return goodput.rate or 0.0


def find_costs(sets: list[str], profile: Path | None) -> Costs:
    if profile and profile.exists():
        return read_profile(profile)
    costs = Measurer(load_settings(sets=sets).workers["mixed"], (), sets).measure(2)
    if profile:
        profile.write_text(render_profile(costs))
    return costs


def compare(arguments: argparse.Namespace, sets: list[str]) -> int:
    print(describe_machine())
    targets, costs = Targets(), find_costs(sets, arguments.profile)
    if arguments.steady:  # a step that sleeps loses no time to the router
        costs = replace(costs, num_cores=0)
    print(limits := limits_for(costs))
    settings = load_settings(sets=(sets := [*sets, _SMALL_POOL]))
    for title, name in itertools.product(arguments.workloads, arguments.fleets):
        found = search(Problem(_WORKLOADS[title], limits, 2, costs, settings))
        planned = next(each for each in found.candidates if each.name == name)
        measured = bench(planned, _WORKLOADS[title], limits, sets)
        print(
            f"{title}, {name}: {planned.goodput:.2f} requests/s planned, {measured:.2f} measured."
        )
        apart = abs(planned.goodput / (measured or 1e-9) - 1)
        targets.at_most(f"{title}, {name}", 100 * apart, 100 * _MOST_APART, "% apart")
    return min(1, targets.num_missed)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--workloads",
        nargs="+",
        choices=_WORKLOADS,
        default=_WORKLOADS,
        help="Long prompts, long answers, or a shared prefix. All by default.",
    )
    parser.add_argument("--fleets", nargs="+", choices=_FLEETS, default=_FLEETS)
    parser.add_argument("--profile", type=Path, help="Keeps the costs. Read if it is there.")
    parser.add_argument("--set", action="append", default=[], metavar="PATH=VALUE")
    parser.add_argument("--steady", action="store_true", help="A tiny model whose steps sleep.")
    arguments = parser.parse_args()
    sets = [*_SETS, *arguments.set]
    if not arguments.steady:
        return compare(arguments, sets)
    os.environ["PYTHONPATH"] = str(Path(__file__).absolute().with_name("steady"))
    with tempfile.TemporaryDirectory() as folder:
        return compare(arguments, [*sets, f"model={write_tiny_model(Path(folder))}"])


if __name__ == "__main__":
    sys.exit(main())
