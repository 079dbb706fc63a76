"""Deciding what each step computes. Plain Python over plain data: no model, no tensors."""

import bisect
import functools
import itertools
from collections import Counter, deque
from collections.abc import Iterator

from splitserve.v1.worker_pb2 import Load

from ...core.adapters.adapter import Adapter
from ...core.config.settings import WorkerSettings
from ...core.tenancy.tenants import Tenant
from ..kv_cache.blocks.entry import Changes, Level
from ..kv_cache.manager import AllocStatus, KvCacheManager
from ..spec_decode.speculator import Speculator
from ..types.request import Job
from ..types.sampler_output import SamplerOutput
from ..types.scheduler_output import NewRow, SchedulerOutput
from ..types.sequence import Output, Sequence
from .batch_tuner import BatchTuner
from .chunking import equal_progress, first_come_first_served, short_of_the_tail, whole_prompts
from .chunks import write_chunk
from .fair_share import FairShare, divide_by_weight, interleave
from .forking import branch
from .lora_slots import LoraSlots
from .totals import Totals


class Scheduler:
    """A sequence is waiting, running, or leaving: out of the batch, but with a step in flight.

    A leaving sequence keeps its row and blocks until that step has come back.
    """

    def __init__(
        self,
        settings: WorkerSettings,
        cache: KvCacheManager,
        speculator: Speculator | None = None,
        rows: range | None = None,
        first: "Scheduler | None" = None,
    ) -> None:
        """Schedulers that share a runner each have some of its `rows`. The first keeps the rest."""
        self.speculator = speculator or Speculator()
        self.totals = first.totals if first else Totals()
        self.lora_slots = first.lora_slots if first else LoraSlots(settings.lora_config.max_loras)
        self.cache = cache
        self.caches = [cache]
        self.tuner = BatchTuner(settings, cache)
        self._waiting: deque[Sequence] = deque()
        self._running: list[Sequence] = []  # by priority, and then the oldest first
        self._leaving: set[Sequence] = set()
        self._free_rows = list(reversed(rows or range(settings.max_batch_size)))
        self._row_owners: dict[int, Sequence] = {}  # as the runner knows them
        self._outputs: list[Output] = []
        self._tenants: set[Tenant] = set()  # all that have sequences, and maybe one more
        self._slot_claimant: Sequence | None = None  # for which a LoRA slot is being freed
        self._fullest = 0  # that a static batch has been
        self._num_stages = settings.pipeline_parallel_size
        self.is_paused = False
        """It then starts nothing, and takes every sequence's blocks as soon as it can."""
        self.configure(settings)

    def configure(self, settings: WorkerSettings) -> None:
        """Between steps. No limit may be above the one that it started with."""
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

    def add(self, job: Job) -> None:
        root = Sequence.root(job)
        job.sequences = [root]
        self._tenants.add(job.tenant)
        if job.inherited_blocks:
            root.num_drafter_computed = len(job.prompt)
            self.cache.keep(root, job.inherited_blocks, len(job.prompt))
            self.cache.end_lease(job.inherited_blocks)
        if root.is_stem and (self.cache.keeps(root) or job.is_ended_by_first_tokens()):
            self._end_stem(root, job.first_tokens)
            return
        if job.first_tokens and not root.is_stem:
            root.append(job.first_tokens)
        if job.resumed and not root.is_stem:
            root.resume(job.resumed[0])
        if root.has_ended:
            self._outputs.append(root.report())
            self.cache.forget(root)
        else:
            self._waiting.append(root)

    def abort(self, job: Job) -> None:
        for sequence in job.sequences:
            self._abort(sequence)

    def drop_sequence(self, job: Job, index: int) -> None:
        """Abort one of n sequences, which may not have been born yet."""
        job.dropped_indices.add(index)
        for sequence in job.sequences:
            if sequence.index == index and not sequence.is_stem:
                self._abort(sequence)

    def schedule(self) -> SchedulerOutput | None:
        """The next step, which may be scheduled while the one before it still runs."""
        self._take_in_loads()
        if self.is_paused:
            self.clear_batch()
            return None
        if self._is_shared:
            self._tenants = {sequence.job.tenant for sequence in self.sequences()}
        plan = SchedulerOutput()
        stalled = self._grow(plan)
        self.tuner.tune_batch_size(self._running)
        lacks_blocks = not stalled and not self._admit(plan)
        if lacks_blocks and not self._running and not self._leaving:
            self.cache.forget_all()  # what is kept for some may be what all are waiting for
            self._admit(plan)

        stalled.update(s for s in self._running if s.job.is_held_back)
        needs = {s: need for s in self._running if (need := s.num_pending) and s not in stalled}
        if self.cache.max_window_blocks:
            needs = {s: min(n, room) for s, n in needs.items() if (room := self.cache.room_of(s))}
        if self._is_shared:
            needs = {s: needs[s] for s in interleave(needs)}
        # Single tokens first, so that no prompt holds up a stream.
        prompts = {s: need for s, need in needs.items() if need > 1 or s.num_copied}
        decoding = self.speculator.can_go_on([s for s in needs if s not in prompts])
        if self._num_stages > 1:  # a batch for each, and the first cannot see what the last samples
            num_each = -(-len(self._running) // self._num_stages)
            decoding = [s for s in decoding if not s.num_awaited][:num_each]
        plan.max_num_tokens = self.tuner.tune_budget(len(decoding))
        num_spared = plan.max_num_tokens // len(self._tenants) if self._is_shared else 0
        del decoding[plan.max_num_tokens - min(num_spared, sum(prompts.values())) :]
        shares = self._divide_among(prompts, plan.max_num_tokens - len(decoding))
        num_tokens = len(decoding) + sum(shares)
        num_spare = max(0, plan.max_num_tokens - num_tokens)
        drafts = self.speculator.draft(self.cache, decoding, num_tokens, num_spare)
        for sequence in sorted(decoding, key=drafts.__contains__) if drafts else decoding:
            self._add_chunk(plan, sequence, 1, drafts.get(sequence))
        for sequence, share in zip(prompts, shares, strict=True):
            if share:
                self._add_chunk(plan, sequence, share)
        self.speculator.ask_for_reads(plan, self.owner_of)
        if self.is_static:
            self._fullest = max(self._fullest, len(self._running))
            plan.num_empty_slots = self._fullest - len(self._running)
        return plan if plan.chunks else None

    def update(self, plan: SchedulerOutput, samples: list[SamplerOutput]) -> None:
        """Take in a step that has come back. `samples` has an entry for each chunk that samples."""
        for copy in plan.block_copies:
            self.cache.pools[copy.group].release([copy.source, copy.destination])
        if self.speculator.has_drafter:
            self._see_off(plan, samples)
        sampled, number = iter(samples), self.totals.num_finished_steps + 1
        for chunk in plan.chunks:
            sequence, num_tokens = self._row_owners[chunk.row], len(chunk.token_ids)
            sequence.num_in_flight -= num_tokens
            sequence.num_computed += num_tokens - chunk.num_drafted
            sequence.num_awaited -= chunk.samples
            sequence.job.stats.last_iter = number
            sample = next(sampled) if chunk.samples else None
            if sequence.job.failure:  # its KV may be garbage
                self._fail(sequence)
            elif sample is not None and chunk.num_drafted:
                self._accept_chain(sequence, sample, chunk.num_drafted)
            else:
                self.cache.advance(sequence)
                if sample is None:
                    self._tell_progress(sequence)
                else:
                    self._accept(sequence, sample)
            if sequence.has_ended or sequence in self._leaving:
                self._remove(sequence)

    def owner_of(self, row: int) -> Sequence:
        return self._row_owners[row]

    def sequences(self) -> Iterator[Sequence]:
        """Those in the batch, and then those that wait."""
        return itertools.chain(self._running, self._leaving, self._waiting)

    def take_outputs(self) -> list[Output]:
        outputs, self._outputs = self._outputs, []
        return outputs

    def take_changes(self) -> Changes:
        return self.cache.take_changes()

    def load(self) -> Load:
        num_promised = self._num_reserved_blocks() + sum(map(self._num_blocks_for, self._waiting))
        tiers = {tier.level: tier.load() for tier in self.cache.tiers.all}
        return Load(
            num_running=self._num_rows_taken,
            num_waiting=len(self._waiting),
            blocks=self.cache.counts(),
            num_spare_sequences=self.tuner.batch_size - self._num_rows_taken - len(self._waiting),
            num_spare_blocks=self.cache.num_available - num_promised,
            num_computed_prompt_tokens=self.totals.num_prompt_tokens,
            host_cache=tiers.get(Level.HOST),
            disk_cache=tiers.get(Level.DISK),
        )

    @property
    def _num_rows_taken(self) -> int:
        return len(self._running) + len(self._leaving)

    @property
    def _is_shared(self) -> bool:
        return len(self._tenants) > 1

    def _divide_among(self, prompts: dict[Sequence, int], budget: int) -> list[int]:
        """The tokens that each is to compute in this step, of those that it has room for."""
        needs = {sequence: need + sequence.num_copied for sequence, need in prompts.items()}
        for sequence, need in prompts.items():
            if sequence.job.on_progress and self._chunks_prompts and need == sequence.num_pending:
                needs[sequence] = short_of_the_tail(needs[sequence], sequence.prompt_len)
        if self._is_shared and self._chunks_prompts:
            shares = divide_by_weight(needs, budget, self._divide)
        else:
            shares = self._divide(list(needs.values()), budget)
        return [n and max(1, n - s.num_copied) for s, n in zip(needs, shares, strict=True)]

    def _take_in_loads(self) -> None:
        self.cache.tidy()
        arrived, failed = self.cache.loads.poll()
        for sequence in reversed(failed):
            self._remove(sequence)
        for sequence in arrived:
            if sequence.is_stem and not sequence.num_pending:  # it was pulled whole
                self._end_stem(sequence, sequence.job.first_tokens)
                self._remove(sequence)

    def clear_batch(self) -> None:
        """Leave the sequences nothing but their tokens, so that the weights may change."""
        for sequence in [s for s in reversed(self._running) if not s.is_loading]:
            self._remove(sequence)
        self.cache.forget_all()
        for sequence in self._waiting:
            sequence.job.source, sequence.block_hashes = None, []

    def _grow(self, plan: SchedulerOutput) -> set[Sequence]:
        """Find a block for each sequence's next token, preempting the last in line if need be.

        Returns the sequences that must sit this step out, until blocks are given up or saved.
        """
        stalled = set()
        for sequence in list(filter(self.cache.is_outgrown, self._running)):
            while self._is_runnable(sequence):
                if (room := self.cache.grow(sequence)) is AllocStatus.FOUND:
                    break
                if room is AllocStatus.SOON or self._leaving:
                    stalled.add(sequence)
                    break
                self.totals.num_missing_blocks = 1
                self._preempt([self._last_in_line()], plan)
        return stalled

    def _last_in_line(self) -> Sequence:
        if self._is_shared:
            return FairShare(self._running, self.tuner.batch_size, self.cache).last_in_line()
        return next(s for s in reversed(self._running) if not s.is_loading)

    def _preempt(self, victims: list[Sequence], plan: SchedulerOutput) -> bool:
        """Returns whether there were any, and all that they held is free already."""
        for victim in victims:
            victim.job.stats.num_preemptions += 1
            self._remove(victim)
        self.totals.num_preemptions += len(victims)
        plan.num_preemptions += len(victims)
        return bool(victims) and self._leaving.isdisjoint(victims)

    def _is_runnable(self, sequence: Sequence) -> bool:
        return (
            sequence.row is not None and sequence not in self._leaving and sequence.num_pending > 0
        )

    def _admit(self, plan: SchedulerOutput) -> bool:
        """Start waiting sequences in order. Returns False if it is blocks that run out."""
        if not self._waiting or self._awaits_victim():
            return True
        cache, tuner, is_closed = self.cache, self.tuner, self.is_static and bool(self._running)
        if not self._running and not any(map(cache.keeps, self._waiting)):
            self._fullest = 0
        backlogs = self._count_backlogs()
        num_reserved = self._num_reserved_blocks()
        fair = FairShare(self._running, tuner.batch_size, cache) if self._is_shared else None
        # The policies that reserve room promise to preempt nothing.
        rivals = None if self.reserves_output else fair
        # Heirs carry on what has begun, so they go first, and join even a full or static batch.
        queue = sorted(self._waiting, key=lambda s: (_precedence(s), not cache.keeps(s)))
        claimant, self._slot_claimant = self._slot_claimant, None
        blocked, slotless = set[Tenant](), set[Tenant]()  # that wait for blocks, and for a slot
        for sequence in fair.in_turn(queue, claimant) if fair else queue:
            job, is_heir = sequence.job, cache.keeps(sequence)
            if fair and blocked and (job.tenant in blocked or not fair.may_backfill(sequence)):
                continue
            most_rows = tuner.max_batch_size if is_heir else tuner.batch_size
            if not rivals and self._num_rows_taken >= tuner.max_batch_size:
                break
            is_full = is_closed or (self._admits_lazily and backlogs[job.tenant] >= tuner.budget)
            is_full = is_full or (not rivals and self._num_rows_taken >= most_rows)
            if not job.is_ready or job.is_held_back or (is_full and not is_heir):
                continue
            if job.lora and job.tenant in slotless:
                continue
            if job.lora and not self._find_slot(rivals, sequence, job.lora, plan):
                # No LoRA overtakes it, or it might wait for ever, unless its tenant has a slot.
                slotless |= {job.tenant} if fair and fair.holds_slot(job.tenant) else self._tenants
                continue
            if (num_offered := job.source.match() if job.source else 0) is None:
                continue
            if self._awaits_victim():
                break
            lacks_row = self._num_rows_taken >= most_rows
            if rivals and lacks_row and not self._make_way(rivals, sequence, 0, plan):
                break
            num_wanted = num_reserved + self._num_blocks_for(sequence)
            terms = sequence, num_offered, num_wanted, plan.block_copies
            while (room := cache.admit(*terms)) is AllocStatus.NONE:
                missing = max(1, num_wanted - cache.num_available)
                if not (rivals and self._make_way(rivals, sequence, missing, plan)):
                    self.totals.num_missing_blocks = missing
                    break
            if room is AllocStatus.NONE:
                blocked.add(job.tenant)
                if fair:
                    continue
            if room is not AllocStatus.FOUND:
                break
            if self.reserves_output:
                num_reserved = num_wanted - cache.num_held(sequence)
            self._start(sequence)
            backlogs[job.tenant] += sequence.num_pending
            if fair:
                fair.admit(sequence)
        return not blocked

    def _awaits_victim(self) -> bool:
        """Whether a preempted sequence is about to rejoin the head of the queue."""
        return any(not sequence.has_ended for sequence in self._leaving)

    def _make_way(
        self, fair: FairShare, sequence: Sequence, num_blocks: int, plan: SchedulerOutput
    ) -> bool:
        """Preempt other tenants for it, unless what is leaving anyway may be enough."""
        return not self._leaving and self._preempt(fair.victims_for(sequence, num_blocks), plan)

    def _find_slot(
        self, rivals: FairShare | None, sequence: Sequence, lora: Adapter, plan: SchedulerOutput
    ) -> bool:
        """Returns whether there is one now, after any preemption."""
        if self.lora_slots.has_room(lora):
            return True
        victims = rivals.slot_victims_for(sequence) if rivals else []
        is_free = self._preempt(victims, plan)
        if victims and not is_free:  # it goes first next time, or a victim would retake the slot
            self._slot_claimant = sequence
        return is_free

    def _count_backlogs(self) -> Counter[Tenant]:
        """The tokens that each tenant's running sequences have yet to compute."""
        if not self._is_shared:
            return Counter(dict.fromkeys(self._tenants, sum(s.num_pending for s in self._running)))
        backlogs = Counter[Tenant]()
        for sequence in self._running:
            backlogs[sequence.job.tenant] += sequence.num_pending
        return backlogs

    def _start(self, sequence: Sequence) -> None:
        """It has its blocks."""
        job = sequence.job
        self._waiting.remove(sequence)
        bisect.insort(self._running, sequence, key=_precedence)
        sequence.row, job.source = self._free_rows.pop(), None
        sequence.lora_slot = job.lora and self.lora_slots.take(job.lora)
        self._count_admission(job)
        self._tell_progress(sequence)

    def _count_admission(self, job: Job) -> None:
        if not job.stats.num_admissions:
            num_reused = job.stats.num_cached_tokens // self.cache.tokens_per_block
            self.totals.num_reused_blocks += num_reused
            self.totals.num_missed_blocks += self.cache.blocks_for(len(job.prompt)) - num_reused
        job.stats.num_admissions += 1

    def _num_blocks_for(self, sequence: Sequence) -> int:
        """How many blocks the capacity policy counts a sequence as needing."""
        num_tokens = len(sequence.token_ids)
        if self.reserves_output:
            num_tokens = max(num_tokens, sequence.max_len - 1)
        return self.cache.most_blocks(num_tokens)

    def _num_reserved_blocks(self) -> int:
        if not self.reserves_output:
            return 0
        return sum(self._num_blocks_for(s) - self.cache.num_held(s) for s in self._running)

    def _add_chunk(
        self,
        plan: SchedulerOutput,
        sequence: Sequence,
        num_tokens: int,
        draft: list[int] | None = None,
    ) -> None:
        job, chunk = sequence.job, write_chunk(plan, sequence, num_tokens, draft or [])
        if self._row_owners.get(chunk.row) is not sequence:
            self._row_owners[chunk.row] = sequence
            plan.new_rows.append(NewRow(chunk.row, job.sampling, sequence.index))
            if job.lora and sequence.lora_slot is not None:
                self.lora_slots.fill(sequence.lora_slot, job.lora, plan)
        self.totals.count_chunk(plan, sequence, chunk.position, num_tokens)

    def _see_off(self, plan: SchedulerOutput, samples: list[SamplerOutput]) -> None:
        sampled, steps = iter(samples), []
        for chunk in plan.chunks:
            sequence, sample = self._row_owners[chunk.row], next(sampled) if chunk.samples else None
            if sequence.job.hands_off:
                steps.append((sequence, chunk.position + len(chunk.token_ids), sample))
        self.speculator.see_off(self.cache, steps)

    def _accept_chain(self, sequence: Sequence, sampled: SamplerOutput, num_drafted: int) -> None:
        """The KV of the draft tokens that were wrong is written over later."""
        length = len(sequence.token_ids)
        if not sequence.has_ended:
            sequence.append(sampled)
            self._outputs.append(output := sequence.report())
            output.num_drafted = num_drafted
            output.num_accepted = len(sequence.token_ids) - length - 1
            self.totals.num_accepted_tokens += output.num_accepted
        sequence.num_computed = len(sequence.token_ids) - 1
        self.cache.advance(sequence)

    def _accept(self, sequence: Sequence, sampled: SamplerOutput) -> None:
        if sequence.has_ended:  # aborted, or it ran one step past its end
            return
        if sequence.is_stem:
            given = None if sequence.num_output_tokens else sequence.job.first_tokens
            self._end_stem(sequence, given or sampled)  # given, if it only had to recompute
        else:
            sequence.append(sampled)
            self._outputs.append(sequence.report())

    def _fail(self, sequence: Sequence) -> None:
        """Whoever gets the output aborts the job's other sequences."""
        if not sequence.has_ended:
            sequence.has_ended = True
            self._outputs.append(sequence.unreported())

    def _end_stem(self, stem: Sequence, rivals: SamplerOutput | None) -> None:
        """A stem gives up its row at once. Its blocks are kept until every beam has got as far."""
        stem.has_ended, stem.rivals = True, rivals
        if stem.row is not None:
            self.cache.keep(stem, stem.block_tables, stem.num_computed)
        if all(sequence.rivals for sequence in stem.job.sequences):
            children, outputs = branch(stem.job, self.cache)
            self._waiting.extendleft(reversed(children))
            self._outputs += outputs

    def _abort(self, sequence: Sequence) -> None:
        self.cache.forget(sequence)
        if not sequence.has_ended:
            sequence.has_ended = True
            if sequence.row is None:
                self._waiting.remove(sequence)
            else:
                self._remove(sequence)

    def _remove(self, sequence: Sequence) -> None:
        """Take a sequence out of the batch. Unless it has ended, it waits to be computed again."""
        if sequence in self._leaving:
            self._leaving.remove(sequence)
        else:
            self._running.remove(sequence)
        if sequence.num_in_flight:
            self._leaving.add(sequence)
            return
        assert sequence.row is not None
        self._free_rows.append(sequence.row)
        self._row_owners.pop(sequence.row, None)
        if sequence.lora_slot is not None:
            self.lora_slots.give_back(sequence.lora_slot)
        if sequence.has_ended:
            self.tuner.observe(sequence)
        self.cache.let_go(sequence)
        sequence.row = sequence.lora_slot = None
        sequence.num_computed = sequence.num_sent_blocks = sequence.num_copied = 0
        if not sequence.has_ended:
            self._waiting.appendleft(sequence)

    def _tell_progress(self, sequence: Sequence) -> None:
        if (job := sequence.job).on_progress is not None:
            tables = [list(table) for table in sequence.block_tables]
            job.on_progress(tables, self.cache.num_stored(sequence), job.stats.num_admissions)


def _precedence(sequence: Sequence) -> float:
    return -sequence.job.priority
