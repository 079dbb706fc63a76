"""The servers that take turns. Each starts when it is first needed, and sleeps between turns."""

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Self, TypeVar

from splitserve.core.utils.errors import SetupError
from splitserve.loadtest.fleet import start_fleet
from splitserve.loadtest.load.records import Run
from splitserve.loadtest.load.workload import synthetic_workload
from splitserve.loadtest.runs import run_closed_loop
from splitserve.loadtest.targets.http_target import HttpTarget
from splitserve.models.config.checkpoint import Checkpoint

from . import openvino_peer

T = TypeVar("T")

_LONGEST = 4097
_SETS = ("device=cpu", "dtype=bfloat16", "kv_cache_config.max_tokens=16384")


@dataclass(frozen=True)
class Contender:
    name: str  # OpenVINO, a URL, or a fleet as `splitserve bench` takes it
    chunk_size: int = 512  # the most tokens in a step

    def __str__(self) -> str:
        return self.name if self.is_url else f"{self.name} (chunks of {self.chunk_size})"

    @property
    def is_url(self) -> bool:
        return "://" in self.name

    def with_chunks(self, *sizes: int) -> list[Self]:
        return [replace(self, chunk_size=size) for size in sizes]


OPENVINO, MIXED, SPLIT = Contender("OpenVINO"), Contender("1M"), Contender("1P1D")
MIXED_PAIR = Contender("2M")


class Servers:
    def __init__(self, checkpoint: Checkpoint, urls: list[str]) -> None:
        self.checkpoint = checkpoint
        self.guests = [Contender(url) for url in urls]
        self._running: dict[Contender, tuple[HttpTarget, contextlib.ExitStack]] = {}

    def target(self, contender: Contender) -> HttpTarget:
        if contender not in self._running:
            with contextlib.ExitStack() as stack:
                target = self._start(contender, stack)
                run_clients(target, 2, 2, 64, 8)  # the first steps compile, connect and fault
                self._running[contender] = (target, stack.pop_all())
        return self._running[contender][0]

    def stop(self, contenders: Iterable[Contender] | None = None) -> None:
        for contender in list(self._running if contenders is None else contenders):
            if contender in self._running:
                self._running.pop(contender)[1].close()

    def take_turns(
        self, contenders: list[Contender], num_rounds: int, measure: Callable[[HttpTarget], T]
    ) -> dict[Contender, list[T]]:
        """Every other round runs backwards, so that a drifting machine favours nobody."""
        targets = {contender: self.target(contender) for contender in contenders}
        figures: dict[Contender, list[T]] = {contender: [] for contender in contenders}
        for index in range(num_rounds):
            for contender in reversed(contenders) if index % 2 else contenders:
                figures[contender].append(measure(targets[contender]))
        return figures

    def _start(self, contender: Contender, stack: contextlib.ExitStack) -> HttpTarget:
        if contender.is_url:
            target = HttpTarget(contender.name)
            if (target.context_length or _LONGEST) < _LONGEST:
                raise SetupError(f"{contender} needs a context of at least {_LONGEST} tokens.")
            return target
        if contender.name == OPENVINO.name:
            model = openvino_peer.export(self.checkpoint)
            return stack.enter_context(openvino_peer.serve(model, contender.chunk_size))
        sets = [*_SETS, f"max_num_tokens={contender.chunk_size}"]
        fleet = stack.enter_context(start_fleet(contender.name, self.checkpoint.folder, sets))
        return HttpTarget(fleet.url)


def run_clients(
    target: HttpTarget, num_clients: int, num_requests: int, input_length: int, output_length: int
) -> Run:
    """A closed loop over prompts that no cache has seen. Anything but a full answer is an error."""
    workload = synthetic_workload(num_requests, input_length, output_length).with_new_content()
    run = run_closed_loop(target, workload, num_clients)
    for record in run.records:
        if record.num_output_tokens != output_length:
            cause = record.error or f"it gave {record.num_output_tokens} tokens"
            raise SetupError(
                f"A request of {input_length} + {output_length} tokens failed: {cause}"
            )
        assert record.perf_metrics.get("transport") != "recompute"
    return run
