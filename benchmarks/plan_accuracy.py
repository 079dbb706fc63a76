"""`plan`'s goodput against what `bench` measures. Exits with 1 if a target is missed."""

import argparse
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
from splitserve.loadtest.targets.http_target import HttpTarget
from splitserve.planner.costs.measure import Measurer
from splitserve.planner.costs.model import Costs
from splitserve.planner.problem import Problem
from splitserve.planner.search import search

_CHUNK = 32
_SETS = ["device=cpu", "num_threads=1", f"max_num_tokens={_CHUNK}", "speculative_config=null"]
_NUM_REQUESTS = 120
_WORKLOADS = {
    "Long prompts": synthetic_workload(_NUM_REQUESTS, (64, 192), (4, 12)),
    "Long answers": synthetic_workload(_NUM_REQUESTS, (16, 48), (32, 96)),
    "A shared prefix": synthetic_workload(_NUM_REQUESTS, (160, 224), (16, 32), prefix_length=128),
}


def limits_for(costs: Costs) -> Slo:
    """They follow the machine. Fixed ones would let a fast one take all requests at once."""
    chunk_ms = 1000 * costs.layouts[0].step_s(_CHUNK, 1, 0, 0)
    return Slo(ttft_ms=round(15 * chunk_ms), itl_ms=round(2.5 * chunk_ms))


def bench(name: str, workload: Workload, limits: Slo, sets: list[str]) -> float:
    """As `bench --goodput` does it, knowing nothing of the plan."""
    experiment = Experiment(Plan(name, workload, (Search(None, 10, 0.05),), limits))
    with start_fleet(name, None, sets) as fleet:
        experiment.measure(name, HttpTarget(fleet.url))
    goodput = experiment.findings.results[0].goodput
    assert goodput is not None
    print(*(f"{probe.rate:.2f}/s: {probe.share_met:.0%}" for probe in goodput.probes), sep=", ")
    return goodput.rate or 0.0


def compare(sets: list[str], is_steady: bool) -> int:
    targets, settings = Targets(), load_settings(sets=sets)
    print(describe_machine())
    measurer = Measurer(settings.workers["mixed"], (), sets)

    def plan(workload: Workload, costs: Costs) -> dict[str, float]:
        if is_steady:  # a step that sleeps loses no time to the router
            costs = replace(costs, num_cores=0)
        found = search(Problem(workload, limits, 2, costs, settings))
        return {candidate.name: candidate.goodput for candidate in found.candidates}

    print(limits := limits_for(costs := measurer.measure(2)))
    for title, workload in _WORKLOADS.items():
        for name in ("2M", "1P1D"):
            planned, measured = plan(workload, costs)[name], bench(name, workload, limits, sets)
            what = f"{title}, {name}"
            print(f"{what}: {planned:.2f} requests/s planned, and {measured:.2f} measured.")
            if not is_steady:  # a second plan shows how far the machine's speed has drifted
                costs = measurer.measure(2)
                print(f"{what}: {plan(workload, costs)[name]:.2f} planned afterwards.")
            targets.at_most(what, 100 * abs(planned / (measured or 1e-9) - 1), 15, "% apart")
    return min(1, targets.num_missed)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steady", action="store_true", help="A tiny model whose steps sleep.")
    if not parser.parse_args().steady:
        return compare(_SETS, is_steady=False)
    os.environ["PYTHONPATH"] = str(Path(__file__).absolute().with_name("steady"))
    with tempfile.TemporaryDirectory() as folder:
        return compare([*_SETS, f"model={write_tiny_model(Path(folder))}"], is_steady=True)


if __name__ == "__main__":
    sys.exit(main())
