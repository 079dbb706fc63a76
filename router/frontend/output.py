"""Turns workers' results into the client's: text, usage, timing and `best_of`."""

import functools
import time
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import aclosing

from splitserve.v1.inference_pb2 import FinishReason, PerfMetrics, Request, Result

from ...core.observability.meters import TokenTimer
from ...core.observability.records import RequestRecord, outcome_of
from ...core.protocol import requests
from ...core.protocol.cost import has_large_results
from ...core.protocol.results import (
    PROMPT_FIELDS,
    DraftStats,
    ResultCollector,
    count_usage,
    take_fields,
)
from ...core.utils.errors import RequestError
from ..dispatch.routed_request import RoutedRequest
from ..text.prompts import continues_session, prompt_text
from ..text.sequence_text import SequenceText, TextRules
from ..text.tokenizer import Tokenizer


class OutputBuilder:
    def __init__(
        self,
        request: Request,
        tokenizer: Tokenizer,
        routed: RoutedRequest,
        clock: TokenTimer | None,
    ) -> None:
        config = request.output_config
        self._request = request
        self._tokenizer = tokenizer
        self._routed = routed
        self._clock = clock
        self._sequences: dict[int, SequenceText] = {}
        self._resumed: dict[int, SequenceText] = {}
        self._is_whole = not requests.is_context_only(request)
        self._num_open = requests.num_returned(routed.request)
        self._num_open -= sum(sequence.has_ended for sequence in request.resume)
        self._echo = prompt_text(request, tokenizer) if config.include_input_in_output else ""
        is_needed = requests.is_context_only(request) or config.HasField("prompt_top_log_probs")
        is_made_here = request.HasField("prompt") or continues_session(request)
        is_made_here = is_made_here or requests.has_media(request)
        self._owes_prompt_ids = is_needed and is_made_here
        self._metrics = PerfMetrics()
        self._drafts = DraftStats()
        self._finish_reasons: set[FinishReason] = set()
        self._has_ended = False
        self._first_token_time = 0.0
        self._cached_tokens: int | None = None
        self._num_tokens = sum(len(sequence.output_token_ids) for sequence in request.resume)

    def resume(self) -> None:
        """Detokenize the output that the client already has. It is slow, so run it in a thread."""
        for index, earlier in enumerate(self._request.resume):
            if not earlier.has_ended:
                self._resumed[index] = self._new_text(index)
                self._resumed[index].resume(earlier)

    def complete(self, result: Result) -> bool:
        """Complete a result in place. Returns False if the client should not get it."""
        if result.HasField("perf_metrics"):  # a sequence's first result, or its last
            self._take_summary(result)
        index = result.sequence_index
        if is_new := (sequence := self._sequences.get(index)) is None:
            sequence = self._sequences[index] = self._resumed.get(index) or self._new_text(index)
        elif sequence.has_ended:  # here, or in the context phase
            return False
        was_final = result.is_sequence_final
        sequence.complete(result)
        if num_tokens := len(result.output_token_ids):
            self._num_tokens += num_tokens
            if self._clock:
                self._clock.tick(index, num_tokens)
        if result.num_draft_tokens:
            # A stop string may have cut them short.
            result.num_accepted_draft_tokens = min(result.num_accepted_draft_tokens, num_tokens)
            self._drafts.add(result)
        if is_new:
            self._add_prompt(result)
        if sequence.has_ended:
            self._drafts.count_steps(result)
            self._num_open -= 1
            self._finish_reasons.add(result.finish_reason)
            result.is_final |= self._num_open == 0 and self._is_whole
            if not was_final and not result.is_final:
                self._routed.drop_sequence(index)
        if result.is_final:
            self._add_summary(result)
        return True

    def record(self, error: RequestError | None) -> RequestRecord:
        """With no error and no final result, the client has hung up."""
        outcome = outcome_of(self._finish_reasons)
        if not self._has_ended:
            self._stop_clock()
            outcome = "error" if error else "cancelled"
        origin = self._routed.origin
        return RequestRecord(
            origin.request_id,
            self._request,
            self._metrics,
            self._num_tokens,
            self._cached_tokens or 0,
            outcome,
            origin.prompt_index,
            error,
        )

    @functools.cached_property
    def _rules(self) -> TextRules:
        """Built late, since a whole list of prompts may be waiting in the queue."""
        return TextRules(self._request, self._tokenizer)

    def _new_text(self, index: int) -> SequenceText:
        name = f"{self._routed.request_context.request_id}_{index}"
        return SequenceText(self._rules, name)

    def _add_prompt(self, result: Result) -> None:
        result.text = self._echo + result.text
        if self._owes_prompt_ids:
            result.prompt_token_ids.extend(self._request.input_token_ids)
            self._owes_prompt_ids = False

    def _take_summary(self, result: Result) -> None:
        self._first_token_time = self._first_token_time or time.time()
        if self._cached_tokens is None or result.cached_tokens < self._cached_tokens:
            self._cached_tokens = result.cached_tokens
        self._metrics.CopyFrom(result.perf_metrics)
        for name in ("cached_tokens", "perf_metrics", "usage"):
            result.ClearField(name)

    def _add_summary(self, result: Result) -> None:
        self._has_ended = True
        self._stop_clock()
        result.usage.CopyFrom(count_usage(len(self._request.input_token_ids), self._num_tokens))
        result.usage.reasoning_tokens = sum(
            s.num_reasoning_tokens for s in self._sequences.values()
        )
        result.cached_tokens = self._cached_tokens or 0
        if self._is_whole:
            result.ClearField("context_phase_params")
        if self._request.output_config.return_perf_metrics:
            result.perf_metrics.CopyFrom(self._metrics)

    def _stop_clock(self) -> None:
        metrics = self._metrics
        self._drafts.fill_metrics(metrics)
        metrics.migrations = self._routed.num_migrations
        metrics.arrival_time = self._routed.request_context.arrival_time
        if self._num_tokens and self._first_token_time:
            metrics.first_token_time = self._first_token_time
        else:
            metrics.ClearField("first_token_time")
        metrics.last_token_time = time.time()


async def keep_best(results: AsyncGenerator[Result], request: Request) -> AsyncGenerator[Result]:
    """For `best_of`: return the sequences with the highest mean log-prob."""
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
    best = sorted(means, key=means.__getitem__, reverse=True)[: requests.num_returned(request)]
    for rank, index in enumerate(best):
        for part in collector.parts(index, is_last=index == best[-1]):
            part.MergeFrom(prompt)
            part.sequence_index, prompt = rank, Result()
            if not requests.wants_log_probs(request.output_config):
                take_fields(part, ("log_probs", "cum_log_prob"))
            yield part
