"""A job's sequences, and what comes out of them."""

from dataclasses import dataclass, field
from typing import Any

from splitserve.v1.inference_pb2 import LENGTH, NOT_FINISHED, STOP_WORDS, FinishReason

from ...core.utils.stop_words import Word
from .kv_connector import BlockTables
from .logits_processor import LogitsProcessorList
from .request import Job
from .sampler_output import SamplerOutput, TokenLogprobs


@dataclass(slots=True)
class Output:
    """A sequence's tokens since its last output."""

    job: Job
    sequence_index: int
    offset: int
    token_ids: list[int]
    log_probs: list[float]
    finish_reason: FinishReason
    is_last: bool  # of its sequence
    details: list[TokenLogprobs] = field(default_factory=list)
    stop_word: Word = ()
    beam_score: float | None = None
    is_final: bool = False  # the job's last
    leased_blocks: BlockTables | None = None  # the receiver must see to `end_lease`
    num_drafted: int = 0
    num_accepted: int = 0

    def prepend(self, earlier: "Output") -> None:
        """Take in the output that came just before this one."""
        self.offset = earlier.offset
        self.token_ids[:0] = earlier.token_ids
        self.log_probs[:0] = earlier.log_probs
        self.details[:0] = earlier.details
        self.num_drafted += earlier.num_drafted
        self.num_accepted += earlier.num_accepted


@dataclass(eq=False, slots=True)
class Sequence:
    """Tokens, and counters of how far the model has got through them.

    There is no prefill or decode phase. Chunks, cache hits and pulls just move the counters.
    """

    job: Job
    index: int
    token_ids: list[int]
    is_stem: bool = False
    """It samples once, and leaves its blocks to children. Every beam is one."""
    log_probs: list[float] = field(default_factory=list)
    details: list[TokenLogprobs] = field(default_factory=list)  # of the tokens not yet reported
    shaping: LogitsProcessorList | None = None
    score: float = 0.0  # a beam's
    rivals: SamplerOutput | None = None  # what a stem sampled
    finish_reason: FinishReason = NOT_FINISHED
    has_ended: bool = False  # finished, branched, handed off or aborted

    num_computed: int = 0  # tokens whose KV is stored
    num_drafter_computed: int = 0  # those whose KV a draft model has stored, if there is one
    num_in_flight: int = 0  # tokens in steps that have not come back
    num_awaited: int = 0  # tokens that those steps will sample
    num_reported: int = 0  # output tokens that have left the engine
    num_copied: int = 0
    """Tokens that it has from part of a cached block. Budgets and counters take them for part of
    its next chunk, so that no client can guess another's prompt a token at a time."""

    row: int | None = None  # its place in the runner's tensors, from admission to release
    lora_slot: int | None = None  # likewise
    notes: Any = None  # the drafter's
    is_loading: bool = False
    block_tables: BlockTables = field(default_factory=list)
    block_hashes: list[bytes] = field(default_factory=list)
    num_published_blocks: int = 0
    num_sent_blocks: int = 0  # block table entries that the runner has

    prompt_len: int = field(init=False)  # the job's, which a step reads many times over
    max_len: int = field(init=False)  # the length at which it leaves the batch
    is_special: bool = field(init=False)  # whether sampling has more to do for it

    def __post_init__(self) -> None:
        job = self.job
        self.prompt_len = len(job.prompt)
        self.max_len = self.prompt_len + max(1, job.max_tokens)
        if self.is_stem:
            self.max_len = len(self.token_ids) + 1
        self.is_special = self.is_stem or bool(job.shapers or job.wanted or not job.is_ready)

    @classmethod
    def root(cls, job: Job) -> "Sequence":
        return cls(job, 0, list(job.prompt), is_stem=job.branches)

    @property
    def num_blocks(self) -> int:
        return len(self.block_tables[0]) if self.block_tables else 0

    @property
    def num_output_tokens(self) -> int:
        return len(self.token_ids) - self.prompt_len

    @property
    def num_pending(self) -> int:
        """Tokens that could go into the next step. The last of the output never needs to."""
        length = len(self.token_ids) + self.num_awaited
        if self.is_loading or length >= self.max_len:
            return 0
        num_pending = length - self.num_computed - self.num_in_flight
        return num_pending if num_pending > 0 else 0  # a draft in flight goes beyond the length

    def child(self, index: int, sampled: SamplerOutput) -> "Sequence":
        """A sequence that goes on from this one with these tokens. It has no blocks yet."""
        child = Sequence(
            self.job,
            index,
            list(self.token_ids),
            log_probs=list(self.log_probs),
            details=list(self.details),
            shaping=self.shaping and self.shaping.fork(),
            num_drafter_computed=self.num_drafter_computed,
            block_hashes=list(self.block_hashes),
        )
        child.append(sampled)
        if self.job.search is not None:
            child.is_stem = child.is_special = True
            child.max_len = len(child.token_ids) + 1
        return child

    def append(self, sampled: SamplerOutput) -> None:
        """Add output, up to the token that ends it."""
        job = self.job
        if job.max_tokens == 0:
            self.finish_reason, self.has_ended = LENGTH, True
        for index, token_id in enumerate(sampled.token_ids):
            if self.has_ended:
                return
            self.token_ids.append(token_id)
            if job.wants_log_probs:
                self.log_probs.append(sampled.log_probs[index])
            if job.wanted:
                self.details.append(sampled.details[index])
            self.finish_reason = job.finish_reason(self.token_ids, self.num_output_tokens)
            self.has_ended = self.finish_reason != NOT_FINISHED

    def resume(self, token_ids: list[int]) -> None:
        """Put these in place of its output so far, as tokens that have been reported."""
        job, count = self.job, len(token_ids)
        self.token_ids[self.prompt_len :] = token_ids
        self.log_probs, self.details = [0.0] * count if job.wants_log_probs else [], []
        self.num_reported, self.shaping = count, None
        self.finish_reason = job.finish_reason(self.token_ids, count)
        self.has_ended = self.finish_reason != NOT_FINISHED

    def unreported(self) -> Output:
        job, offset = self.job, self.num_reported
        token_ids, log_probs = self.token_ids[self.prompt_len + offset :], self.log_probs[offset:]
        reason, is_last = self.finish_reason, self.has_ended
        output = Output(
            job, self.index, offset, token_ids, log_probs, reason, is_last, self.details
        )
        if reason == STOP_WORDS and job.stop_words is not None:
            output.stop_word = job.stop_words.match(self.token_ids, self.num_output_tokens)
        return output

    def report(self) -> Output:
        output = self.unreported()
        self.num_reported += len(output.token_ids)
        self.details = []
        output.is_final = self.has_ended and all(s.has_ended for s in self.job.sequences)
        return output
