"""Converts the engine's outputs for one request into `Result`s."""

import time
from collections import defaultdict

from splitserve.v1.inference_pb2 import (
    CANCELLED,
    TIMED_OUT,
    FinishReason,
    PerfMetrics,
    Request,
    Result,
)
from splitserve.v1.worker_pb2 import WorkerInfo

from ...core.multimodal.transfer import split_into_entries
from ...core.observability.meters import TokenTimer
from ...core.protocol.results import DraftStats, count_usage
from ...engine.types.multimodal import MultimodalInput
from ...engine.types.sequence import RequestState, SequenceOutput


class OutputProcessor:
    def __init__(
        self, state: RequestState, info: WorkerInfo, request: Request, timer: TokenTimer | None
    ) -> None:
        beams, resumed, media = state.request.beams, state.request.resumed, state.request.media
        count = beams.num_returned if beams else state.request.num_sequences
        indices = [index for index in range(count) if index not in state.dropped_indices]
        self.num_sent = {i: len(resumed[i].token_ids) if i in resumed else 0 for i in indices}
        """How many tokens have been sent, for each sequence that has not ended."""
        self.finish_reasons: set[FinishReason] = set()
        self._state = state
        self._info = info
        self._timer = timer
        self._wants_metrics = request.output_config.return_perf_metrics
        self._unstarted = set(indices)
        self._prompt_outputs_due = True
        self._media = media if media and media.is_returned else None  # until it is sent
        self._arrival_time = time.time()
        self._first_token_time = 0.0
        self._drafts = DraftStats()
        self._cum_log_probs = defaultdict[int, float](float)
        self._cum_log_probs.update(enumerate(s.cum_log_prob for s in request.resume))
        self.num_tokens = sum(len(sequence.output_token_ids) for sequence in request.resume)

    def write(self, output: SequenceOutput, result: Result) -> bool:
        """Returns whether it has a summary, as a sequence's first result and its last do."""
        index = result.sequence_index = output.sequence_index
        result.output_token_ids.extend(output.token_ids)
        result.output_offset = output.offset
        if num_tokens := len(output.token_ids):
            self.num_tokens += num_tokens
            if index in self.num_sent:
                self.num_sent[index] += num_tokens
            if self._timer:
                self._timer.tick(index, num_tokens)
        if output.num_drafted:
            result.num_draft_tokens = output.num_drafted
            result.num_accepted_draft_tokens = output.num_accepted
            self._drafts.add(result)
        if output.log_probs:
            result.log_probs.extend(output.log_probs)
            for log_prob in output.log_probs:  # one at a time, as any other worker would add them
                self._cum_log_probs[index] += log_prob
            result.cum_log_prob = self._cum_log_probs[index]
        for log_probs, logits, hidden_state in output.details:
            if log_probs is not None:
                result.log_prob_details.append(log_probs)
            if logits is not None:
                result.generation_logits.append(logits)
            if hidden_state is not None:
                result.generation_hidden_states.append(hidden_state)
        if has_summary := index in self._unstarted or output.is_last:
            self._unstarted.discard(index)
            self._add_prompt_outputs(output, result)
            if output.token_ids:
                self._first_token_time = self._first_token_time or time.time()
            self.summarize(result, self._wants_metrics)
        if output.is_last:
            self._finish(output, result)
        return has_summary

    def summarize(self, result: Result, with_metrics: bool) -> None:
        result.cached_tokens = self._state.num_spared_tokens(
            self._state.stats.num_tokens_in_cached_blocks
        )
        if with_metrics:
            self._measure(result.perf_metrics)

    def _add_prompt_outputs(self, output: SequenceOutput, result: Result) -> None:
        is_computed = output.token_ids or output.finish_reason not in (TIMED_OUT, CANCELLED)
        if self._prompt_outputs_due and is_computed and self._state.prompt_result is not None:
            result.MergeFrom(self._state.prompt_result)
            self._prompt_outputs_due = False
        if self._media is not None and is_computed:
            add_encoder_output(self._media, result)
            self._media = None

    def _finish(self, output: SequenceOutput, result: Result) -> None:
        self.num_sent.pop(output.sequence_index, None)
        self.finish_reasons.add(output.finish_reason)
        result.is_sequence_final = True
        result.finish_reason = output.finish_reason
        self._drafts.count_steps(result)
        if output.stop_word:
            result.stop_reason.tokens.token_ids.extend(output.stop_word)
        if output.beam_score is not None:
            result.beam_score = output.beam_score
        if output.is_final:
            result.is_final = True
            result.usage.CopyFrom(count_usage(len(self._state.request.prompt), self.num_tokens))

    def _measure(self, metrics: PerfMetrics) -> None:
        stats = self._state.stats
        metrics.context_server = self._info.id
        metrics.arrival_time = self._arrival_time
        if stats.first_scheduled_time is not None:
            metrics.first_scheduled_time = stats.first_scheduled_time
        metrics.last_token_time = time.time()
        if self._first_token_time:
            metrics.first_token_time = self._first_token_time
        tokens_per_block = self._info.cache_state.groups[0].tokens_per_block
        num_prompt_blocks = -(-len(self._state.request.prompt) // tokens_per_block)
        metrics.num_allocated_blocks = stats.num_blocks
        metrics.num_reused_blocks = stats.num_cached_tokens // tokens_per_block
        metrics.num_missed_blocks = num_prompt_blocks - metrics.num_reused_blocks
        metrics.num_blocks_from_host = stats.num_blocks_from_host
        metrics.num_blocks_from_disk = stats.num_blocks_from_disk
        metrics.kv_cache_hit_rate = metrics.num_reused_blocks / num_prompt_blocks
        metrics.num_recomputed_prompt_tokens = stats.num_recomputed_prompt_tokens
        metrics.num_preemptions = stats.num_preemptions
        self._drafts.fill_metrics(metrics)
        metrics.first_iter, metrics.last_iter = stats.first_iter, stats.last_iter


def add_encoder_output(media: MultimodalInput, result: Result) -> None:
    for index, rows in sorted(media.rows.items()):
        result.encoder_output.extend(split_into_entries(index, rows, media.spans[index].grid))
