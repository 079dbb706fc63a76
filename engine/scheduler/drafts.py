"""Fitting drafts into a step's budget and into the pool. The runner makes them."""

from dataclasses import dataclass, field

from ..kv_cache.manager import KvCacheManager
from ..spec_decode.lengths import FixedLengths
from ..types.runner_output import Draft
from ..types.scheduler_output import MAX_STEP_DRAFT_TOKENS
from ..types.sequence import Sequence


@dataclass
class DraftBudget:
    """A draft that came with a request, from its caller or a context server, goes first."""

    lengths: FixedLengths = field(default_factory=FixedLengths)
    num_lookahead_tokens: int = 0  # slots that a draft model needs beyond a sequence's chunk
    drafts_for_hand_offs: bool = True
    drafting_s: float = 0.0  # what the last step's drafts took

    def can_go_on(self, decoding: list[Sequence]) -> list[Sequence]:
        """One with a given draft waits for its token in flight, to see if the draft still holds."""
        return [
            s for s in decoding if not (s.num_awaited and s.state.draft_token_ids and _given(s)[1:])
        ]

    def choose(
        self, cache: KvCacheManager, decoding: list[Sequence], num_tokens: int, num_spare: int
    ) -> dict[Sequence, list[int]]:
        """The drafts to verify in a step of `num_tokens` that can take `num_spare` more."""
        chosen: dict[Sequence, list[int]] = {}
        proposed: dict[Sequence, Draft] = {}
        num_spare = min(num_spare, MAX_STEP_DRAFT_TOKENS)
        for sequence in decoding:
            if not (sequence.draft or sequence.state.draft_token_ids) or not _may_draft(sequence):
                continue
            if given := _fit(cache, sequence, _given(sequence)[:num_spare]):
                chosen[sequence] = given
                num_tokens, num_spare = num_tokens + len(given), num_spare - len(given)
            elif sequence.draft:
                proposed[sequence] = sequence.draft
        if sequences := list(proposed)[:num_spare]:
            most = num_spare // len(sequences)
            drafts = [Draft(d.token_ids[:most], d.chances[:most]) for d in proposed.values()]
            trimmed = self.lengths.trim(drafts[:num_spare], num_tokens, self.drafting_s)
            for sequence, draft in zip(sequences, trimmed, strict=True):
                if draft := _fit(cache, sequence, draft):
                    chosen[sequence] = draft
        return chosen

    def reserve_lookahead(self, cache: KvCacheManager, sequence: Sequence, end: int) -> None:
        """For the draft that follows a chunk which ends here. Without room, it is shorter."""
        hands_off = self.drafts_for_hand_offs and not sequence.request.has_many_sequences
        if hands_off or not sequence.is_parent:
            cache.reserve(sequence, min(end + self.num_lookahead_tokens, _max_slots(sequence)))

    def hand_off(self, sequence: Sequence, first_tokens: list[int], draft: Draft) -> None:
        """Have the draft go with the first token, unless its caller's own still holds."""
        state = sequence.state
        if len(state.draft_token_ids) < 2 or list(state.draft_token_ids[:1]) != first_tokens:
            (token_ids,) = self.lengths.trim([draft], 1, self.drafting_s)
            state.draft_token_ids = first_tokens + token_ids


def _given(sequence: Sequence) -> list[int]:
    """What is left of its request's draft, if that has been right so far."""
    given, count = list(sequence.state.draft_token_ids), sequence.num_output_tokens
    is_right = count < len(given) and sequence.token_ids[sequence.prompt_len :] == given[:count]
    return given[count:] if is_right else []


def _may_draft(sequence: Sequence) -> bool:
    """Not while it recomputes, even if it has room for only one token."""
    is_decoding = sequence.num_output_tokens > 0 and sequence.num_pending == 1
    return is_decoding and not (sequence.is_parent or sequence.num_awaited)


def _max_slots(sequence: Sequence) -> int:
    return sequence.prompt_len + sequence.request.max_tokens - 1


def _fit(cache: KvCacheManager, sequence: Sequence, draft: list[int]) -> list[int]:
    """As much of it as the output and the pool have room for."""
    length = len(sequence.token_ids)
    if draft := draft[: max(0, _max_slots(sequence) - length)]:
        cache.reserve(sequence, length + len(draft))
    draft = draft[: max(0, sequence.num_slots - length)]
    return draft[: cache.states.reserve_drafts(sequence, len(draft))] if cache.states else draft
