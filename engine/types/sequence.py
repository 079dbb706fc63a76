"""A request's progress in the scheduler. Only the engine's thread writes any of this."""

import itertools
import time
from collections.abc import Sequence as Seq
from dataclasses import dataclass, field

from splitserve.v1.inference_pb2 import LENGTH, NOT_FINISHED, STOP_WORDS, FinishReason, Result

from ...core.utils.errors import RequestError
from ...core.utils.stop_words import Word
from .kv_connector import NO_BLOCK, BlockTables, KvSource
from .request import EngineRequest
from .runner_output import Draft
from .sampler_output import SamplerOutput, TokenLogprobs

_new_id = itertools.count(1).__next__


@dataclass
class RequestStats:
    arrival_time: float = field(default_factory=time.time)
    first_scheduled_time: float | None = None
    first_iter: int = 0  # the numbers of steps, which count from 1
    last_iter: int = 0  # of those that have finished
    num_context_tokens: int = 0  # that were computed here, for the prompt or after a preemption
    num_cached_tokens: int = 0
    num_blocks_from_host: int = 0
    num_blocks_from_disk: int = 0
    num_recomputed_prompt_tokens: int = 0
    num_preemptions: int = 0
    num_admissions: int = 0
    num_blocks: int = 0
    tokens_per_block: int = 1

    @property
    def num_tokens_in_cached_blocks(self) -> int:
        """Clients are told only of whole blocks. See `Sequence.num_copied`."""
        return self.num_cached_tokens - self.num_cached_tokens % self.tokens_per_block


@dataclass(eq=False)
class RequestState:
    request: EngineRequest
    is_ready: bool = True  # false while its grammar compiles, or its adapter is fetched
    dropped_indices: set[int] = field(default_factory=set)  # of sequences that nobody wants

    id: int = field(default_factory=_new_id)  # by which the runner knows the request
    sequences: list["Sequence"] = field(default_factory=list)
    finished_beams: list["Sequence"] = field(default_factory=list)  # the best first
    best_beams: list["Sequence"] = field(default_factory=list)  # those, and the running ones
    first_tokens: SamplerOutput | None = None  # one for each sequence or beam
    draft_token_ids: Seq[int] = ()  # how the output may start
    prompt_result: Result | None = None
    next_prompt_output: int = 0  # the first position that `prompt_outputs` still need

    source: KvSource | None = None  # the connector's, until it has been tried
    blocks_with_gaps: set[tuple[int, int]] = field(default_factory=set)  # see `KvSource.has_gaps`
    dp_rank: int = 0  # whose pool has its blocks, under attention DP
    is_held_back: bool = False  # it is left out of steps until its client catches up
    failure: RequestError | None = None
    has_failed_step: bool = False  # which cost it its recurrent state
    stats: RequestStats = field(default_factory=RequestStats)

    def __post_init__(self) -> None:
        request, length = self.request, len(self.request.prompt)
        outputs = request.prompt_outputs
        self.next_prompt_output = outputs.first_position(length) if outputs else length
        self.source, self.dp_rank = request.connector.source, request.connector.dp_rank
        self.draft_token_ids = request.draft_token_ids
        self.take_first_tokens()

    def take_first_tokens(self) -> None:
        """Copy the context server's first tokens and draft from the connector, if it has them."""
        connector = self.request.connector
        self.first_tokens = self.first_tokens or connector.first_tokens
        self.draft_token_ids = connector.draft_token_ids or self.draft_token_ids

    def num_spared_tokens(self, num_cached_tokens: int) -> int:
        """How many of the prompt's cached tokens were not recomputed later either."""
        num_kept = len(self.request.prompt) - self.stats.num_recomputed_prompt_tokens
        return max(0, min(num_cached_tokens, num_kept))


@dataclass(slots=True)
class SequenceOutput:
    """A sequence's tokens since its last output."""

    state: RequestState
    sequence_index: int
    offset: int
    token_ids: list[int]
    log_probs: list[float]
    finish_reason: FinishReason
    is_last: bool  # of its sequence
    details: list[TokenLogprobs] = field(default_factory=list)
    stop_word: Word = ()
    beam_score: float | None = None
    is_final: bool = False  # the request's last
    leased_blocks: BlockTables | None = None  # the receiver must see to `end_lease`
    num_drafted: int = 0
    num_accepted: int = 0

    def prepend(self, earlier: "SequenceOutput") -> None:
        """Merge in the output that came just before this one."""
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

    state: RequestState
    index: int
    token_ids: list[int]
    is_parent: bool = False
    """It samples once and then forks into children that share its blocks. Every beam does."""
    id: int = field(default_factory=_new_id)
    parent_id: int = 0
    log_probs: list[float] = field(default_factory=list)
    details: list[TokenLogprobs] = field(default_factory=list)  # of the tokens not yet reported
    score: float = 0.0  # a beam's
    candidates: SamplerOutput | None = None  # what a parent sampled for its children
    draft: Draft | None = None  # the drafter's, for its next step
    finish_reason: FinishReason = NOT_FINISHED
    has_ended: bool = False  # finished, forked, handed off or aborted

    num_computed: int = 0  # tokens whose KV is stored
    num_draft_computed: int = 0  # those whose KV a draft model has stored, if there is one
    num_in_flight: int = 0  # tokens in steps that have not finished
    num_awaited: int = 0  # tokens that those steps will sample
    num_reported: int = 0  # output tokens that have left the engine
    num_copied: int = 0
    """Tokens that it has from part of a cached block. Budgets and counters take them for part of
    its next chunk, so that no client can guess another's prompt a token at a time."""

    row: int | None = None  # its place in the runner's tensors, from admission to release
    lora_slot: int | None = None  # likewise
    is_loading: bool = False
    block_tables: BlockTables = field(default_factory=list)
    num_slots: int = 0  # tokens that every table has room for
    first_unsent: list[int] | None = None  # in each table, the first entry that the runner lacks
    block_hashes: list[bytes] = field(default_factory=list)
    num_published: int = 0  # tokens whose full blocks the prefix cache has been offered

    # These are for `RecurrentStates`.
    next_state: int = NO_BLOCK  # the block that its next chunk moves to
    draft_states: list[int] = field(default_factory=list)  # for that chunk's drafted tokens
    snapshots: tuple[int, ...] = ()  # the lengths at which to cache its state, besides the output's

    prompt_len: int = field(init=False)
    max_len: int = field(init=False)  # the length at which it leaves the batch

    def __post_init__(self) -> None:
        self.prompt_len = len(self.request.prompt)
        self.max_len = self.prompt_len + max(1, self.request.max_tokens)
        if self.is_parent:
            self.max_len = len(self.token_ids) + 1

    @classmethod
    def root(cls, state: RequestState) -> "Sequence":
        """The sequence that computes a request's prompt."""
        request, connector = state.request, state.request.connector
        forks = request.has_many_sequences or connector.hands_off or connector.awaits_first_tokens
        return cls(state, 0, list(request.prompt), is_parent=forks)

    @property
    def request(self) -> EngineRequest:
        return self.state.request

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
            self.state,
            index,
            list(self.token_ids),
            parent_id=self.id,
            log_probs=list(self.log_probs),
            details=list(self.details),
            num_draft_computed=self.num_draft_computed,
            block_hashes=list(self.block_hashes),
        )
        child.append(sampled)
        if self.request.beams is not None:
            child.is_parent, child.max_len = True, len(child.token_ids) + 1
        return child

    def append(self, sampled: SamplerOutput) -> None:
        """Add output, up to the token that ends it."""
        request = self.state.request
        if request.max_tokens == 0:
            self.finish_reason, self.has_ended = LENGTH, True
        for index, token_id in enumerate(sampled.token_ids):
            if self.has_ended:
                return
            self.token_ids.append(token_id)
            if request.wants_log_probs:
                self.log_probs.append(sampled.log_probs[index])
            if request.token_outputs:
                self.details.append(sampled.details[index])
            self.finish_reason = request.finish_reason(self.token_ids, self.num_output_tokens)
            self.has_ended = self.finish_reason != NOT_FINISHED

    def resume(self) -> None:
        """If it began on another worker, take on its output from there, as already reported."""
        if (resumed := self.request.resumed.get(self.index)) is None:
            return
        self.token_ids[self.prompt_len :] = resumed.token_ids
        self.num_reported = count = len(resumed.token_ids)
        self.log_probs, self.details = [0.0] * count if self.request.wants_log_probs else [], []
        self.parent_id = 0
        self.finish_reason = self.request.finish_reason(self.token_ids, count)
        self.has_ended = self.finish_reason != NOT_FINISHED

    def unreported(self) -> SequenceOutput:
        state, offset = self.state, self.num_reported
        token_ids, log_probs = self.token_ids[self.prompt_len + offset :], self.log_probs[offset:]
        reason, is_last = self.finish_reason, self.has_ended
        output = SequenceOutput(
            state, self.index, offset, token_ids, log_probs, reason, is_last, self.details
        )
        if reason == STOP_WORDS and (stop_words := state.request.stop_words) is not None:
            output.stop_word = stop_words.match(self.token_ids, self.num_output_tokens)
        return output

    def report(self) -> SequenceOutput:
        output = self.unreported()
        self.num_reported += len(output.token_ids)
        self.details = []
        output.is_final = self.has_ended and all(s.has_ended for s in self.state.sequences)
        return output
