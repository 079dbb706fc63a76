"""`splitserve chaos`."""

import functools
import json
import logging
import signal
import statistics
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import uvloop

from ..core.config.loading import load_settings
from ..core.utils.errors import SetupError
from ..core.utils.network import allow_many_connections
from ..loadtest.chaos.network import enter_own_network
from ..loadtest.chaos.run import ChaosPlan, run_chaos
from ..loadtest.chaos.tiny_model import write_tiny_model
from ..loadtest.chaos.traffic import Findings
from ..loadtest.fleet import clear_keys
from .serve.gpu_memory import check_gpu_memory


def chaos(
    plan: ChaosPlan, rolls: bool, sets: Sequence[str], json_file: Path | None, log: Path | None
) -> bool:
    """Returns whether the run found no problem."""
    if plan.roll_to is not None and not rolls:
        raise SetupError("--roll-to and --no-roll contradict each other. Leave one out.")
    num_rounds = plan.num_faults + plan.num_partitions
    if not 1 <= num_rounds <= plan.num_requests:
        raise SetupError("The sum of --faults and --partitions must be from 1 to --requests.")
    if plan.num_partitions:
        enter_own_network(sys.argv[1:])
    clear_keys()
    allow_many_connections()
    # SIGTERM acts as Ctrl-C does, so that frozen workers are resumed.
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    logging.getLogger("splitserve.cluster").setLevel(logging.ERROR)  # the restarts are expected
    with tempfile.TemporaryDirectory() as folder:
        log = log or Path(folder, "log")
        for path in filter(None, (log, json_file)):
            try:
                path.write_text("")
            except OSError as error:
                raise SetupError(f"Cannot write {path}: {error.strerror}.") from None
        sets = [f"model={json.dumps(str(write_tiny_model(Path(folder))))}", *sets]
        if rolls and plan.roll_to is None:
            plan = replace(plan, roll_to=_other_checkpoint(Path(folder), sets))
        place = functools.partial(
            check_gpu_memory, hint="Use a smaller model, or `--set device=cpu`."
        )
        findings = uvloop.run(run_chaos(plan, sets, log, _report, place))
    if json_file is not None:
        json_file.write_text(json.dumps(vars(plan) | vars(findings), indent=2))
    _show(plan, findings)
    return not findings.problems


def _other_checkpoint(folder: Path, sets: Sequence[str]) -> str | None:
    """Writes a second tiny checkpoint to roll to, unless the user gave a model."""
    if load_settings(sets=sets).workers["context"].model != str(folder):
        _report("There will be no roll. With a model of your own, it takes --roll-to.")
        return None
    (other := folder / "other").mkdir()
    return str(write_tiny_model(other, seed=1))


def _report(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


def _show(plan: ChaosPlan, findings: Findings) -> None:
    transports = ", ".join(f"{name} {count}" for name, count in findings.transports.most_common())
    print(f"\n{findings.num_right} of {plan.num_requests} answers equal the undisturbed ones.")
    print(f"{findings.num_moved} requests moved. Transports: {transports}.")
    if statuses := ", ".join(f"{s} {n}" for s, n in sorted(findings.greedy_statuses.items())):
        print(f"The greedy tenant's answers: {statuses}.")
    if plan.roll_to is not None:
        old, new = findings.rolled["old"], findings.rolled["new"]
        print(f"During the roll, {old} answers were the old checkpoint's, and {new} the new one's.")
    print(f"\n{'Longest wait for a token':<26}{'rounds':>7}{'median':>9}{'worst':>9}")
    for kind, waits_s in sorted(findings.waits_s.items()):
        median_s = statistics.median(waits_s)
        print(f"{kind:<26}{len(waits_s):>7}{median_s:>7.2f} s{max(waits_s):>7.2f} s")
    print(f"\n{'Memory in MB, by quarter':<26}" + "".join(f"{n:>7}" for n in range(1, 5)))
    for name, sizes_mb in findings.memory_mb.items():
        ends = [sizes_mb[(len(sizes_mb) * quarter - 1) // 4] for quarter in range(1, 5)]
        print(f"{name:<26}" + "".join(f"{size_mb:>7.1f}" for size_mb in ends))
    print()
    for problem, count in findings.problems.items():
        print(f"FAILED, {count} times: {problem}")
    print("--log FILE keeps the servers' log." if findings.problems else "Every pool ended clean.")
