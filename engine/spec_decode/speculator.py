"""The scheduler's way to drafts: those that came with a job first, and then a drafter's."""

import functools
import logging
from collections.abc import Callable

from ...core.utils.errors import SetupError
from ..kv_cache.manager import KvCacheManager
from ..types.heartbeat import Heartbeat
from ..types.sampler_output import SamplerOutput
from ..types.scheduler_output import MOST_DRAFT_TOKENS, PromptRead, SchedulerOutput
from ..types.sequence import Sequence
from .drafter import Ask, Drafter
from .lengths import FixedLengths

logger = logging.getLogger(__name__)

Drafts = dict[Sequence, list[int]]


class Speculator:
    """This one has only the drafts that came with jobs: a caller's, or a context server's."""

    has_drafter = False

    def can_go_on(self, decoding: list[Sequence]) -> list[Sequence]:
        """One with a draft waits for its token in flight, to see whether the draft still holds."""
        return [s for s in decoding if not (s.num_awaited and s.job.expected and _expected(s)[1:])]

    def draft(
        self, cache: KvCacheManager, decoding: list[Sequence], num_tokens: int, num_spare: int
    ) -> Drafts:
        """For a step of `num_tokens` that can take `num_spare` more. Each has its blocks."""
        drafts, num_spare = Drafts(), min(num_spare, MOST_DRAFT_TOKENS)
        for sequence in decoding:
            if sequence.job.expected and _may_draft(sequence):
                given = _expected(sequence)[:num_spare]
                if length := _make_room(cache, sequence, len(sequence.token_ids), len(given)):
                    drafts[sequence], num_spare = given[:length], num_spare - length
        return drafts

    def ask_for_reads(self, plan: SchedulerOutput, owner_of: Callable[[int], Sequence]) -> None:
        """Of a whole plan."""

    def see_off(
        self, cache: KvCacheManager, steps: list[tuple[Sequence, int, SamplerOutput | None]]
    ) -> None:
        """Before hand-offs take in a step: each, its tokens with KV now, and what it sampled."""


class DraftingSpeculator(Speculator):
    has_drafter = True

    def __init__(
        self, drafter: Drafter, lengths: FixedLengths, max_len: int, pulse: Heartbeat
    ) -> None:
        self._drafter = drafter
        self._lengths = lengths
        self._max_len = max_len
        self._pulse = pulse

    def draft(
        self, cache: KvCacheManager, decoding: list[Sequence], num_tokens: int, num_spare: int
    ) -> Drafts:
        given = super().draft(cache, decoding, num_tokens, num_spare)
        num_given = sum(map(len, given.values()))
        num_spare = min(num_spare, MOST_DRAFT_TOKENS) - num_given
        # Until its first step, a sequence's last block may be a copy that is yet to be made.
        others = [s for s in decoding if s not in given and s.num_sent_blocks and _may_draft(s)]
        if not (others := others[: max(0, num_spare)]):
            return given
        num_tokens, most = num_tokens + num_given, min(self._max_len, num_spare // len(others))
        others, length = self._lengths.choose(self._drafter, others, num_tokens, most)
        return given | self._propose(cache, {s: s.token_ids for s in others}, length, num_tokens)

    def ask_for_reads(self, plan: SchedulerOutput, owner_of: Callable[[int], Sequence]) -> None:
        for index, chunk in enumerate(plan.chunks if self._drafter.wants_hidden_states else ()):
            positions = range(chunk.position, chunk.position + len(chunk.token_ids))
            sequence = owner_of(chunk.row)
            take = functools.partial(self._drafter.take_hidden_states, sequence, positions)
            plan.prompt_reads.append(PromptRead(index, sequence.job, positions, take))

    def see_off(
        self, cache: KvCacheManager, steps: list[tuple[Sequence, int, SamplerOutput | None]]
    ) -> None:
        """The drafter's KV keeps pace with the prompt's, and the first token gets a draft."""
        steps = [step for step in steps if step[0].job.max_tokens > 1 and not step[0].has_ended]
        histories = {
            sequence: sequence.token_ids + sampled.token_ids
            for sequence, _, sampled in steps
            if sampled is not None and _wants_first_draft(sequence, sampled.token_ids)
        }
        lengths = {sequence: length for sequence, length, _ in steps}
        if lengths:
            self._run(lambda: self._drafter.catch_up(lengths))
        if histories:  # as if it were to check them alone, and at least one token each
            count = len(histories)
            _, length = self._lengths.choose(self._drafter, list(histories), count, self._max_len)
            for sequence, draft in self._propose(cache, histories, length or 1, count).items():
                sequence.job.expected = histories[sequence][-1:] + draft

    def _propose(
        self, cache: KvCacheManager, histories: Drafts, length: int, num_tokens: int
    ) -> Drafts:
        asks = [
            Ask(sequence, token_ids, own)
            for sequence, token_ids in histories.items()
            if (own := _make_room(cache, sequence, len(token_ids), length))
        ]
        drafts = []
        if asks:
            self._run(lambda: drafts.extend(self._drafter.propose(asks)))
        spent_s = length * self._drafter.token_s(len(asks)) if asks else 0
        trimmed = zip(asks, self._lengths.trim(drafts, num_tokens, spent_s), strict=False)
        return {ask.sequence: draft for ask, draft in trimmed if draft}

    def _run(self, work: Callable[[], None]) -> None:
        """A drafter that fails takes no request with it."""
        self._pulse.is_in_model = True
        try:
            work()
        except SetupError:  # a rank is lost
            raise
        except Exception as error:
            logger.warning(
                "Drafting failed with %s, so a step has no drafts.", type(error).__name__
            )
        finally:
            self._pulse.is_in_model = False


def _expected(sequence: Sequence) -> list[int]:
    """What is left of its job's guess at the output, if that has been right so far."""
    expected, count = sequence.job.expected, sequence.num_output_tokens
    is_right = (
        count < len(expected) and sequence.token_ids[sequence.prompt_len :] == expected[:count]
    )
    return expected[count:] if is_right else []


def _may_draft(sequence: Sequence) -> bool:
    return sequence.num_output_tokens > 0 and not (sequence.is_stem or sequence.num_awaited)


def _wants_first_draft(sequence: Sequence, first_tokens: list[int]) -> bool:
    job = sequence.job
    if job.num_sequences > 1 or job.search is not None or job.failure is not None:
        return False
    has_own = len(job.expected) > 1 and job.expected[:1] == first_tokens
    return not has_own and not job.finish_reason(first_tokens, 1)


def _make_room(cache: KvCacheManager, sequence: Sequence, num_tokens: int, length: int) -> int:
    """The longest draft after so many tokens that the output and the pool have room for."""
    length = min(length, sequence.prompt_len + sequence.job.max_tokens - 1 - num_tokens)
    return max(0, cache.stretch(sequence, num_tokens + length) - num_tokens) if length > 0 else 0
