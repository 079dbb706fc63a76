"""A request's output so far, which is all that another worker needs to resume it."""

from collections import defaultdict
from typing import Any

from splitserve.v1.inference_pb2 import PerfMetrics, Request, Result, SequenceSoFar

from ...core.protocol.requests import num_returned
from ...core.protocol.results import delete_tokens

_CONTEXT_METRICS = (
    "context_server",
    "first_scheduled_time",
    "first_iter",
    "num_reused_blocks",
    "num_missed_blocks",
    "kv_cache_hit_rate",
    "num_blocks_from_host",
    "num_blocks_from_disk",
)


class Progress:
    def __init__(self, request: Request) -> None:
        self._num_sequences = num_returned(request)
        self._outputs = defaultdict[int, list[int]](list)  # a context phase lists every beam
        self._ended: set[int] = set()
        self._context_metrics: dict[str, Any] = {}
        for index, sequence in enumerate(request.resume):
            self._outputs[index] += sequence.output_token_ids
            if sequence.has_ended:
                self.end(index)

    @property
    def num_tokens(self) -> int:
        return sum(map(len, self._outputs.values()))

    def add(self, result: Result) -> None:
        """Record a worker's result, and cut from it any tokens that were seen before."""
        output = self._outputs[result.sequence_index]
        if (num_repeated := len(output) - result.output_offset) > 0:
            delete_tokens(result, slice(num_repeated))
            result.output_offset = len(output)
        output += result.output_token_ids[:]
        if result.is_sequence_final:
            self.end(result.sequence_index)
        if result.HasField("perf_metrics"):
            self.carry_over(result.perf_metrics)

    def end(self, index: int) -> None:
        self._ended.add(index)

    def carry_over(self, metrics: PerfMetrics) -> None:
        """Copy the first worker's metrics about the prompt into those of later workers."""
        for name, value in self._context_metrics.items():
            setattr(metrics, name, value)
        if metrics.HasField("first_scheduled_time"):
            self._context_metrics = {name: getattr(metrics, name) for name in _CONTEXT_METRICS}

    def so_far(self) -> list[SequenceSoFar]:
        return [
            SequenceSoFar(output_token_ids=self._outputs[index], has_ended=index in self._ended)
            for index in range(self._num_sequences)
        ]
