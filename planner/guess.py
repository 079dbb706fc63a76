"""What a worker could take if all requests were alike and evenly spaced.

It is rough, and no figure is reported from it. It chooses what to simulate, and the first rate.
"""

import bisect
import statistics
from typing import NamedTuple, Self

from ..loadtest.load.limits import Slo
from ..loadtest.load.records import percentile
from ..loadtest.load.workload import Workload
from .fleet import Fleet
from .simulation.traffic import prompt_len

_FOR_BURSTS = 0.9
_MOST_GAPS_ALL_COUNTED = 100  # of more, the 99th percentile leaves the longest out
_STEPS_WAITED = 1.5  # by a hand-off: before its pull starts, and after it ends


class Shape(NamedTuple):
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


def guess_rate(fleet: Fleet, shape: Shape, limits: Slo) -> float:
    """For each worker. It is never 0, since prefix hits or luck may yet meet the limits."""
    rate = (
        _prefill_rate(fleet, shape)
        if fleet.role == "context"
        else _decode_rate(fleet, shape, limits)
    )
    if fleet.role != "generation" and limits.ttft_ms:  # the time that is left for a queue
        rate *= max(0.1, 1 - 1000 * _prefill_s(fleet, shape.long_prompt) / limits.ttft_ms)
    return _FOR_BURSTS * rate


def _prefill_s(fleet: Fleet, length: int) -> float:
    costs, (num_whole, rest) = fleet.costs, divmod(length, fleet.settings.max_num_tokens)
    whole_s = costs.by_tokens.at(fleet.settings.max_num_tokens)
    return num_whole * whole_s + costs.step_s(rest, 1, 0, costs.pairs(0, length))


def _prefill_rate(fleet: Fleet, shape: Shape) -> float:
    """Prompts share steps."""
    costs, chunk = fleet.costs, fleet.settings.max_num_tokens
    attention_s = costs.pair_s * costs.pairs(0, round(shape.prompt))
    return costs.pipeline_parallel_size / (
        shape.prompt * costs.by_tokens.at(chunk) / chunk + attention_s
    )


def _decode_rate(fleet: Fleet, shape: Shape, limits: Slo) -> float:
    """With the largest batch that fits, and whose longest step is within the limit."""
    costs, chunk = fleet.costs, fleet.settings.max_num_tokens
    num_stages, is_mixed = costs.pipeline_parallel_size, fleet.role == "mixed"
    tokens_per_stream = 1 + is_mixed * shape.prompt / shape.output

    def step_s(batch: int, num_tokens: int) -> float:
        num_pairs = max(0, num_tokens - batch) * costs.keys(round(shape.prompt / 2))
        return costs.step_s(num_tokens, batch, batch * costs.keys(round(shape.context)), num_pairs)

    def longest_ms(batch: int) -> float:
        gap_s = step_s(batch, min(chunk, batch + is_mixed * shape.long_prompt))
        if shape.shows_hand_off and not is_mixed:
            gap_s += _STEPS_WAITED * gap_s / num_stages + costs.pull_s(round(shape.prompt))
        return 1000 * gap_s

    num_rows = min(fleet.settings.max_batch_size, fleet.kv_tokens / shape.context)
    batches = range(1, 1 + max(1, int(min(num_rows / num_stages, chunk / tokens_per_stream))))
    batch = bisect.bisect(batches, limits.itl_ms, key=longest_ms) if limits.itl_ms else batches[-1]
    share, batch = 1 if batch else 0.1, max(1, batch)
    mean_step_s = step_s(batch, round(batch * tokens_per_stream))
    return share * num_stages * batch / shape.output / mean_step_s
