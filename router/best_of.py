"""`best_of`: of the sequences that were sampled, return the likeliest."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from splitserve.v1.inference_pb2 import Request, Result

from ..core.requests import num_returned, wants_log_probs
from ..core.results import PROMPT_FIELDS, SUMMARY_FIELDS, join_sequences, take_fields


async def keep_best(results: AsyncGenerator[Result], request: Request) -> AsyncGenerator[Result]:
    async with aclosing(results):
        sequences = join_sequences([result async for result in results])
    prompt = take_fields(sequences[0], PROMPT_FIELDS)
    summary = take_fields(sequences[-1], SUMMARY_FIELDS)
    best = sorted(sequences, key=_mean_log_prob, reverse=True)[: num_returned(request)]
    best[0].MergeFrom(prompt)
    best[-1].MergeFrom(summary)
    for index, result in enumerate(best):
        result.sequence_index = index
        if not wants_log_probs(request.output_config):
            take_fields(result, ("log_probs", "cum_log_prob"))
        yield result


def _mean_log_prob(result: Result) -> float:
    return result.cum_log_prob / max(1, len(result.log_probs))
