"""Costs on the hardware at hand: for each layout, a real fleet is started and timed."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from ...core.config.loading import as_sets
from ...core.config.settings import WorkerSettings
from ...core.utils import machine
from ...core.utils.errors import SetupError
from ...core.utils.gpus import visible_gpus
from ...loadtest.fleet import start_fleet
from ...loadtest.targets.grpc_target import GrpcTarget
from ...loadtest.targets.http_target import HttpTarget
from .hardware import GPUS_PER_HOST
from .model import CHUNK_SIZES, Costs, Curve, Device, WorkerCosts
from .timing import Prober, time_hand_offs, time_steps

_NOTHING = Curve.line(0, 0)
_LARGEST_BATCH: dict[Device, int] = {"cpu": 64, "cuda": 256}
_MOST_THREADS = 64


class Measurer:
    def __init__(
        self,
        settings: WorkerSettings,
        files: Sequence[Path],
        sets: Sequence[str],
        announce: Callable[[str], object],
    ) -> None:
        """`files` and `sets` are the user's, which `settings` came from."""
        self._settings, self._files, self._announce = settings, files, announce
        num_gpus = len(visible_gpus()) if settings.may_use_gpu else 0
        self._device: Device = "cuda" if num_gpus else "cpu"
        self.num_devices = num_gpus or machine.num_cores()
        self._chunk = CHUNK_SIZES[self._device][-1]
        if "max_num_tokens" in settings.model_fields_set:
            self._chunk = max(2, settings.max_num_tokens)
        self._sets = [
            *sets,
            "cluster_tls=null",
            "kv_cache_config.enable_block_reuse=true",
            "conditional_disagg_config=null",
        ]

    def measure(self, budget: int) -> Costs:
        layouts, notes = list[WorkerCosts](), list[str]()
        for blank in self._layouts(min(budget, self.num_devices)):
            try:
                layouts.append(self._time_steps(blank))
            except SetupError as error:  # as when it does not divide the model, or hold it
                notes.append(f"{blank.name} was left out. {error}")
        if not layouts:
            raise SetupError(notes[0] if notes else "No layout of these settings fits --devices.")
        pulls, request_s = self._time_hand_offs(layouts[0])
        layouts = [replace(c, by_pulled_tokens=pulls, request_s=request_s) for c in layouts]
        notes.append(f"Pulls were timed on one host, between two workers with {layouts[0].name}.")
        kind = "GPU" if self._device == "cuda" else "CPU core"
        hardware = f"a machine with {self.num_devices} {kind}{'s' * (self.num_devices > 1)}"
        model = self._settings.model
        return Costs(model, hardware, self._device, "measured", tuple(layouts), tuple(notes))

    def _layouts(self, most: int) -> Iterator[WorkerCosts]:
        """Powers of two, of GPUs or of threads, unless the user has chosen."""
        given, on_gpu = self._settings, self._device == "cuda"
        blank = WorkerCosts(_NOTHING, _NOTHING, 0, 0, _NOTHING, 0, 0)
        blank = replace(blank, tensor_parallel_size=given.tensor_parallel_size)
        blank = replace(blank, pipeline_parallel_size=given.pipeline_parallel_size)
        key = "tensor_parallel_size" if on_gpu else "num_threads"
        sizes = [
            1 << power for power in range((GPUS_PER_HOST if on_gpu else _MOST_THREADS).bit_length())
        ]
        for size in [getattr(given, key)] if key in given.model_fields_set else sizes:
            layout = replace(blank, **{key: size})
            if layout.layout.num_ranks <= layout.num_devices <= most:
                yield layout

    def _time_steps(self, blank: WorkerCosts) -> WorkerCosts:
        self._announce(f"Measuring steps with {blank.name}")
        count = min(2, self.num_devices // blank.num_devices)
        with start_fleet(f"{count}M", None, self._sets_for(blank), self._files) as fleet:
            targets = [GrpcTarget(worker["address"]) for worker in fleet.workers]
            block_size = self._settings.kv_cache_config.tokens_per_block
            kv_tokens = fleet.workers[0]["blocks"]["total"] * block_size
            blank = replace(blank, kv_tokens=kv_tokens, max_seq_len=targets[0].context_length)
            batch_size = min(self._settings.max_batch_size, _LARGEST_BATCH[self._device])
            return time_steps(Prober(targets), blank, self._chunk, batch_size)

    def _time_hand_offs(self, costs: WorkerCosts) -> tuple[Curve, float]:
        self._announce("Measuring hand-offs")
        with start_fleet("1P1D", None, self._sets_for(costs), self._files) as fleet:
            router = HttpTarget(fleet.url)
            longest = min(CHUNK_SIZES[self._device][-2], (router.context_length or 0) // 2)
            return time_hand_offs(Prober([router]), longest)

    def _sets_for(self, layout: WorkerCosts) -> list[str]:
        own = layout.settings | {"max_num_tokens": self._chunk, "model": self._settings.model}
        return [*self._sets, *as_sets(own)]
