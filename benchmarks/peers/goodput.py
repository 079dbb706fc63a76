"""Goodput: the highest rate at which nine requests in ten meet limits that the best peer sets."""

import math
import statistics
from dataclasses import dataclass, replace

from splitserve.core.utils.errors import SetupError
from splitserve.loadtest.load.limits import GOOD_SHARE, Goodput, Slo, find_goodput
from splitserve.loadtest.load.workload import RequestSpec, Workload, arrival_times
from splitserve.loadtest.runs import run_open_loop

from .contenders import DEFAULT, Contender, Servers, settle
from .prose import Verbatim
from .sizes import Sizes

_SMALLEST_CHUNK, _LARGEST_CHUNK = 8, 512
_NUM_SLOTS = 8


@dataclass(frozen=True)
class Unloaded:
    """A server's speeds with one request, in tokens a second."""

    decode: float
    prefill: float


class GoodputSearch:
    """Every probe has the same lengths and pattern of Poisson arrivals, and new passages."""

    def __init__(self, servers: Servers, sizes: Sizes, best: Unloaded) -> None:
        self._servers, self._sizes = servers, sizes
        (low, high), count = sizes.goodput_prompts, sizes.goodput_requests
        evenly = [low + (high - low) * index // (count - 1) for index in range(count)]
        self._lengths = sorted(evenly, key=math.sin)  # shuffled, the same way in every run
        self._mean_length = statistics.mean(evenly)
        self._gap_s, ttft_s = 3 / best.decode, 5 * self._mean_length / best.prefill
        self.limits = Slo(ttft_ms=1000 * ttft_s, itl_ms=1000 * self._gap_s)

    def run(self, contender: Contender, speeds: Unloaded) -> tuple[Contender, Goodput]:
        """Returns the contender with its best chunk size. The default fleet keeps its own.

        The mixed worker gets no drafts, which would make its gaps too long at any rate.
        """
        if contender != DEFAULT and not contender.is_url:
            size = first_chunk_size(self._gap_s, speeds)
            contender = replace(contender, chunk_size=size, num_slots=_NUM_SLOTS, drafts=False)
        best, tried = contender, {contender}

        def share_met(rate: float) -> float:
            """After a failure, halves the chunks if gaps were too long, or else doubles them."""
            nonlocal best
            current, seen = best, set()
            while True:
                seen.add(current)
                share, is_uneven = self._probe(current, rate)
                if share >= GOOD_SHARE:
                    best = current
                if share >= GOOD_SHARE or not current.chunk_size:
                    return share
                size = current.chunk_size // 2 if is_uneven else current.chunk_size * 2
                current = replace(current, chunk_size=size)
                is_allowed = len(tried | {current}) <= self._sizes.num_chunk_sizes
                if current in seen or not is_allowed or size != _clamped(size):
                    return share
                tried.add(current)

        alone_s = self._mean_length / speeds.prefill + self._sizes.goodput_tokens / speeds.decode
        try:
            found = find_goodput(
                share_met,
                0.8 / alone_s,
                max_probes=self._sizes.goodput_probes,
                precision=0.2,
                min_rate=0.19 / alone_s,  # below which requests hardly meet
            )
        finally:
            self._servers.stop(*tried)
        return best, found

    def _probe(self, contender: Contender, rate: float) -> tuple[float, bool]:
        """The share that met the limits, and whether more missed on gaps than on lateness."""
        prompts = map(self._servers.prose.question_on_passage, self._lengths)
        times_s = arrival_times(len(self._lengths), burstiness=1, seed=0)
        specs = (
            RequestSpec(Verbatim(ids), self._sizes.goodput_tokens, time_s / rate)
            for ids, time_s in zip(prompts, times_s, strict=True)
        )
        limits, workload = self.limits, Workload(tuple(specs))
        with self._servers.turn(contender) as server:
            run = run_open_loop(server.target, workload, give_up_on=limits, skips_idle_time=True)
            settle(server)
        if error := next((record.error for record in run.records if record.error), None):
            raise SetupError(f"A request failed at {rate:.3g} requests/s: {error}")
        num_late = sum(limits.is_overdue(record, record.ended_s) for record in run.records)
        num_uneven = sum(record.p99_gap_s > self._gap_s for record in run.records)
        share = limits.share_met(run)
        verdict = f"{'good' if share >= GOOD_SHARE else 'bad'}, {num_late} late"
        print(f"  {contender} at {rate:.3g}/s: {verdict}, {num_uneven} uneven", flush=True)
        return share, num_uneven > num_late


def first_chunk_size(gap_limit_s: float, speeds: Unloaded) -> int:
    """About as many tokens as fit in the limit beside a decode step, as a power of two."""
    num_tokens = 0.8 * (gap_limit_s - 1 / speeds.decode) * speeds.prefill
    return _clamped(2 ** round(math.log2(max(1, num_tokens))))


def _clamped(chunk_size: int) -> int:
    return min(max(chunk_size, _SMALLEST_CHUNK), _LARGEST_CHUNK)
