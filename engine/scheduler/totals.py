"""What an engine has done since it started."""

import math
import time
from dataclasses import dataclass

from splitserve.v1.worker_pb2 import Work

from ..types.scheduler_output import StepStats
from ..types.sequence import Sequence


@dataclass(slots=True)
class Totals:
    """The engine's thread writes it, and any other may read it."""

    num_planned_steps: int = 0
    num_steps: int = 0  # that have begun
    num_finished_steps: int = 0
    num_tokens: int = 0  # that went through the model. See `Sequence.num_copied`.
    num_prompt_tokens: int = 0  # of those
    num_accepted_tokens: int = 0  # of drafts
    num_preemptions: int = 0
    num_reused_blocks: int = 0  # of prompts, when they were first admitted
    num_missed_blocks: int = 0
    num_missing_blocks: int = 0  # for work that waits, since the last report
    busy_s: float = 0.0  # in steps
    prefill_s: float = 0.0  # in those that had part of a prompt
    num_prompts: int = 0
    decode_s: float = 0.0
    num_decode_steps: int = 0
    shortest_decode_s: float = math.inf
    last_decode_s: float = 0.0

    def count_admission(self, sequence: Sequence, tokens_per_block: int) -> None:
        stats = sequence.state.stats
        if not stats.num_admissions:
            num_reused = stats.num_cached_tokens // tokens_per_block
            self.num_reused_blocks += num_reused
            self.num_missed_blocks += -(-sequence.prompt_len // tokens_per_block) - num_reused
        stats.num_admissions += 1

    def count_chunk(self, step: StepStats, sequence: Sequence, start: int, num_tokens: int) -> None:
        """Here, in the step and in the request. A draft is not among its tokens."""
        state, stats = sequence.state, sequence.state.stats
        if num_copied := sequence.num_copied:
            start, num_tokens, sequence.num_copied = start - num_copied, num_tokens + num_copied, 0
            self.num_tokens += num_copied
            step.num_copied_tokens += num_copied
        if stats.first_scheduled_time is None:
            stats.first_scheduled_time = now = time.time()
            stats.first_iter = self.num_planned_steps + 1
            step.num_new_requests += 1
            step.queue_s += now - stats.arrival_time
        if start >= sequence.prompt_len and num_tokens == 1:
            step.num_decode_chunks += 1
            return
        step.num_context_chunks += 1
        stats.num_context_tokens += num_tokens
        if start < sequence.prompt_len:
            num_prompt_tokens = min(num_tokens, sequence.prompt_len - start)
            self.num_prompt_tokens += num_prompt_tokens
            if sequence.num_output_tokens or state.first_tokens or state.request.resumed:
                stats.num_recomputed_prompt_tokens += num_prompt_tokens

    def count_time(self, step: StepStats, duration_s: float) -> None:
        if step.num_context_chunks:
            self.prefill_s += duration_s
            self.num_prompts += step.num_new_requests
        else:
            self.decode_s += duration_s
            self.num_decode_steps += 1
            self.last_decode_s = duration_s
            self.shortest_decode_s = min(self.shortest_decode_s, duration_s)

    def work(self) -> Work:
        return Work(
            prefill_s=self.prefill_s,
            num_prompts=self.num_prompts,
            decode_s=self.decode_s,
            num_decode_steps=self.num_decode_steps,
            shortest_decode_s=self.shortest_decode_s if self.num_decode_steps else 0,
        )
