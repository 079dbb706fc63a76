"""What an engine has done since it started."""

import math
import time
from dataclasses import dataclass

from splitserve.v1.worker_pb2 import Work

from ..types.scheduler_output import SchedulerOutput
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
    num_missing_blocks: int = 0  # for work that waits. Whoever frees some clears it.
    busy_s: float = 0.0  # in steps
    prefill_s: float = 0.0  # in those that had part of a prompt
    num_prompts: int = 0
    decode_s: float = 0.0
    num_decode_steps: int = 0
    shortest_decode_s: float = math.inf

    def count_chunk(
        self, plan: SchedulerOutput, sequence: Sequence, start: int, num_tokens: int
    ) -> None:
        """Here, in the plan and in the job. A draft is not among its tokens."""
        job, num_copied, sequence.num_copied = sequence.job, sequence.num_copied, 0
        if num_copied:
            start, num_tokens = start - num_copied, num_tokens + num_copied
            self.num_tokens += num_copied
            plan.num_copied_tokens += num_copied
        if job.stats.first_scheduled_time is None:
            job.stats.first_scheduled_time = now = time.time()
            job.stats.first_iter = self.num_planned_steps + 1
            plan.num_new_jobs += 1
            plan.queue_s += now - job.stats.arrival_time
        if start < sequence.prompt_len or num_tokens > 1:
            plan.num_context_chunks += 1
            job.stats.num_context_tokens += num_tokens
        if start < sequence.prompt_len:
            num_prompt_tokens = min(num_tokens, sequence.prompt_len - start)
            self.num_prompt_tokens += num_prompt_tokens
            if sequence.num_output_tokens or job.first_tokens or job.resumed:
                job.stats.num_recomputed_prompt_tokens += num_prompt_tokens

    def count_time(self, plan: SchedulerOutput, duration_s: float) -> None:
        if plan.num_context_chunks:
            self.prefill_s += duration_s
            self.num_prompts += plan.num_new_jobs
        else:
            self.decode_s += duration_s
            self.num_decode_steps += 1
            self.shortest_decode_s = min(self.shortest_decode_s, duration_s)

    def work(self) -> Work:
        return Work(
            prefill_s=self.prefill_s,
            num_prompts=self.num_prompts,
            decode_s=self.decode_s,
            num_decode_steps=self.num_decode_steps,
            shortest_decode_s=self.shortest_decode_s if self.num_decode_steps else 0,
        )
