"""The faults that a chaos run injects into workers, and their random schedule."""

import asyncio
import itertools
import os
import random
import signal
from dataclasses import dataclass, replace
from typing import Literal

from ...core.utils.errors import SetupError
from . import network
from .fleet import COUNTS, NUM_WORKERS, ChaosFleet, Worker
from .greedy import LOADS

Kind = Literal["kill", "freeze", "SIGTERM", "drain", "cut off", "cut from peers"]

SURVIVORS = (0, COUNTS["context"])
"""The first worker of each fleet is never killed, so that a memory leak can show in it."""
ENDINGS: tuple[Kind, ...] = ("kill", "SIGTERM")

_FAULTS: tuple[Kind, ...] = ("kill", "freeze", "SIGTERM", "kill", "freeze", "drain")
PARTITIONS: tuple[Kind, ...] = ("cut off", "cut from peers")
_LONGEST_IN_TIMEOUTS = 3
_LOADS_AT_ONCE = 3


@dataclass(frozen=True)
class Fault:
    kind: Kind
    victim: int
    moment: float  # as a share of its round's requests
    duration_s: float  # of a freeze or a cut, which may end before it is noticed
    loads: tuple[str, ...] = ()  # that the greedy tenant sends all through the round


def plan_faults(
    seed: int, num_faults: int, num_partitions: int, num_greedy: int, timeout_s: float
) -> list[Fault]:
    """The greedy tenant joins `num_greedy` of the rounds, and cycles through all of its loads."""
    rng = random.Random(seed)
    kinds = list[Kind]((_FAULTS * num_faults)[:num_faults])
    kinds += (PARTITIONS * num_partitions)[:num_partitions]
    rng.shuffle(kinds)
    faults = []
    for kind in kinds:
        victims = [i for i in range(NUM_WORKERS) if kind not in ENDINGS or i not in SURVIVORS]
        duration_s = rng.uniform(0, _LONGEST_IN_TIMEOUTS * timeout_s)
        faults.append(Fault(kind, rng.choice(victims), rng.uniform(0.2, 0.8), duration_s))
    loads = itertools.cycle(rng.sample(list(LOADS), len(LOADS)))
    for index in rng.sample(range(len(faults)), min(num_greedy, len(faults))):
        faults[index] = replace(faults[index], loads=tuple(itertools.islice(loads, _LOADS_AT_ONCE)))
    return faults


async def roll(fleet: ChaosFleet, model: str) -> set[str]:
    """Restart each worker on this checkpoint, one at a time. Returns their new ids."""
    workers = await fleet.wait_until_ready((), NUM_WORKERS)
    for index in range(NUM_WORKERS):
        fleet.restart_on(index, model)
        await inject(Fault("SIGTERM", index, 0, 0), workers[index], fleet)
        workers = await fleet.wait_until_ready((), NUM_WORKERS)
    return {worker["id"] for worker in workers}


async def inject(fault: Fault, worker: Worker, fleet: ChaosFleet) -> None:
    """Returns once the fault has ended. A worker that died may still be restarting."""
    victim, pid = fault.victim, worker["pid"]
    if fault.kind in ENDINGS:
        os.kill(pid, signal.SIGKILL if fault.kind == "kill" else signal.SIGTERM)
        await fleet.wait_until(
            lambda now: now[victim]["state"] == "down" or now[victim]["id"] != worker["id"]
        )
    elif fault.kind == "drain":
        if error := await fleet.admin("drain", worker) or await fleet.admin("resume", worker):
            raise SetupError(f"Draining {worker['id']} failed: {error}")
    elif fault.kind == "freeze":
        os.kill(pid, signal.SIGSTOP)
        try:
            await asyncio.sleep(fault.duration_s)
        finally:
            os.kill(pid, signal.SIGCONT)
    else:
        is_context = victim < COUNTS["context"]
        peers = [i for i in range(NUM_WORKERS) if (i < COUNTS["context"]) != is_context]
        is_alone = fault.kind == "cut off"
        with network.cut_off(victim) if is_alone else network.cut_apart([victim, *peers]):
            await asyncio.sleep(fault.duration_s)
