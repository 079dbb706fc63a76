"""`best_of`: of the sequences that were sampled, return the likeliest."""

from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import aclosing

from splitserve.v1.inference_pb2 import Request, Result

from ...core.protocol.cost import has_large_results
from ...core.protocol.requests import num_returned, wants_log_probs
from ...core.protocol.results import PROMPT_FIELDS, ResultCollector, take_fields


async def keep_best(results: AsyncGenerator[Result], request: Request) -> AsyncGenerator[Result]:
    collector, prompt = ResultCollector(has_large_results(request)), Result()
    lengths, sums = Counter[int](), dict[int, float]()
    async with aclosing(results):
        async for result in results:
            if (index := result.sequence_index) not in lengths:
                prompt.MergeFrom(take_fields(result, PROMPT_FIELDS))
            lengths[index] += len(result.log_probs)
            if result.HasField("cum_log_prob"):
                sums[index] = result.cum_log_prob
            collector.add(result)
    means = {index: sums.get(index, 0) / max(1, lengths[index]) for index in collector.indices}
    best = sorted(means, key=means.__getitem__, reverse=True)[: num_returned(request)]
    for rank, index in enumerate(best):
        for part in collector.parts(index, is_last=index == best[-1]):
            part.MergeFrom(prompt)
            part.sequence_index, prompt = rank, Result()
            if not wants_log_probs(request.output_config):
                take_fields(part, ("log_probs", "cum_log_prob"))
            yield part
