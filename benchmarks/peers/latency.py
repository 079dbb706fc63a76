"""Steady token latency under load: goodput, and what long prompts do to running streams."""

import functools
import math
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from report import Targets

from splitserve.loadtest.load.limits import GOOD_SHARE, Goodput, Slo, find_goodput
from splitserve.loadtest.load.summary import LatencyStats, latency_stats
from splitserve.loadtest.load.workload import synthetic_workload
from splitserve.loadtest.runs import run_closed_loop, run_open_loop
from splitserve.loadtest.targets.http_target import HttpTarget

from .contenders import MIXED, OPENVINO, SPLIT, Contender, Servers, run_clients
from .rows import Row, median_ratio, show_rounds

_PROMPT_LENGTHS = (128, 2048)
_FIRST_CHUNK_SIZE = 16
_CHUNK_SIZES = range(4, 2049)


class GoodputRace:
    """All get the same lengths and pattern of arrivals, and their probes take turns."""

    def __init__(self, servers: Servers, num_requests: int) -> None:
        self._servers = servers
        self._workload = synthetic_workload(num_requests, _PROMPT_LENGTHS, 128)
        self._machine = ThreadPoolExecutor(1)  # its queue is what makes them take turns
        self._shares_met: dict[tuple[Contender, float], float] = {}
        # The peer's unloaded figures are those of the median prompt, alone, in large chunks.
        length = round(
            statistics.median(spec.prompt.num_tokens or 0 for spec in self._workload.requests)
        )
        alone = run_clients(servers.target(OPENVINO), 1, 3, length, 128).records
        servers.stop()
        self.ttft_s = statistics.median(record.ttft_s for record in alone)
        gap_s = statistics.median(record.p99_gap_s for record in alone)
        self._limits = Slo(ttft_ms=5000 * self.ttft_s, itl_ms=3000 * gap_s)
        self._start_rate = 1 / statistics.median(r.ended_s - r.scheduled_s for r in alone)
        print(f"\nUnloaded, OpenVINO takes {self.ttft_s:.2f} s for a prompt of {length}", end="")
        print(f", and its p99 gap is {1000 * gap_s:.1f} ms.", flush=True)

    def run(self, chunked: list[Contender], fixed: list[Contender]) -> dict[Contender, Goodput]:
        with self._machine, ThreadPoolExecutor(len(chunked) + len(fixed)) as searches:
            tuned = searches.map(self._at_best_chunk_size, chunked)
            others = searches.map(self._search, fixed)
            return dict(tuned) | dict(zip(fixed, others, strict=True))

    def _at_best_chunk_size(self, contender: Contender) -> tuple[Contender, Goodput]:
        """Doubles the size, or else halves it, while that passes the rate that the last failed."""
        best = replace(contender, chunk_size=_FIRST_CHUNK_SIZE)
        found = self._search(best)
        for factor in (2, 0.5):
            while found.bad_rate and (size := int(best.chunk_size * factor)) in _CHUNK_SIZES:
                loser = challenger = replace(best, chunk_size=size)
                if self._share_met(challenger, found.bad_rate) >= GOOD_SHARE:
                    loser, best, found = best, challenger, self._search(challenger, found.bad_rate)
                self._machine.submit(self._servers.stop, [loser]).result()
                if loser is challenger:
                    break
            if best.chunk_size != _FIRST_CHUNK_SIZE:
                break
        return best, found

    def _search(self, contender: Contender, rate: float | None = None) -> Goodput:
        probe = functools.partial(self._share_met, contender)
        lowest = self._start_rate / 40
        return find_goodput(probe, rate or self._start_rate, precision=0.2, min_rate=lowest)

    def _share_met(self, contender: Contender, rate: float) -> float:
        if (key := (contender, rate)) not in self._shares_met:
            self._shares_met[key] = self._machine.submit(self._probe, *key).result()
        return self._shares_met[key]

    def _probe(self, contender: Contender, rate: float) -> float:
        target, limits = self._servers.target(contender), self._limits
        workload = self._workload.at_rate(rate).with_new_content()
        run = run_open_loop(target, workload, give_up_on=limits, skips_idle_time=True)
        run_clients(target, 1, 1, 1, 1)  # so that what was given up on has ended
        prompt = [r for r in run.records if not limits.is_overdue(r, r.ended_s)]
        num_uneven = sum(r.is_completed and not limits.are_met_by(r) for r in prompt)
        verdict = "good" if limits.share_met(run) >= GOOD_SHARE else "bad"
        misses = f"{len(run.records) - len(prompt)} late, {num_uneven} uneven"
        print(f"  {contender} at {rate:.3f}/s: {verdict}; {misses}", flush=True)
        return limits.share_met(run)


def under_load(servers: Servers, num_rounds: int, targets: Targets) -> list[Row]:
    race = GoodputRace(servers, num_requests=10 * num_rounds)
    found = race.run([OPENVINO, MIXED], [SPLIT, *servers.guests])
    rates = {contender: [goodput.rate or 0.0] for contender, goodput in found.items()}
    rows = [show_rounds("Goodput", rates, "requests/s")]
    peer = next(iter(found.values()))
    # A search brackets a rate. The benefit of the doubt goes to the peer.
    ratio = (found[SPLIT].rate or 0) / (peer.bad_rate or math.inf)
    targets.at_least("Goodput of 1P1D, against the rate OpenVINO failed", ratio, 2, "times")

    measure = functools.partial(_gaps_of_four_streams, duration_s=8 * race.ttft_s)
    rounds = servers.take_turns(list(found), num_rounds, measure)
    calm = {contender: [gaps.p99 for gaps, _ in pairs] for contender, pairs in rounds.items()}
    busy = {contender: [gaps.p99 for _, gaps in pairs] for contender, pairs in rounds.items()}
    longest = {contender: [gaps.max for _, gaps in pairs] for contender, pairs in rounds.items()}
    rows.append(show_rounds("p99 gap of 4 streams, undisturbed", calm, "ms"))
    rows.append(show_rounds("p99 gap of 4 streams, as prompts arrive", busy, "ms"))
    # Hand-offs are rarer than one step in a hundred, so only this would show a stall at each.
    rows.append(show_rounds("Longest gap of 4 streams, as prompts arrive", longest, "ms"))
    ratio = median_ratio(busy[SPLIT], calm[SPLIT])
    targets.at_most("p99 gap as prompts arrive, 1P1D against undisturbed", ratio, 1.3, "times")
    return rows


def _gaps_of_four_streams(
    target: HttpTarget, duration_s: float
) -> tuple[LatencyStats, LatencyStats]:
    """Alone, and then as one client sends 2,048-token prompts back to back."""

    def stream() -> LatencyStats:
        workload = synthetic_workload(4, 32, 4000).with_new_content()
        records = run_closed_loop(target, workload, 4, timeout_s=duration_s).records
        gaps = latency_stats(
            gap for record in records for gap in record.gaps_s[16:]
        )  # after their start
        assert gaps is not None, records[0].error
        return gaps

    calm = stream()
    with ThreadPoolExecutor(1) as pool:
        busy = pool.submit(stream)
        time.sleep(duration_s / 16)  # until all four are running
        while not busy.done():
            run_clients(target, 1, 1, 2048, 16)
    return calm, busy.result()
