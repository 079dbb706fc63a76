"""How a step's time grows with its tokens, timed at start-up. Only ratios are ever used."""

import bisect
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass

from ...core.config.settings import WorkerSettings
from ..types.runner import Runner
from ..types.scheduler_output import (
    MAX_STEP_DRAFT_TOKENS,
    Chunk,
    ChunkStates,
    NewRow,
    SamplingParams,
    SchedulerOutput,
    rows_of,
)

_COUNTS = (1, 2, 3, 4, 6, 7, 8, 12, 16, 24, 32, 64, 128, MAX_STEP_DRAFT_TOKENS)
_MOST_ROUNDS, _ENOUGH_S = 5, 0.5  # there are at least two
_UNPACKING = 1.08  # what fewer bits cost beyond their bytes
_LINEAR_FROM = 2  # times the first step. By then arithmetic sets the pace, and not memory.
_LEAST_SLOPE = 0.001  # of the first step, for each token


@dataclass(frozen=True)
class Curve:
    counts: list[int]
    times_s: list[float]

    def __call__(self, count: int) -> float:
        if (last := len(self.counts) - 1) == 0:
            return count * self.times_s[0]
        high = min(max(1, bisect.bisect_left(self.counts, count)), last)
        slope = self._slope(high - 1, high)
        if count > self.counts[last]:  # neighbours differ by how well they fill their tiles
            slope = max(slope, self._slope(max(0, last - 2), last))
        return self.times_s[high] + slope * (count - self.counts[high])

    def _slope(self, low: int, high: int) -> float:
        return (self.times_s[high] - self.times_s[low]) / (self.counts[high] - self.counts[low])


@dataclass(frozen=True)
class StepCosts:
    plain_s: Callable[[int], float]
    """Of a step with so many tokens, and no draft."""
    verifying_s: Callable[[int], float]
    """Of one in which some are drafts."""
    length_s: Callable[[int], float] = lambda length: 0.0
    """What reading the KV of a sequence of some length adds to either."""


def time_steps(
    runner: Runner, settings: WorkerSettings, max_seq_len: int, vocab_size: int, has_graphs: bool
) -> StepCosts:
    """They write to block 0, so they must come before any request. No graph has drafts."""
    computes_here = runner.heartbeat.model_runs_on_cpu and settings.layout.num_ranks == 1

    def run(lengths: list[int]) -> float:
        step = SchedulerOutput()
        for dp_rank in range(settings.layout.num_dp_ranks):
            rows = rows_of(dp_rank, settings.max_batch_size)
            for row, length in zip(rows, lengths, strict=False):
                step.new_rows.append(NewRow(row, SamplingParams(), 0))
                token_ids = _varied_ids(range(row, row + length), vocab_size)
                states = ChunkStates(0, dict.fromkeys(range(1, length + 1), 0))
                step.chunks.append(Chunk(row, 0, token_ids, True, length - 1, states=states))
        start, cpu_start = time.perf_counter(), time.thread_time()
        runner.sample(step, runner.forward(step))()
        time_s, cpu_s = time.perf_counter() - start, time.thread_time() - cpu_start
        # Other processes are starting too, and their turns on its core are no part of a step.
        return cpu_s if computes_here and 0 < cpu_s < time_s else time_s

    most = settings.max_num_tokens
    verifying = _time(lambda count: run([count]), min(most, max_seq_len))
    if not has_graphs:
        return StepCosts(verifying, verifying)
    return StepCosts(_time(lambda n: run([1] * n), min(most, settings.max_batch_size)), verifying)


def copy_step_s(costs: StepCosts, share_of_bytes: float, num_sequences: int) -> float:
    """Of a step of the model's few-bit copy. Timing it too would only add noise to the ratio.

    Where drafts can pay at all, a step is the time to read its weights, and a little for each row.
    """
    reading_s = costs.plain_s(1)
    return _UNPACKING * share_of_bytes * reading_s + costs.plain_s(num_sequences) - reading_s


def _varied_ids(indices: range, vocab_size: int) -> list[int]:
    """Equal tokens would all choose the same experts."""
    return [index % vocab_size for index in indices]


def _time(run: Callable[[int], float], most: int) -> Curve:
    """The best of a few rounds, since other work can only slow a step down."""
    start = time.perf_counter()
    run(1)
    best = {1: run(1)}
    for count in itertools.takewhile(most.__ge__, _COUNTS[1:]):
        best[count] = run(count)
        if count >= 12 and best[count] > _LINEAR_FROM * best[1]:
            break
    for _ in range(_MOST_ROUNDS - 1):
        best = {count: min(time_s, run(count)) for count, time_s in best.items()}
        if time.perf_counter() - start > _ENOUGH_S:
            break
    # More tokens are never faster, so a count that seems slower than a larger one was disturbed.
    least_s = list(itertools.accumulate(reversed(best.values()), min))[::-1]
    times_s = least_s[:1]
    for (fewer, count), time_s in zip(itertools.pairwise(best), least_s[1:], strict=True):
        times_s.append(max(time_s, times_s[-1] + _LEAST_SLOPE * times_s[0] * (count - fewer)))
    return Curve(list(best), times_s)
