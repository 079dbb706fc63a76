"""Timing real workers' steps and pulls, by sending them requests and reading their metrics."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from ...core.utils.errors import SetupError
from ...loadtest.load.prompts import MadeUpPrompt, Segment
from ...loadtest.load.records import RequestRecord
from ...loadtest.load.workload import RequestSpec, Workload, synthetic_workload
from ...loadtest.runs import run_closed_loop
from ...loadtest.targets.target import Target
from .model import Curve, WorkerCosts

_REPEATS = 3
_NUM_LONG = 4
_LONG_CONTEXT = 512  # at least
_DECODE_S = 0.6  # for each batch size
_NUM_JITTERS = 256


class Prober:
    """All of its workers get the same load at once, since they compete for memory's bandwidth."""

    def __init__(self, targets: Sequence[Target]) -> None:
        self._targets = targets

    def send(self, workload: Workload, concurrency: int) -> list[RequestRecord]:
        with ThreadPoolExecutor(len(self._targets)) as threads:
            runs = threads.map(lambda t: run_closed_loop(t, workload, concurrency), self._targets)
            records = [record for run in runs for record in run.records]
        if failed := next((record for record in records if not record.is_completed), None):
            raise SetupError(f"A request failed while costs were measured: {failed.error}")
        return records

    def prefills_s(self, workload: Workload) -> dict[int, float]:
        """By the prompts' lengths."""
        samples = defaultdict(list)
        for record in self.send(workload.with_max_tokens(1), 1):
            samples[record.num_prompt_tokens].append(_prefill_s_of(record))
        return {length: statistics.median(each) for length, each in samples.items()}

    def decode_s(self, workload: Workload) -> float:
        return statistics.fmean(map(_step_s_of, self.send(workload, len(workload))))


def time_steps(prober: Prober, blank: WorkerCosts, chunk: int, batch_size: int) -> WorkerCosts:
    """`blank` with the costs of steps of up to `chunk` tokens, the workers' `max_num_tokens`."""
    room = min(blank.max_seq_len, blank.kv_tokens // _NUM_LONG)
    first_s = prober.decode_s(made_up(1, 2, min(16, room - 2)))
    num_steps = min(max(16, int(_DECODE_S / first_s)), 256, room // 4)
    longest = min(max(chunk, _LONG_CONTEXT), 3 * room // 4 - num_steps)
    counts = [1 << power for power in range(min(chunk, max(2, room // 2)).bit_length())]

    prefills = prober.prefills_s(_in_turns(counts))
    long = made_up(_NUM_LONG, longest, num_steps)
    prober.prefills_s(long)  # from now on they are cached
    pair_s = _pair_s(prober, blank, long, min(counts[-1], longest // 4))
    long_s, short_s = prober.decode_s(long), prober.decode_s(made_up(_NUM_LONG, 1, num_steps))
    key_s = max(0.0, long_s - short_s) / (_NUM_LONG * longest)
    most = min(batch_size, blank.kv_tokens // (2 * num_steps + 64))
    batches = [count for count in counts if count <= max(2, most)]
    decodes = {count: prober.decode_s(made_up(count, 1, num_steps)) for count in batches}

    layers = {n: max(s / 2, s - pair_s * blank.pairs(0, n)) for n, s in prefills.items()}
    decodes = {n: max(s / 2, s - key_s * n * num_steps / 2) for n, s in decodes.items()}
    layers |= {n: min(layers[n], s) for n, s in decodes.items()}
    heads = {n: s - layers[n] for n, s in decodes.items()}
    jitters_s = _jitters_s(prober.send(made_up(1, 1, min(_NUM_JITTERS, room - 1)), 1)[0])
    return replace(
        blank,
        by_tokens=_curve(layers),
        by_sampled_rows=_curve(heads),
        key_s=key_s,
        pair_s=pair_s,
        jitters_s=jitters_s,
    )


def time_hand_offs(router: Prober, longest: int) -> tuple[Curve, float]:
    """A pull's time by its tokens, and what a request's way to its first worker and back takes."""
    router.send(made_up(2, 8, 2), 1)  # the first makes the connection
    pulls, ways_s = {}, []
    for length in (1, longest):
        records = router.send(made_up(_REPEATS, length, 6), 1)
        extras_s = [r.gaps_s[0] - statistics.median(r.gaps_s[1:]) for r in records]
        pulls[length] = max(0.0, statistics.median(extras_s))
        ways_s += [max(0.0, record.ttft_s - _prefill_s_of(record)) for record in records]
    return _curve(pulls), statistics.median(ways_s)


def made_up(count: int, num_prompt_tokens: int, num_output_tokens: int) -> Workload:
    return synthetic_workload(count, num_prompt_tokens, num_output_tokens).with_new_content()


def _prefill_s_of(record: RequestRecord) -> float:
    return record.perf_metrics["first_token_time"] - record.perf_metrics["first_scheduled_time"]


def _step_s_of(record: RequestRecord) -> float:
    metrics = record.perf_metrics
    return (metrics["last_token_time"] - metrics["first_token_time"]) / (record.max_tokens - 1)


def _in_turns(lengths: list[int]) -> Workload:
    """So that a slow spell of the machine falls on all lengths alike."""
    prompts = (
        MadeUpPrompt((Segment(f"{n} {turn}", n),)) for turn in range(_REPEATS) for n in lengths
    )
    return Workload(tuple(RequestSpec(prompt, 1) for prompt in prompts)).with_new_content()


def _pair_s(prober: Prober, costs: WorkerCosts, cached: Workload, count: int) -> float:
    """The same number of tokens take longer after a long start, by their further pairs."""
    requests, start = [], 0
    for turn, spec in enumerate(cached.requests):
        assert isinstance(spec.prompt, MadeUpPrompt)
        own, start = Segment(f"more {turn}", count), spec.prompt.num_tokens
        requests += [
            RequestSpec(MadeUpPrompt(each), 1) for each in ((own,), (*spec.prompt.segments, own))
        ]
    times_s = prober.prefills_s(replace(cached, requests=tuple(requests)))
    num_further = costs.pairs(start, count) - costs.pairs(0, count)
    return max(0.0, times_s[start + count] - times_s[count]) / num_further


def _jitters_s(record: RequestRecord) -> tuple[float, ...]:
    """Less the trend, which is that of the growing context."""
    gaps_s = record.gaps_s
    slope, start = statistics.linear_regression(range(len(gaps_s)), gaps_s)
    return tuple(round(gap_s - start - slope * index, 6) for index, gap_s in enumerate(gaps_s))


def _curve(seconds: dict[int, float]) -> Curve:
    """More never takes less, whatever the noise made of it."""
    return Curve(tuple(seconds), tuple(itertools.accumulate(seconds.values(), max)))
