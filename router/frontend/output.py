"""Workers' results into the client's: text, usage and timing."""

import functools
import time

from splitserve.v1.inference_pb2 import FinishReason, PerfMetrics, Request, Result

from ...core.observability.meters import TokenTimer
from ...core.observability.records import RequestRecord, outcome_of
from ...core.protocol import requests
from ...core.protocol.results import DraftStats, count_usage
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
        self._journey = routed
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
        """Take in the output that the client has already. It is long work, for a thread."""
        for index, earlier in enumerate(self._request.resume):
            if not earlier.has_ended:
                self._resumed[index] = self._new_text(index)
                self._resumed[index].resume(earlier)

    def complete(self, result: Result) -> bool:
        """Make a worker's result the client's, in place. Returns False if it is not for them."""
        if result.HasField("perf_metrics"):  # a sequence's first result, or its last
            self._set_summary_aside(result)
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
                self._journey.drop_sequence(index)
        if result.is_final:
            self._add_summary(result)
        return True

    def record(self, error: RequestError | None) -> RequestRecord:
        """With no error and no final result, the client has hung up."""
        outcome = outcome_of(self._finish_reasons)
        if not self._has_ended:
            self._stop_clock()
            outcome = "error" if error else "cancelled"
        origin = self._journey.origin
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
        """Not before it is needed, since a whole list may be waiting in the queue."""
        return TextRules(self._request, self._tokenizer)

    def _new_text(self, index: int) -> SequenceText:
        name = f"{self._journey.request_context.request_id}_{index}"
        return SequenceText(self._rules, name)

    def _add_prompt(self, result: Result) -> None:
        result.text = self._echo + result.text
        if self._owes_prompt_ids:
            result.prompt_token_ids.extend(self._request.input_token_ids)
            self._owes_prompt_ids = False

    def _set_summary_aside(self, result: Result) -> None:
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
        metrics.migrations = self._journey.num_migrations
        metrics.arrival_time = self._journey.request_context.arrival_time
        if self._num_tokens and self._first_token_time:
            metrics.first_token_time = self._first_token_time
        else:
            metrics.ClearField("first_token_time")
        metrics.last_token_time = time.time()
