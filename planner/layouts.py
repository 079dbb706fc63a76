"""Chooses the parallel layouts and chunk sizes to simulate for one role, unless the user set them.

A rough estimate of each one's rate, with all requests alike and evenly spaced, ranks them and
gives the first rate to try. No estimate is ever reported.
"""

import bisect
import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

from ..core.config.engine import SpeculativeConfig
from ..core.config.settings import Role, WorkerSettings
from ..engine.spec_decode.self_draft import LONGEST_STEP
from ..loadtest.load.limits import Slo
from ..loadtest.load.records import percentile
from ..loadtest.load.workload import Workload
from .costs.model import CHUNK_SIZES, WorkerCosts
from .fleet import Fleet
from .problem import Problem
from .simulation.traffic import prompt_len
from .trial import Cell, make_cell

_FOR_BURSTS = 0.9
_MOST_GAPS_ALL_COUNTED = 100  # with more, the 99th percentile leaves the longest out
_STEPS_WAITED = 1.5  # by a hand-off: before its pull starts, and after it ends
_LAYOUT_KEYS = ("tensor_parallel_size", "pipeline_parallel_size", "num_threads")
_NUM_LAYOUTS = 2  # that are simulated
_LEAST_GAIN = 1.04  # for another chunk size to be worth a search


class LengthStats(NamedTuple):
    """A workload's lengths, in tokens."""

    prompt: float
    long_prompt: int  # the 90th percentile
    output: float
    context: float  # of a sequence that decodes, on average over its tokens
    shows_hand_off: bool  # whether that gap counts for too many requests to be ignored

    @classmethod
    def of(cls, workload: Workload) -> Self:
        prompts = [prompt_len(spec) for spec in workload.requests]
        outputs = [spec.max_tokens for spec in workload.requests]
        contexts = [prompt + output / 2 for prompt, output in zip(prompts, outputs, strict=True)]
        mean, long_prompt = statistics.fmean, int(percentile(sorted(prompts), 90))
        shows_hand_off = percentile(sorted(outputs), 5) <= _MOST_GAPS_ALL_COUNTED
        return cls(
            mean(prompts), long_prompt, mean(outputs), mean(contexts, outputs), shows_hand_off
        )


def estimate_rate(fleet: Fleet, lengths: LengthStats, limits: Slo) -> float:
    """Estimates one worker's rate. It is never 0, since prefix hits may still meet the limits."""
    rate = (
        _prefill_rate(fleet, lengths)
        if fleet.role == "context"
        else _decode_rate(fleet, lengths, limits)
    )
    if fleet.role != "generation" and limits.ttft_ms:  # the time that is left for queueing
        rate *= max(0.1, 1 - 1000 * _prefill_s(fleet, lengths.long_prompt) / limits.ttft_ms)
    return _FOR_BURSTS * rate


def _prefill_s(fleet: Fleet, length: int) -> float:
    costs, (num_whole, rest) = fleet.costs, divmod(length, fleet.settings.max_num_tokens)
    whole_s = costs.by_tokens.at(fleet.settings.max_num_tokens)
    return num_whole * whole_s + costs.step_s(rest, 1, 0, costs.pairs(0, length))


def _prefill_rate(fleet: Fleet, lengths: LengthStats) -> float:
    """The rate of a context server whose steps are all full."""
    costs, chunk = fleet.costs, fleet.settings.max_num_tokens
    attention_s = costs.pair_s * costs.pairs(0, round(lengths.prompt))
    return costs.pipeline_parallel_size / (
        lengths.prompt * costs.by_tokens.at(chunk) / chunk + attention_s
    )


def _decode_rate(fleet: Fleet, lengths: LengthStats, limits: Slo) -> float:
    """The rate with the largest batch that fits, and whose steps are within the limits."""
    costs, chunk = fleet.costs, fleet.settings.max_num_tokens
    num_stages, is_mixed = costs.pipeline_parallel_size, fleet.role == "mixed"
    tokens_per_stream = 1 + is_mixed * lengths.prompt / lengths.output

    def step_s(batch: int, num_tokens: int) -> float:
        num_pairs = max(0, num_tokens - batch) * costs.keys(round(lengths.prompt / 2))
        return costs.step_s(
            num_tokens, batch, batch * costs.keys(round(lengths.context)), num_pairs
        )

    def mean_ms(batch: int) -> float:
        return 1000 * step_s(batch, round(batch * tokens_per_stream))

    def longest_ms(batch: int) -> float:
        gap_s = step_s(batch, min(chunk, batch + is_mixed * lengths.long_prompt))
        if lengths.shows_hand_off and not is_mixed:
            gap_s += _STEPS_WAITED * gap_s / num_stages + costs.pull_s(round(lengths.prompt))
        return 1000 * gap_s

    num_rows = min(fleet.batch_size, fleet.kv_tokens / lengths.context)
    batches = range(1, 1 + max(1, int(min(num_rows / num_stages, chunk / tokens_per_stream))))
    batch = min(
        bisect.bisect(batches, limits.itl_ms or math.inf, key=longest_ms),
        bisect.bisect(batches, limits.tpot_ms or math.inf, key=mean_ms),
    )
    share, batch = 1 if batch else 0.1, max(1, batch)
    return share * num_stages * batch / lengths.output / (mean_ms(batch) / 1000)


@dataclass(frozen=True)
class ChunkSearch:
    """One layout's part in a search, which may run in a process of its own."""

    problem: Problem
    fleets: list[Fleet]
    """The same fleet with each chunk size, in rising order."""
    estimates: list[float]

    def run(self) -> Cell:
        """Climbs both ways from the best estimate while that helps. Most lose after one run."""
        start = self.estimates.index(max(self.estimates))
        (best := make_cell(self.fleets[start], self.problem)).search(self.estimates[start])
        for others in (self.fleets[start + 1 :], reversed(self.fleets[:start])):
            for cell in (make_cell(fleet, self.problem) for fleet in others):
                if not cell.beats(_LEAST_GAIN * best.rate_per_worker or self.estimates[start] / 8):
                    break
                best = cell
        return best


def layouts_to_search(problem: Problem, role: Role, budget: int) -> list[ChunkSearch]:
    given, lengths, searches = problem.settings.workers[role], LengthStats.of(problem.workload), []
    for costs in _layouts(problem, role, budget):
        count = budget // costs.num_devices
        own = _with_safe_drafts(Fleet(role, count, costs, given), lengths, problem.limits)
        fleets = [Fleet.of(role, count, costs, own, c) for c in _chunks(problem, role, costs)]
        estimates = [estimate_rate(fleet, lengths, problem.limits) for fleet in fleets]
        searches.append(ChunkSearch(problem, fleets, estimates))

    def num_workers(search: ChunkSearch) -> int:
        if problem.rate is None:
            return search.fleets[0].num_workers
        return math.ceil(problem.rate / max(search.estimates))

    def rank(search: ChunkSearch) -> tuple[int, float]:
        count, size = num_workers(search), search.fleets[0].costs.num_devices
        return count * size if problem.rate else 0, -max(search.estimates) * count

    # The smallest layout is kept too if the others would leave the other fleet little choice.
    ranked = sorted(searches, key=rank)
    chosen = ranked[:_NUM_LAYOUTS]
    is_coarse = role != "mixed" and all(num_workers(each) < 4 for each in chosen)
    return chosen + [s for s in ranked[_NUM_LAYOUTS:] if is_coarse and s is searches[0]]


def _with_safe_drafts(fleet: Fleet, lengths: LengthStats, limits: Slo) -> WorkerSettings:
    """Its settings, with the default drafts off if their steps could outlast the limit on gaps.

    Only plain steps are simulated. Drafts that stay within the limit can only do better.
    """
    costs, given = fleet.costs, fleet.settings
    if not (fleet.may_draft and limits.itl_ms) or "speculative_config" in given.model_fields_set:
        return given
    step_s = costs.step_s(1, 1, costs.keys(round(lengths.context)), 0)
    gap_s = LONGEST_STEP * step_s
    if fleet.role == "generation" and lengths.shows_hand_off:  # it waits for such a step to end
        gap_s += costs.pull_s(round(lengths.prompt)) + step_s
    if 1000 * gap_s <= limits.itl_ms:
        return given
    return given.model_copy(update={"speculative_config": SpeculativeConfig(max_draft_len=0)})


def _layouts(problem: Problem, role: Role, budget: int) -> Iterator[WorkerCosts]:
    given = problem.settings.workers[role]
    fixed = [key for key in _LAYOUT_KEYS if key in given.model_fields_set]
    longest = max(prompt_len(spec) + spec.max_tokens for spec in problem.workload.requests)
    for costs in problem.costs.layouts:
        is_allowed = all(getattr(costs, key) in (getattr(given, key), None) for key in fixed)
        holds_all = Fleet(role, 1, costs, given).kv_tokens >= longest
        if is_allowed and holds_all and costs.num_devices <= budget:
            yield costs


def _chunks(problem: Problem, role: Role, costs: WorkerCosts) -> tuple[int, ...]:
    given, chunks = problem.settings.workers[role], CHUNK_SIZES[problem.costs.device]
    if "max_num_tokens" in given.model_fields_set:
        return (given.max_num_tokens,)
    if role == "mixed" and (limit_ms := problem.limits.itl_ms):
        return tuple(c for c in chunks if 1000 * costs.by_tokens.at(c) < limit_ms) or chunks[:1]
    if role == "generation":  # it has no prompts
        return chunks[-1:]
    return chunks[-1:] if role == "context" and costs.pipeline_parallel_size == 1 else chunks
