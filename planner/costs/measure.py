"""Measures costs on this machine: starts a fleet of each layout, and times its steps and pulls.

A CPU's pool takes memory as it fills, and the first write to a block can take longer than a whole
pull. A lasting load has long paid for that, so only blocks that were used before are timed.
"""

import itertools
import operator
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import psutil

from ...core.config.loading import as_sets
from ...core.config.settings import DECODING_ROLES, WorkerSettings
from ...core.utils import machine
from ...core.utils.errors import SetupError
from ...core.utils.gpus import visible_gpus
from ...loadtest.fleet import Fleet, start_fleet
from ...loadtest.load.prompts import Segment, SyntheticPrompt
from ...loadtest.load.records import RequestRecord
from ...loadtest.load.workload import RequestSpec, Workload, synthetic_workload
from ...loadtest.runs import run_closed_loop
from ...loadtest.targets.grpc_target import GrpcTarget
from ...loadtest.targets.http_target import HttpTarget
from ...loadtest.targets.target import Target
from ..pool import Progress
from .hardware import GPUS_PER_HOST
from .model import CHUNK_SIZES, NO_COST, Costs, Curve, Device, WorkerCosts

_LARGEST_BATCH: dict[Device, int] = {"cpu": 64, "cuda": 256}
_MOST_THREADS = 64
_REPEATS = 3
_NUM_LONG = 4
_LONG_CONTEXT = 512  # at least
_DECODE_S = 0.6  # for each batch size
_NUM_JITTERS = 256
_NUM_BUSY_CLIENTS = 8
_NUM_RELAYED, _NUM_RELAYED_STEPS = 48, 128  # enough for clocks that tick every 10 ms
_NO_TIERS = ("host_cache_size=0", "disk_cache_dir=null", "disk_cache_size=null")


class Measurer:
    def __init__(
        self,
        settings: WorkerSettings,
        files: Sequence[Path],
        sets: Sequence[str],
        progress: Progress = lambda *stage: None,
    ) -> None:
        """`files` and `sets` are the user's, which `settings` came from."""
        self._settings, self._files, self._progress = settings, files, progress
        num_gpus = len(visible_gpus()) if settings.may_use_gpu else 0
        self._device: Device = "cuda" if num_gpus else "cpu"
        self.num_devices = num_gpus or machine.num_cores()
        self._chunk = CHUNK_SIZES[self._device][-1]
        if "max_num_tokens" in settings.model_fields_set:
            self._chunk = max(2, settings.max_num_tokens)
        self._sets = [
            *sets,
            "cluster_tls=null",
            "conditional_disagg_config=null",
            "schedule_style=context_first",
            "speculative_config=null",
            "lend_cores=false",
        ]

    def measure(self, budget: int) -> Costs:
        layouts, notes = list[WorkerCosts](), list[str]()
        blanks = list(self._layouts(min(budget, self.num_devices)))
        for index, blank in enumerate(blanks):
            self._progress(f"Measuring steps with {blank.name}", index, len(blanks) + 1)
            try:
                layouts.append(self._time_steps(blank))
            except SetupError as error:  # as when it does not divide the model, or hold it
                notes.append(f"{blank.name} was left out. {error}")
        if not layouts:
            raise SetupError(notes[0] if notes else "No layout of these settings fits --devices.")
        self._progress("Measuring hand-offs", len(blanks), len(blanks) + 1)
        notes.append(f"Pulls were timed on one host, between two workers with {layouts[0].name}.")
        kind = "GPU" if self._device == "cuda" else "CPU core"
        hardware = f"a machine with {self.num_devices} {kind}{'s' * (self.num_devices > 1)}"
        model = self._settings.model
        costs = Costs(model, hardware, self._device, "measured", tuple(layouts), tuple(notes))
        return self._with_hand_offs(costs)

    def _layouts(self, most: int) -> Iterator[WorkerCosts]:
        """Yields layouts with powers of two of GPUs or threads, unless the user has chosen.

        A worker that borrows cores runs as a larger one does, so those are timed in any case.
        """
        given, on_gpu = self._settings, self._device == "cuda"
        blank = WorkerCosts(NO_COST, NO_COST, 0, 0, NO_COST, 0, 0)
        blank = replace(blank, tensor_parallel_size=given.tensor_parallel_size)
        blank = replace(blank, pipeline_parallel_size=given.pipeline_parallel_size)
        key = "tensor_parallel_size" if on_gpu else "num_threads"
        sizes = [
            1 << power for power in range((GPUS_PER_HOST if on_gpu else _MOST_THREADS).bit_length())
        ]
        may_lend = not on_gpu and given.lend_cores and most == self.num_devices
        if may_lend := may_lend and blank.layout.num_ranks == 1:
            sizes = sorted({*sizes, most})
        if key in given.model_fields_set and (own := getattr(given, key)):
            sizes = [own, *(size for size in sizes if may_lend and size > own)]
        for size in sizes:
            layout = replace(blank, **{key: size})
            if layout.layout.num_ranks <= layout.num_devices <= most:
                yield layout

    def _time_steps(self, blank: WorkerCosts) -> WorkerCosts:
        count = min(2, self.num_devices // blank.num_devices)
        sets = self._sets_for(blank, reuses_blocks=True)
        with start_fleet(f"{count}M", None, sets, self._files) as fleet:
            targets = [GrpcTarget(worker["address"]) for worker in fleet.workers]
            block_size = self._settings.kv_cache_config.tokens_per_block
            kv_tokens = fleet.workers[0]["blocks"]["total"] * block_size
            blank = replace(blank, kv_tokens=kv_tokens, max_seq_len=targets[0].context_length)
            if states := fleet.workers[0]["states"]:
                blank = replace(blank, num_states=states["total"])
            batch_size = min(blank.batch_size(self._settings), _LARGEST_BATCH[self._device])
            return time_steps(CostProbe(targets, fleet.flush_cache), blank, self._chunk, batch_size)

    def _with_hand_offs(self, costs: Costs) -> Costs:
        """Adds what only a split fleet with its router shows."""
        sets = self._sets_for(costs.layouts[0], reuses_blocks=False)  # so freed ones come first
        with start_fleet("1P1D", None, sets, self._files) as fleet:
            router = HttpTarget(fleet.url)
            longest = min(CHUNK_SIZES[self._device][-2], (router.context_length or 0) // 2)
            pulls, request_s = time_hand_offs(prober := CostProbe([router]), longest)
            if self._device == "cpu":
                phase_s, curve = time_serving(prober, fleet, min(longest, _NUM_RELAYED_STEPS))
                costs = replace(
                    costs, num_cores=self.num_devices, phase_cpu_s=phase_s, router_cpu=curve
                )
                costs = replace(costs, pull_delays_s=time_pull_delays(prober, min(longest, 32)))
        layouts = (replace(c, by_pulled_tokens=pulls, request_s=request_s) for c in costs.layouts)
        return replace(costs, layouts=tuple(layouts))

    def _sets_for(self, layout: WorkerCosts, reuses_blocks: bool) -> list[str]:
        """Tiers are off in every role, or a flush would delete the user's disk cache."""
        own = layout.settings | {"max_num_tokens": self._chunk, "model": self._settings.model}
        cache = (*_NO_TIERS, f"enable_block_reuse={reuses_blocks}")
        caches = (f"{r}_servers.kv_cache_config.{pair}" for r in DECODING_ROLES for pair in cache)
        return [*self._sets, *as_sets(own), *caches]


class CostProbe:
    """Loads all of its workers at once, since they compete for memory bandwidth."""

    def __init__(
        self, targets: Sequence[Target], flush_cache: Callable[[], None] = lambda: None
    ) -> None:
        self._targets, self._flush_cache = targets, flush_cache
        self._content_seed: int | None = None

    def send(self, workload: Workload, concurrency: int) -> list[RequestRecord]:
        if workload.content_seed != self._content_seed:  # it gets the blocks of earlier content
            self._content_seed = workload.content_seed
            self._flush_cache()
        with ThreadPoolExecutor(len(self._targets)) as threads:
            runs = threads.map(lambda t: run_closed_loop(t, workload, concurrency), self._targets)
            records = [record for run in runs for record in run.records]
        if failed := next((record for record in records if not record.is_completed), None):
            raise SetupError(f"A request failed while costs were measured: {failed.error}")
        return records

    def prefills_s(self, workload: Workload) -> dict[int, float]:
        """Returns the median prefill time for each length of prompt."""
        samples = defaultdict(list)
        for record in self.send(workload.with_max_tokens(1), 1):
            samples[record.num_prompt_tokens].append(_prefill_s_of(record))
        return {length: statistics.median(each) for length, each in samples.items()}

    def decode_s(self, workload: Workload) -> float:
        return statistics.fmean(map(_step_s_of, self.send(workload, len(workload))))


def time_steps(prober: CostProbe, blank: WorkerCosts, chunk: int, batch_size: int) -> WorkerCosts:
    """Fills `blank` with the costs of steps of up to `chunk` tokens (`max_num_tokens`)."""
    max_len = min(blank.max_seq_len, blank.kv_tokens // _NUM_LONG)
    first_s = prober.decode_s(_synthetic(1, 2, min(16, max_len - 2)))
    num_steps = min(max(16, int(_DECODE_S / first_s)), 256, max_len // 4)
    longest = min(max(chunk, _LONG_CONTEXT), 3 * max_len // 4 - num_steps)
    counts = [1 << power for power in range(min(chunk, max(2, max_len // 2)).bit_length())]
    most = min(batch_size, blank.kv_tokens // (2 * num_steps + 64))
    batches = [count for count in counts if count <= max(2, most)]

    prober.decode_s(_synthetic(batches[-1], 1, num_steps))  # the first write to these blocks
    prefills = prober.prefills_s(_in_turns(counts))
    long = _synthetic(_NUM_LONG, longest, num_steps)
    prober.prefills_s(long)  # from now on they are cached
    pair_s = _pair_s(prober, blank, long, min(counts[-1], longest // 4))
    long_s, short_s = prober.decode_s(long), prober.decode_s(_synthetic(_NUM_LONG, 1, num_steps))
    key_s = max(0.0, long_s - short_s) / (_NUM_LONG * longest)
    decodes = {count: prober.decode_s(_synthetic(count, 1, num_steps)) for count in batches}

    layers = {n: max(s / 2, s - pair_s * blank.pairs(0, n)) for n, s in prefills.items()}
    decodes = {n: max(s / 2, s - key_s * n * num_steps / 2) for n, s in decodes.items()}
    # A short prefill starts cold and seems slow, so the largest batch tells what a row costs.
    row_s = max(0.0, decodes[batches[-1]] - layers[batches[-1]]) / batches[-1]
    layers |= {n: min(layers[n], max(s / 2, s - n * row_s)) for n, s in decodes.items()}
    heads = {n: s - layers[n] for n, s in decodes.items()}
    jitters_s = _jitters_s(prober.send(_synthetic(1, 1, min(_NUM_JITTERS, max_len - 1)), 1)[0])
    return replace(
        blank,
        by_tokens=_curve(layers),
        by_sampled_rows=_curve(heads),
        key_s=key_s,
        pair_s=pair_s,
        jitters_s=jitters_s,
    )


def time_hand_offs(router: CostProbe, longest: int) -> tuple[Curve, float]:
    """Returns a pull's time by its tokens, and a request's round trip to its first worker."""
    router.send(_synthetic(2, 8, 2), 1)  # the first makes the connection
    pulls, ways_s = {}, []
    for length in (1, longest):
        records = router.send(_synthetic(_REPEATS, length, 6), 1)
        extras_s = [r.gaps_s[0] - statistics.median(r.gaps_s[1:]) for r in records]
        pulls[length] = max(0.0, statistics.median(extras_s))
        ways_s += [max(0.0, record.ttft_s - _prefill_s_of(record)) for record in records]
    return _curve(pulls), statistics.median(ways_s)


def time_serving(prober: CostProbe, fleet: Fleet, num_steps: int) -> tuple[float, Curve]:
    """Returns `Costs.phase_cpu_s` and `Costs.router_cpu`, from a split fleet's CPU clocks."""
    router, workers = psutil.Process(fleet.pid), [psutil.Process(w["pid"]) for w in fleet.workers]

    def clocks_s() -> tuple[float, float]:
        loops = (t for worker in workers for t in worker.threads() if t.id == worker.pid)
        others_s = time.process_time() + sum(t.user_time + t.system_time for t in loops)
        return sum(router.cpu_times()[:2]), others_s

    def used_s(count: int, num_output_tokens: int, concurrency: int) -> list[float]:
        before = clocks_s()
        prober.send(_synthetic(count, 1, num_output_tokens), concurrency)
        return list(map(operator.sub, clocks_s(), before))

    router_s, others_s = (each / _NUM_RELAYED for each in used_s(_NUM_RELAYED, 2, 2))
    steps_s = {n: max(0.0, used_s(n, num_steps, n)[0] - n * router_s) / num_steps for n in (1, 16)}
    return (router_s + others_s) / 2, _curve(steps_s)


def time_pull_delays(prober: CostProbe, length: int) -> tuple[float, ...]:
    """A pull needs several turns of two event loops, and under load each must wait for a core."""
    workload = synthetic_workload(_NUM_RELAYED, length, (length // 2 + 2, length + 2))
    records = prober.send(workload.with_new_content(), _NUM_BUSY_CLIENTS)
    times_s = [record.transfer_s or 0.0 for record in records[_NUM_BUSY_CLIENTS:]]
    return tuple(round(time_s - min(times_s), 6) for time_s in times_s)


def _synthetic(count: int, num_prompt_tokens: int, num_output_tokens: int) -> Workload:
    return synthetic_workload(count, num_prompt_tokens, num_output_tokens).with_new_content()


def _prefill_s_of(record: RequestRecord) -> float:
    return record.perf_metrics["first_token_time"] - record.perf_metrics["first_scheduled_time"]


def _step_s_of(record: RequestRecord) -> float:
    metrics = record.perf_metrics
    return (metrics["last_token_time"] - metrics["first_token_time"]) / (record.max_tokens - 1)


def _in_turns(lengths: list[int]) -> Workload:
    """Interleaves the lengths, so that a slow spell of the machine affects all alike."""
    prompts = (
        SyntheticPrompt((Segment(f"{n} {turn}", n),)) for turn in range(_REPEATS) for n in lengths
    )
    return Workload(tuple(RequestSpec(prompt, 1) for prompt in prompts)).with_new_content()


def _pair_s(prober: CostProbe, costs: WorkerCosts, cached: Workload, count: int) -> float:
    """Times attention per query-key pair: the same chunk with and without a cached prefix."""
    branches, requests, start = [], [], 0
    for turn, spec in enumerate(cached.requests):
        assert isinstance(spec.prompt, SyntheticPrompt)
        prefix, start = spec.prompt.segments, spec.prompt.num_tokens
        own = Segment(f"more {turn}", count)
        branches.append(RequestSpec(SyntheticPrompt((*prefix, Segment("branch", 1))), 1))
        requests += [RequestSpec(SyntheticPrompt(each), 1) for each in ((own,), (*prefix, own))]
    # A hybrid model takes a snapshot at a prefix's end only once a prompt has gone on from there.
    prober.prefills_s(replace(cached, requests=tuple(branches)))
    times_s = prober.prefills_s(replace(cached, requests=tuple(requests)))
    num_further = costs.pairs(start, count) - costs.pairs(0, count)
    return max(0.0, times_s[start + count] - times_s[count]) / num_further


def _jitters_s(record: RequestRecord) -> tuple[float, ...]:
    """Returns the gaps less their linear trend, which comes from the growing context."""
    gaps_s = record.gaps_s
    slope, start = statistics.linear_regression(range(len(gaps_s)), gaps_s)
    return tuple(round(gap_s - start - slope * index, 6) for index, gap_s in enumerate(gaps_s))


def _curve(seconds: dict[int, float]) -> Curve:
    """Makes a curve that never falls, whatever the noise in the measurements."""
    return Curve(tuple(seconds), tuple(itertools.accumulate(seconds.values(), max)))
