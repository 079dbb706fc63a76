"""Deciding what each step computes. Plain Python over plain data: no model, no tensors."""

import bisect
import functools
import itertools
import operator
from collections import Counter, deque
from collections.abc import Callable, Iterator

from splitserve.v1.worker_pb2 import Load

from ...core.adapters.adapter import Adapter
from ...core.config.settings import WorkerSettings
from ...core.tenancy.tenants import Tenant
from ..kv_cache.blocks.entry import Changes, Level
from ..kv_cache.manager import AllocStatus, KvCacheManager
from ..types.runner_output import RowOutput, RunnerOutput
from ..types.sampler_output import SamplerOutput
from ..types.scheduler_output import Chunk, SchedulerOutput
from ..types.sequence import RequestState, Sequence, SequenceOutput
from .batch_tuner import BatchTuner
from .chunking import (
    equal_progress,
    first_come_first_served,
    short_of_the_tail,
    whole_prompts,
    with_first_share,
)
from .chunks import new_row, rest_of_image, short_of_image, write_chunk, write_new_blocks
from .drafts import DraftBudget
from .fair_share import FairShare, divide_by_weight, interleave
from .forking import fork
from .interface import SchedulerInterface
from .lora_slots import LoraSlots
from .totals import Totals


class Scheduler(SchedulerInterface):
    """A sequence is waiting, running, or leaving: out of the batch, but with a step in flight.

    A leaving sequence keeps its row and blocks until that step has finished. A subclass may
    extend `start`, `remove` and `num_rows_taken`.
    """

    def __init__(
        self,
        settings: WorkerSettings,
        cache: KvCacheManager,
        drafts: DraftBudget | None = None,
        rows: range | None = None,
        first: "Scheduler | None" = None,
    ) -> None:
        """Schedulers that share a runner each have some of its `rows`, and share the rest."""
        self.totals = first.totals if first else Totals()
        self.lora_slots = first.lora_slots if first else LoraSlots(settings.lora_config.max_loras)
        self.cache = cache
        self.caches = [cache]
        self.tuner = BatchTuner(settings, cache)
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # by priority, and then the oldest first
        self.is_paused = False
        self._leaving: set[Sequence] = set()
        self._awaited: list[Callable[[], bool]] = []  # pulls. A step waits for them only once.
        self._drafts = drafts or DraftBudget()
        self._free_rows = list(reversed(rows or range(settings.max_batch_size)))
        self._row_owners: dict[int, Sequence] = {}  # as the runner knows them
        self._outputs: list[SequenceOutput] = []
        self._tenants: set[Tenant] = set()  # all that have sequences, and maybe one more
        self._slot_claimant: Sequence | None = None  # for which a LoRA slot is being freed
        self._fullest = 0  # that a static batch has been
        self._num_stages = settings.pipeline_parallel_size
        self.configure(settings)

    def configure(self, settings: WorkerSettings) -> None:
        self.tuner.configure(settings)
        policies = settings.scheduler_config
        self.reserves_output = policies.capacity_scheduler_policy != "MAX_UTILIZATION"
        self.is_static = policies.capacity_scheduler_policy == "STATIC_BATCH"
        self._chunks_prompts = settings.enable_chunked_prefill
        if not self._chunks_prompts:
            self._divide = functools.partial(whole_prompts, max_num_tokens=settings.max_num_tokens)
        elif policies.context_chunking_policy == "EQUAL_PROGRESS":
            self._divide = equal_progress
        else:
            self._divide = first_come_first_served
        # A prompt that would get no tokens yet is better left waiting: it holds no blocks, and
        # may then reuse those of the prompt ahead of it.
        self._admits_lazily = self._divide is not equal_progress and not self.is_static

    def add(self, state: RequestState) -> None:
        request, root = state.request, Sequence.root(state)
        state.sequences = [root]
        self._tenants.add(request.tenant)
        if blocks := request.connector.local_blocks:
            root.num_draft_computed = root.prompt_len
            self.cache.retain(root, blocks, root.prompt_len)
            self.cache.end_lease(blocks)
        if root.is_parent and (blocks or request.is_ended_by(state.first_tokens)):
            self._end_parent(root, state.first_tokens)
            return
        if not root.is_parent:
            if state.first_tokens:
                root.append(state.first_tokens)
            root.resume()
        if root.has_ended:
            self._outputs.append(root.report())
            self.cache.drop_retained(root)
        else:
            self.has_newcomer |= request.connector.is_due is not None
            self.waiting.append(root)

    def abort(self, state: RequestState) -> None:
        for sequence in state.sequences:
            self._abort(sequence)

    def drop_sequence(self, state: RequestState, index: int) -> None:
        state.dropped_indices.add(index)
        for sequence in state.sequences:
            if sequence.index == index and not sequence.is_parent:
                self._abort(sequence)

    def schedule(self) -> SchedulerOutput | None:
        if any(is_due() for is_due in self._awaited):
            return None
        has_waited, self._awaited = self.awaits_pull, []
        self._take_in_loads()
        if self.is_paused:
            self.clear_batch()
            return None
        if self._is_shared:
            self._tenants = {sequence.request.tenant for sequence in self.sequences()}
        step = SchedulerOutput()
        stalled = self._grow(step)
        self.tuner.tune_batch_size(self.running)
        lacks_blocks = not stalled and not self._admit(step)
        if lacks_blocks and not self.running and not self._leaving:
            self.cache.drop_all_retained()  # those blocks may be what all are waiting for
            self._admit(step)
        may_wait = not (has_waited or step.block_copies or step.stats.num_preemptions)
        if may_wait and (due := self.cache.loads.due()):
            self._awaited = due
            return None
        self.has_newcomer = False
        if states := self.cache.states:
            going = (s for s in self.running if s.num_pending and not s.state.is_held_back)
            stalled |= {s for s in going if s not in stalled and not states.may_step(s)}
        self._fill(step, [s for s in self.running if not (s.state.is_held_back or s in stalled)])
        if self.is_static:
            self._fullest = max(self._fullest, len(self.running))
            step.stats.num_empty_slots = self._fullest - len(self.running)
        return step if step.chunks else None

    def update(self, step: SchedulerOutput, output: RunnerOutput) -> None:
        for copy in step.block_copies:
            self.cache.pools[copy.group].release([copy.source, copy.destination])
        self._drafts.drafting_s = output.drafting_s
        samples, number = iter(output.samples), self.totals.num_finished_steps + 1
        for chunk in step.chunks:
            sequence, num_tokens = self._row_owners[chunk.row], len(chunk.token_ids)
            sequence.num_in_flight -= num_tokens
            sequence.num_computed += num_tokens - chunk.num_drafted
            sequence.num_awaited -= chunk.samples
            sequence.state.stats.last_iter = number
            sampled = next(samples) if chunk.samples else None
            if output.rows and chunk.row in output.rows:
                self._take_row_output(sequence, output.rows[chunk.row], sampled)
            if sequence.state.failure:  # its KV may be garbage
                self._fail(sequence)
            elif sampled is not None and chunk.num_drafted:
                self._accept_draft(sequence, sampled, chunk.num_drafted)
            else:
                self.cache.advance(sequence)
                if sampled is None:
                    self._report_progress(sequence)
                else:
                    self.accept(sequence, sampled)
            if states := self.cache.states:
                states.finish(sequence, chunk)
            if sequence.has_ended or sequence in self._leaving:
                self.remove(sequence)

    def roll_back(self, chunk: Chunk) -> None:
        sequence, states = self._row_owners[chunk.row], self.cache.states
        assert states is not None
        states.release(chunk)
        sequence.num_in_flight -= len(chunk.token_ids)
        sequence.num_awaited -= chunk.samples
        (state := sequence.state).has_failed_step = True
        if chunk.prompt_read:
            state.next_prompt_output = min(state.next_prompt_output, chunk.prompt_read[0])
        self.remove(sequence)

    def is_running(self, row: int) -> bool:
        return row in self._row_owners and not self.is_paused

    def set_drafts(self, output: RunnerOutput) -> None:
        self._drafts.drafting_s = output.drafting_s
        for row, own in output.rows.items():
            if sequence := self._row_owners.get(row):
                self._take_row_output(sequence, own, None)

    def clear_batch(self) -> None:
        for sequence in [s for s in reversed(self.running) if not s.is_loading]:
            self.remove(sequence)
        self.cache.drop_all_retained()
        for sequence in self.waiting:
            sequence.state.source, sequence.block_hashes = None, []

    def owner_of(self, row: int) -> Sequence:
        return self._row_owners[row]

    def sequences(self) -> Iterator[Sequence]:
        """Those in the batch, and then those that wait."""
        return itertools.chain(self.running, self._leaving, self.waiting)

    def take_outputs(self) -> list[SequenceOutput]:
        outputs, self._outputs = self._outputs, []
        return outputs

    def take_changes(self) -> Changes:
        return self.cache.take_changes()

    def load(self) -> Load:
        owed = [*self.running, *self.waiting] if self.reserves_output else self.waiting
        tiers = {tier.level: tier.load() for tier in self.cache.tiers.all}
        num_spare, states = self.tuner.batch_size - self.num_rows_taken, self.cache.states
        num_spare = min(num_spare, states.num_available) if states else num_spare
        return Load(
            num_running=self.num_rows_taken,
            num_waiting=len(self.waiting),
            blocks=self.cache.counts(),
            states=states and states.pool.counts(),
            num_spare_sequences=num_spare - len(self.waiting),
            num_spare_blocks=self.cache.num_spare(self._blocks_needed(owed)),
            num_computed_prompt_tokens=self.totals.num_prompt_tokens,
            host_cache=tiers.get(Level.HOST),
            disk_cache=tiers.get(Level.DISK),
        )

    @property
    def awaits_pull(self) -> bool:
        return bool(self._awaited)

    @property
    def num_rows_taken(self) -> int:
        return len(self.running) + len(self._leaving)

    def start(self, sequence: Sequence) -> None:
        """Put a sequence that has its blocks into the batch."""
        state, lora = sequence.state, sequence.request.adapter.lora
        self.waiting.remove(sequence)
        bisect.insort(self.running, sequence, key=_precedence)
        sequence.row, state.source = self._free_rows.pop(), None
        sequence.lora_slot = lora and self.lora_slots.take(lora)
        self.totals.count_admission(sequence, self.cache.tokens_per_block)
        self._report_progress(sequence)

    def add_chunk(
        self, step: SchedulerOutput, sequence: Sequence, count: int, draft: list[int] | None = None
    ) -> None:
        """Put a running sequence's next `count` tokens into the step."""
        chunk = write_chunk(step, sequence, count, draft or [])
        if self.cache.states:
            self.cache.states.begin(sequence, chunk)
        if self._row_owners.get(chunk.row) is not sequence:
            self._row_owners[chunk.row] = sequence
            step.new_rows.append(new_row(chunk.row, sequence))
            if (lora := sequence.request.adapter.lora) and sequence.lora_slot is not None:
                self.lora_slots.fill(sequence.lora_slot, lora, step)
        if self._drafts.num_lookahead_tokens and chunk.samples:
            end = chunk.position + len(chunk.token_ids)
            self._drafts.reserve_lookahead(self.cache, sequence, end)
        if sequence.first_unsent:
            write_new_blocks(step, chunk.row, sequence)
        self.totals.count_chunk(step.stats, sequence, chunk.position, count)

    def accept(self, sequence: Sequence, sampled: SamplerOutput) -> None:
        """Give a sequence what a step has sampled for it."""
        if sequence.has_ended:  # aborted, or it ran one step past its end
            return
        if sequence.is_parent:
            given = None if sequence.num_output_tokens else sequence.state.first_tokens
            self._end_parent(sequence, given or sampled)  # given, if it only had to recompute
        else:
            sequence.append(sampled)
            self._outputs.append(sequence.report())

    def remove(self, sequence: Sequence) -> None:
        """Take a sequence out of the batch. Unless it has ended, it waits to be computed again."""
        if sequence in self._leaving:
            self._leaving.remove(sequence)
        else:
            self.running.remove(sequence)
        if sequence.num_in_flight:
            self._leaving.add(sequence)
            return
        assert sequence.row is not None
        self._free_rows.append(sequence.row)
        self._row_owners.pop(sequence.row, None)
        if sequence.lora_slot is not None:
            self.lora_slots.release(sequence.lora_slot)
        if sequence.has_ended:
            self.tuner.observe(sequence)
        self.cache.free(sequence)
        sequence.row = sequence.lora_slot = None
        sequence.num_computed = sequence.num_copied = 0
        if not sequence.has_ended:
            self.waiting.appendleft(sequence)

    @property
    def _is_shared(self) -> bool:
        return len(self._tenants) > 1

    def _take_in_loads(self) -> None:
        self.cache.poll()
        arrived, failed = self.cache.loads.poll()
        for sequence in reversed(failed):
            self.remove(sequence)
        for sequence in arrived:
            if sequence.is_parent and not sequence.num_pending:  # it was pulled whole
                sequence.state.take_first_tokens()
                self._end_parent(sequence, sequence.state.first_tokens)
                self.remove(sequence)

    def _grow(self, step: SchedulerOutput) -> set[Sequence]:
        """Find a block for each sequence's next token, preempting the last in line if need be.

        Returns the sequences that must skip this step, until blocks are freed or saved.
        """
        stalled = set()
        for sequence in [s for s in self.running if len(s.token_ids) + s.num_awaited > s.num_slots]:
            while sequence.row is not None and sequence not in self._leaving:
                if (
                    not sequence.num_pending
                    or (status := self.cache.grow(sequence)) is AllocStatus.OK
                ):
                    break
                if status is AllocStatus.LATER or self._leaving:
                    stalled.add(sequence)
                    break
                self.totals.num_missing_blocks = 1
                self._preempt([self._last_in_line()], step)
        return stalled

    def _last_in_line(self) -> Sequence:
        if self._is_shared:
            return FairShare(self.running, self.tuner.batch_size, self.cache).last_in_line()
        return next(s for s in reversed(self.running) if not s.is_loading)

    def _preempt(self, victims: list[Sequence], step: SchedulerOutput) -> bool:
        """Returns whether there were any, and all that they held is free already."""
        for victim in victims:
            victim.state.stats.num_preemptions += 1
            self.remove(victim)
        self.totals.num_preemptions += len(victims)
        step.stats.num_preemptions += len(victims)
        return bool(victims) and self._leaving.isdisjoint(victims)

    def _admit(self, step: SchedulerOutput) -> bool:
        """Start waiting sequences in order. Returns False if it is blocks that run out."""
        if not self.waiting or self._awaits_victim():
            return True
        cache, tuner, is_closed = self.cache, self.tuner, self.is_static and bool(self.running)
        if not self.running and not any(map(cache.retains, self.waiting)):
            self._fullest = 0
        backlogs = self._count_backlogs()
        reserved = self._blocks_needed(self.running if self.reserves_output else [])
        fair = FairShare(self.running, tuner.batch_size, cache) if self._is_shared else None
        # The policies that reserve room promise to preempt nothing.
        preemptor = None if self.reserves_output else fair
        # Children carry on what has begun, so they go first, and join even a full or static batch.
        queue = sorted(self.waiting, key=lambda s: (_precedence(s), not cache.retains(s)))
        claimant, self._slot_claimant = self._slot_claimant, None
        blocked, slotless = set[Tenant](), set[Tenant]()  # that wait for blocks, and for a slot
        for sequence in fair.in_turn(queue, claimant) if fair else queue:
            state, is_child = sequence.state, cache.retains(sequence)
            tenant, lora = state.request.tenant, state.request.adapter.lora
            if fair and blocked and (tenant in blocked or not fair.may_backfill(sequence)):
                continue
            most_rows = tuner.max_batch_size if is_child else tuner.batch_size
            if not preemptor and self.num_rows_taken >= tuner.max_batch_size:
                break
            is_full = is_closed or (self._admits_lazily and backlogs[tenant] >= tuner.budget)
            is_full = is_full or (not preemptor and self.num_rows_taken >= most_rows)
            if not state.is_ready or state.is_held_back or (is_full and not is_child):
                continue
            if lora and tenant in slotless:
                continue
            if lora and not self._find_slot(preemptor, sequence, lora, step):
                # No LoRA overtakes it, or it might wait for ever, unless its tenant has a slot.
                slotless |= {tenant} if fair and fair.holds_slot(tenant) else self._tenants
                continue
            if (num_offered := state.source.match() if state.source else 0) is None:
                continue
            if self._awaits_victim():
                break
            lacks_row = self.num_rows_taken >= most_rows
            if preemptor and lacks_row and not self._make_way(preemptor, sequence, 0, step):
                break
            needed = _add(reserved, self._blocks_needed([sequence]))
            status = self._allocate(preemptor, sequence, num_offered, needed, step)
            if status is AllocStatus.NO_SPACE:
                blocked.add(tenant)
                if fair:
                    continue
            if status is not AllocStatus.OK:
                break
            if self.reserves_output:
                reserved = _add(reserved, self._blocks_needed([sequence]))
            self.start(sequence)
            backlogs[tenant] += sequence.num_pending
            if fair:
                fair.admit(sequence)
        return not blocked

    def _allocate(
        self,
        preemptor: FairShare | None,
        sequence: Sequence,
        num_offered: int,
        needed: list[int],
        step: SchedulerOutput,
    ) -> AllocStatus:
        while True:
            status = self.cache.admit(sequence, num_offered, needed, step.block_copies)
            if status is not AllocStatus.NO_SPACE:
                return status
            missing = max(1, -self.cache.num_spare(needed))
            if not (preemptor and self._make_way(preemptor, sequence, missing, step)):
                self.totals.num_missing_blocks = missing
                return status

    def _awaits_victim(self) -> bool:
        """Whether a preempted sequence is about to rejoin the head of the queue."""
        return any(not sequence.has_ended for sequence in self._leaving)

    def _make_way(
        self, fair: FairShare, sequence: Sequence, num_blocks: int, step: SchedulerOutput
    ) -> bool:
        """Preempt other tenants for it, unless what is leaving anyway may be enough."""
        return not self._leaving and self._preempt(fair.victims_for(sequence, num_blocks), step)

    def _find_slot(
        self, preemptor: FairShare | None, sequence: Sequence, lora: Adapter, step: SchedulerOutput
    ) -> bool:
        """Returns whether there is one now, after any preemption."""
        if self.lora_slots.has_room(lora):
            return True
        victims = preemptor.slot_victims_for(sequence) if preemptor else []
        is_free = self._preempt(victims, step)
        if victims and not is_free:  # it goes first next time, or a victim would retake the slot
            self._slot_claimant = sequence
        return is_free

    def _count_backlogs(self) -> Counter[Tenant]:
        """The tokens that each tenant's running sequences have yet to compute."""
        if not self._is_shared:
            return Counter(dict.fromkeys(self._tenants, sum(s.num_pending for s in self.running)))
        backlogs = Counter[Tenant]()
        for sequence in self.running:
            backlogs[sequence.request.tenant] += sequence.num_pending
        return backlogs

    def _blocks_needed(self, sequences: list[Sequence] | deque[Sequence]) -> list[int]:
        return self.cache.blocks_needed(sequences, with_output=self.reserves_output)

    def _fill(self, step: SchedulerOutput, sequences: list[Sequence]) -> None:
        """Spend the token budget: on decodes first, so that no prompt holds up a stream."""
        needs = {s: need for s in sequences if (need := s.num_pending)}
        if self.cache.max_window_blocks:  # they may have blocks for only some of their tokens
            rooms = {s: s.num_slots - s.num_computed - s.num_in_flight for s in needs}
            fitting = {s: short_of_image(s, min(need, rooms[s])) for s, need in needs.items()}
            needs = {s: need for s, need in fitting.items() if need}
        if self._is_shared:
            needs = {s: needs[s] for s in interleave(needs)}
        prompts = {s: need for s, need in needs.items() if need > 1 or s.num_copied}
        decoding = self._drafts.can_go_on([s for s in needs if s not in prompts])
        if self._num_stages > 1:  # a batch for each, and the first cannot see what the last samples
            num_each = -(-len(self.running) // self._num_stages)
            decoding = [s for s in decoding if not s.num_awaited][:num_each]

        # The first image that must fit in one step goes before all else, or it might never fit.
        image_sizes = list(map(rest_of_image, prompts))
        image_size = next(filter(None, image_sizes), 0)
        step.stats.max_num_tokens = budget = max(self.tuner.tune_budget(len(decoding)), image_size)
        num_spared = budget // len(self._tenants) if self._is_shared else 0
        del decoding[budget - max(image_size, min(num_spared, sum(prompts.values()))) :]
        shares = self._divide_among(prompts, budget - len(decoding))
        if image_size:
            first = image_sizes.index(image_size)
            shares = with_first_share(shares, first, image_size, budget - len(decoding))
        shares = list(map(short_of_image, prompts, shares))
        num_tokens = len(decoding) + sum(shares)
        drafts = self._drafts.choose(self.cache, decoding, num_tokens, max(0, budget - num_tokens))
        for sequence in sorted(decoding, key=drafts.__contains__) if drafts else decoding:
            self.add_chunk(step, sequence, 1, drafts.get(sequence))
        for sequence, share in zip(prompts, shares, strict=True):
            if share:
                self.add_chunk(step, sequence, share)

    def _divide_among(self, prompts: dict[Sequence, int], budget: int) -> list[int]:
        """The tokens that each is to compute in this step, of those that it has room for."""
        needs = {sequence: need + sequence.num_copied for sequence, need in prompts.items()}
        for sequence, need in prompts.items():
            is_streamed = sequence.request.connector.on_progress and self._chunks_prompts
            if is_streamed and need == sequence.num_pending:
                needs[sequence] = short_of_the_tail(needs[sequence], sequence.prompt_len)
        if self._is_shared and self._chunks_prompts:
            shares = divide_by_weight(needs, budget, self._divide)
        else:
            shares = self._divide(list(needs.values()), budget)
        return [n and max(1, n - s.num_copied) for s, n in zip(needs, shares, strict=True)]

    def _take_row_output(
        self, sequence: Sequence, row: RowOutput, sampled: SamplerOutput | None
    ) -> None:
        state = sequence.state
        state.failure = state.failure or row.failure
        if row.prompt_result is not None:
            state.prompt_result = row.prompt_result
        sequence.num_draft_computed = max(sequence.num_draft_computed, row.num_draft_computed)
        sequence.draft = row.draft
        if row.draft and sampled and state.request.connector.hands_off:
            self._drafts.hand_off(sequence, sampled.token_ids, row.draft)

    def _accept_draft(self, sequence: Sequence, sampled: SamplerOutput, num_drafted: int) -> None:
        """The KV of the rejected tokens is written over later."""
        length = len(sequence.token_ids)
        if not sequence.has_ended:
            sequence.append(sampled)
            self._outputs.append(output := sequence.report())
            output.num_drafted = num_drafted
            output.num_accepted = len(sequence.token_ids) - length - 1
            self.totals.num_accepted_tokens += output.num_accepted
        sequence.num_computed = len(sequence.token_ids) - 1
        self.cache.advance(sequence)

    def _fail(self, sequence: Sequence) -> None:
        """Whoever gets the output aborts the request's other sequences."""
        if not sequence.has_ended:
            sequence.has_ended = True
            self._outputs.append(sequence.unreported())

    def _end_parent(self, parent: Sequence, candidates: SamplerOutput | None) -> None:
        """It gives up its row at once. Its blocks are retained until every beam has got as far."""
        parent.has_ended, parent.candidates = True, candidates
        if parent.row is not None:
            self.cache.retain(parent, parent.block_tables, parent.num_computed)
        if all(sequence.candidates for sequence in parent.state.sequences):
            children, outputs = fork(parent.state, self.cache)
            self.waiting.extendleft(reversed(children))
            self._outputs += outputs

    def _abort(self, sequence: Sequence) -> None:
        self.cache.drop_retained(sequence)
        if not sequence.has_ended:
            sequence.has_ended = True
            if sequence.row is None:
                self.waiting.remove(sequence)
            else:
                self.remove(sequence)

    def _report_progress(self, sequence: Sequence) -> None:
        state = sequence.state
        if (on_progress := state.request.connector.on_progress) is not None:
            tables, stored = self.cache.finished_tables(sequence), self.cache.num_stored(sequence)
            on_progress(tables, stored, state.stats.num_admissions, state.dp_rank)


def _precedence(sequence: Sequence) -> float:
    return -sequence.state.request.priority


def _add(counts: list[int], more: list[int]) -> list[int]:
    return list(map(operator.add, counts, more))
