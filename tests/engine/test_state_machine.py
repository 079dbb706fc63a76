"""Two workers' engines and leases, under any order of all that can happen to them."""

import asyncio
import functools
import sys
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import get_args

import pytest
from engines import new_request, worker_settings
from fake_model import BLOCK, GARBAGE, HISTORY, RECURRENT, FakeEngine, expected_output
from fake_worker import LEASE_S, FakePull, FakeWorker, Fault, Use, VirtualLoop, blocks_of
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from splitserve.context_server.leases import Lease
from splitserve.core.config.engine import CapacityPolicy, ChunkingPolicy
from splitserve.core.config.live_settings import with_changes
from splitserve.core.config.window import NO_WINDOW, Window
from splitserve.core.tenancy.tenants import EVERYONE, Tenant
from splitserve.engine.kv_cache import recurrent_states
from splitserve.engine.types.kv_connector import NO_BLOCK, KvConnector, LoadState
from splitserve.engine.types.request import BeamParams, EngineRequest, Resumed
from splitserve.engine.types.retention import Priority, Retention, RetentionRange
from splitserve.engine.types.sequence import RequestState

WINDOWS = [
    *[[NO_WINDOW], [NO_WINDOW] * 2] * 2,
    *([Window(*shape)] for shape in [(2, 0), (5, 0), (7, 2), (9, 4)]),
    [NO_WINDOW, Window(3)],
    [Window(8, 1), Window(3, 1)],
]
MIXED_GROUPS = [
    ([NO_WINDOW, NO_WINDOW], [BLOCK, 2 * BLOCK]),
    ([NO_WINDOW, Window(3)], [BLOCK, 2 * BLOCK]),
    ([NO_WINDOW, Window(9, 2)], [BLOCK, 3 * BLOCK]),
    ([Window(10, 1), Window(5)], [BLOCK, 2 * BLOCK]),
    ([NO_WINDOW, NO_WINDOW, Window(6, 1)], [BLOCK, 3 * BLOCK, 2 * BLOCK]),
    ([NO_WINDOW, Window(9), Window(3, 1)], [BLOCK, 2 * BLOCK, BLOCK]),
]
"""Each group's window, and each group's block size."""
POOL_SIZES = [7, 10, 16, 40]  # in blocks of `BLOCK`. The longest sequence fills the smallest.
END_IDS = frozenset(range(3))
POLICIES = [f"scheduler_config.capacity_scheduler_policy={p}" for p in get_args(CapacityPolicy)]
CHUNKING = [f"scheduler_config.context_chunking_policy={p}" for p in get_args(ChunkingPolicy)]

# A rule draws one seed for all of its choices: a draw for each would take most of the time.
seeded = rule(rng=st.randoms(use_true_random=True))


@dataclass(frozen=True)
class Spec:
    prompt: tuple
    max_tokens: int
    count: int
    has_beams: bool
    hands_off: bool = False

    @classmethod
    def draw(cls, rng, hands_off=False):
        start, count = rng.choice([100, 100, 200]), rng.choice([1, 1, 2, 4])
        prompt = tuple(range(start, start + rng.randint(1, 14)))
        return cls(prompt, rng.randint(1, 12), count, count > 1 and rng.random() < 0.4, hands_off)

    def new_state(self, connector=None, dropped_indices=(), **fields):
        shape = {"num_sequences": self.count}
        if self.has_beams:
            shape = {"beams": BeamParams([self.count], self.count)}
        connector = replace(connector or KvConnector(), hands_off=self.hands_off)
        fields |= shape | {"end_ids": END_IDS, "connector": connector}
        request = EngineRequest(list(self.prompt), self.max_tokens, **fields)
        return RequestState(request, dropped_indices=set(dropped_indices))


@functools.cache
def expected(spec):
    """Each sequence's tokens. For beams, those of an engine that has nothing else to do."""
    if spec.has_beams:
        engine = FakeEngine()
        engine.add(state := spec.new_state())
        engine.run()
        return [engine.output_of(state, index) for index in range(spec.count)]
    length = 1 if spec.hands_off else spec.max_tokens
    outputs = [expected_output(spec.prompt, length, index) for index in range(spec.count)]
    return [o[: next((i + 1 for i, t in enumerate(o) if t in END_IDS), None)] for o in outputs]


@dataclass(eq=False)
class Call:
    worker: FakeWorker
    spec: Spec
    state: RequestState
    pull: FakePull | None
    tokens: list = field(default_factory=list)
    is_open: bool = True
    is_at_fault: bool = False
    announced: list = field(default_factory=list)  # the attempt, group, index and use of blocks


@dataclass(eq=False)
class HandOff:
    call: Call
    lease: Lease
    expires: float
    was_ended: bool = False

    @property
    def leases(self):
        return self.call.worker.leases


class Workers(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.loop = VirtualLoop()
        self.workers, self.calls, self.hand_offs, self.pulls = [], {}, [], []
        self.settings, self.tenants = {}, [EVERYONE]

    @initialize(rng=st.randoms(use_true_random=True))
    def start(self, rng):
        asyncio._set_running_loop(self.loop)
        windows, block_sizes = self.draw_groups(rng)
        self.tenants = rng.choice([[EVERYONE], [Tenant("a"), Tenant("b"), Tenant("c", 3)]])
        for overlaps in (True, rng.random() < 0.3):
            sets = (
                rng.choice(POLICIES),
                rng.choice([*CHUNKING, "enable_chunked_prefill=false"]),
                f"max_num_tokens={rng.choice([2, 5, 64])}",
                f"max_batch_size={rng.choice([1, 3, 8, 8])}",
                f"kv_cache_config.enable_block_reuse={rng.random() < 0.8}",
                f"kv_cache_config.enable_partial_reuse={rng.random() < 0.8}",
            )
            worker = FakeWorker(
                *sets,
                num_blocks=self.draw_num_blocks(rng, block_sizes),
                block_sizes=block_sizes,
                windows=windows,
                host=rng.choice([0, 0, 2, 30]),
                overlaps=overlaps,
            )
            self.workers.append(worker)
            self.settings[worker] = worker_settings(*sets)
            self.retune(rng, worker)

    def draw_groups(self, rng):
        windows = rng.choice(WINDOWS)
        return windows, [BLOCK] * len(windows)

    def draw_num_blocks(self, rng, block_sizes):
        return rng.choice(POOL_SIZES)

    @seeded
    def change_live_settings(self, rng):
        self.retune(rng, rng.choice(self.workers))

    def retune(self, rng, worker):
        first, dynamic = self.settings[worker], "scheduler_config.dynamic_batch_config"
        changes = {
            f"{dynamic}.enable_batch_size_tuning": rng.random() < 0.5,
            f"{dynamic}.enable_max_num_tokens_tuning": rng.random() < 0.5,
            f"{dynamic}.dynamic_batch_moving_average_window": rng.choice([1, 4]),
        }
        if self.calls:
            changes["max_batch_size"] = rng.randint(1, first.max_batch_size)
            changes["max_num_tokens"] = rng.randint(1, first.max_num_tokens)
            changes["scheduler_config.context_chunking_policy"] = rng.choice(
                get_args(ChunkingPolicy)
            )
        worker.scheduler.configure(with_changes(first, changes))

    # Requests

    @seeded
    def arrive(self, rng):
        self.submit(rng, rng.choice(self.workers), Spec.draw(rng))

    @seeded
    def arrive_to_hand_off(self, rng):
        self.submit(rng, rng.choice(self.workers), Spec.draw(rng, hands_off=True))

    @seeded
    def arrive_resumed(self, rng):
        spec = replace(Spec.draw(rng), has_beams=False)
        so_far = {
            i: tokens[: rng.randint(0, len(tokens))] for i, tokens in enumerate(expected(spec))
        }
        dropped = set(rng.sample(range(spec.count), rng.randrange(spec.count)))
        resumed = {
            i: Resumed(tokens) for i, tokens in so_far.items() if tokens and i not in dropped
        }
        self.submit(rng, rng.choice(self.workers), spec, resumed=resumed, dropped_indices=dropped)

    @seeded
    def arrive_with_params(self, rng):
        """On the lease's own worker or the other. At times it has ended, or is claimed already."""
        if not self.unclaimed_hand_offs():
            self.submit(rng, source := rng.choice(self.workers), Spec.draw(rng, hands_off=True))
            self.run(source, 8)
        choices = self.unclaimed_hand_offs() if rng.random() < 0.9 else self.hand_offs
        if not choices:
            return
        hand_off, worker = rng.choice(choices), rng.choice(self.workers)
        context, lease = hand_off.call, hand_off.lease
        connector = KvConnector(first_tokens=context.state.first_tokens)
        if worker.leases.holds(lease) and not lease.is_claimed and rng.random() < 0.6:
            connector.local_blocks = worker.leases.take(lease)
            hand_off.was_ended = True
        else:
            connector.source = pull = FakePull(worker, context.worker, lease, context.spec.prompt)
            self.pulls.append(pull)
            if rng.random() < 0.7:
                pull.claim()
        self.submit(rng, worker, replace(context.spec, hands_off=False), connector=connector)

    @precondition(lambda self: self.open_calls())
    @seeded
    def abort(self, rng):
        self.close(rng.choice(self.open_calls()))

    @precondition(lambda self: any(not call.spec.has_beams for call in self.open_calls()))
    @seeded
    def drop_sequence(self, rng):
        call = rng.choice([call for call in self.open_calls() if not call.spec.has_beams])
        call.worker.scheduler.drop_sequence(call.state, rng.randrange(call.spec.count))

    # Steps

    @seeded
    def step(self, rng):
        for worker in self.workers:
            self.run(worker, rng.randint(0, 3), delivers=rng.random() < 0.8)

    @precondition(lambda self: self.open_calls())
    @seeded
    def step_with_a_request_that_raises(self, rng):
        call = rng.choice(self.open_calls())
        if rng.random() < 0.5:  # a newcomer, beside those that decode
            call = self.submit(rng, call.worker, Spec.draw(rng), most_steps=0)
        call.worker.runner.fault = fault = Fault(call.state, rng.choice(["forward", "sample"]))
        call.worker.step()
        call.worker.runner.fault = None
        # A step that cannot be repeated at once is rolled back, and by then the fault has passed.
        has_states = call.worker.runner.state_group is not None
        call.is_at_fault |= fault.num_strikes > has_states
        self.run(call.worker, 0, delivers=rng.random() < 0.5)

    # The cache

    @precondition(lambda self: any(worker.copier.queue for worker in self.workers))
    @seeded
    def finish_copies(self, rng):
        for worker in self.workers:
            worker.copier.run()
            self.run(worker, rng.randint(0, 2))

    @seeded
    def flush(self, rng):
        if rng.random() < 0.3:
            rng.choice(self.workers).cache.flush()

    # Leases and pulls

    @precondition(lambda self: self.live_hand_offs())
    @seeded
    def let_time_pass(self, rng):
        self.loop.advance(rng.choice([0.4, 0.7, 1]) * LEASE_S)

    @precondition(lambda self: self.live_hand_offs())
    @seeded
    def renew_or_end_a_lease(self, rng):
        hand_off = rng.choice(self.live_hand_offs())
        if rng.random() < 0.6:
            hand_off.leases.renew(hand_off.lease)
            hand_off.expires = self.loop.now + LEASE_S
            self.loop.advance(0.6 * LEASE_S)
        else:
            hand_off.leases.end_for_request(hand_off.lease.request_id)
            hand_off.was_ended = True

    @precondition(lambda self: self.open_pulls())
    @seeded
    def claim_or_finish_a_pull(self, rng):
        self.move_on(pull := rng.choice(self.open_pulls()))
        self.run(pull.destination, rng.randint(0, 2))

    @precondition(lambda self: self.open_pulls())
    @seeded
    def fail_a_pull(self, rng):
        pull = rng.choice(self.open_pulls())
        pull.fail(is_overdue=rng.random() < 0.7)
        self.run(pull.destination, rng.randint(0, 2))

    # What holds after each of them

    @invariant()
    def every_hold_on_a_block_is_accounted_for(self):
        for worker in self.workers:
            scheduler, leased = worker.scheduler, self.leased_blocks(worker)
            held = Counter(leased)
            for sequence in (*scheduler.running, *scheduler._leaving):
                held.update(blocks_of(sequence.block_tables))
                held[worker.runner.state_group, sequence.next_state] += 1
            for prefix in scheduler.cache._retained.values():
                held.update(blocks_of(prefix.tables))
            for pull in self.pulls:
                if pull.destination is worker and pull.written and not pull.is_seen_to_end:
                    assert set(pull.written.blocks) <= set(being_loaded(worker))
            held.update(being_loaded(worker))
            for step, _ in worker.runner.in_flight.values():
                held.update(held_by_copies(step))
                for source, destinations, _ in filter(None, (c.states for c in step.chunks)):
                    held.update(
                        (worker.runner.state_group, b) for b in (source, *destinations.values())
                    )
            for group, pool in enumerate(worker.pools):
                counts = pool.counts()
                blocks = range(counts.total)
                assert [pool.num_holders(b) for b in blocks] == [held[group, b] for b in blocks]
                assert counts.leased == len({b for g, b in leased if g == group})
                assert counts.in_use + counts.leased == sum(held[group, b] > 0 for b in blocks)
                assert counts.cached == sum(not held[group, b] for b in pool._entries)
                assert counts.free + counts.cached + counts.in_use + counts.leased == counts.total

    @invariant()
    def no_block_is_used_after_it_is_freed(self):
        for pull in self.open_pulls():
            pull.write_garbage()
        for worker in self.workers:
            assert not worker.runner.own_errors
            for _, uses in worker.runner.in_flight.values():
                for use in uses:
                    use.check()

    @invariant()
    def no_garbage_is_on_offer(self):
        for worker in self.workers:
            for group, memory in zip(worker.cache.groups, worker.runner.memory, strict=True):
                for block, entry in group.pool._entries.items():
                    is_full = entry.is_full and not group.is_recurrent
                    offsets = range(group.tokens_per_block if is_full else 1)
                    assert all(memory[block, offset] != GARBAGE for offset in offsets)
            for tier in worker.cache.tiers.all:
                assert all(GARBAGE not in data for data in tier._data.values())

    @invariant()
    def a_lease_lasts_until_it_is_ended_or_its_time_is_up(self):
        for hand_off in self.hand_offs:
            if not hand_off.lease.is_claimed:
                is_due = hand_off.was_ended or self.loop.now >= hand_off.expires
                assert hand_off.leases.holds(hand_off.lease) != is_due

    @invariant()
    def outputs_are_right_so_far_and_only_requests_at_fault_fail(self):
        for call in self.calls.values():
            assert (call.state.failure is not None) == call.is_at_fault
            for tokens, whole in zip(call.tokens, expected(call.spec), strict=True):
                assert tokens == whole[: len(tokens)]

    def teardown(self):
        try:
            if sys.exception() is None:
                self.run_to_the_end()
        finally:
            asyncio._set_running_loop(None)

    def run_to_the_end(self):
        """Every request that is left gets its whole answer, and then nothing is held."""
        for _ in range(len(self.calls) + 3):
            for pull in self.open_pulls():
                self.move_on(pull)
            self.loop.advance(LEASE_S / 2 if self.open_pulls() else LEASE_S)
            for worker in self.workers:
                self.run(worker, 1000)
                while worker.copier.run():
                    self.run(worker, 1000)
        for call in self.open_calls():  # a request that loses its last sequence has no final output
            assert call.state.dropped_indices, "a request never ended"
            assert_whole(call)
            self.close(call)
        self.outputs_are_right_so_far_and_only_requests_at_fault_fail()
        for worker in self.workers:
            assert not len(worker.leases)
            assert not worker.runner.own_errors
            assert not (worker.runner.requests._by_id or worker.runner.requests.by_row)
            worker.assert_clean()

    # What the worker's event loop does

    def submit(self, rng, worker, spec, most_steps=3, **fields):
        kept = RetentionRange(0, rng.randint(1, 20), Priority(rng.choice([0, 35, 35, 90])))
        fields["tenant"] = rng.choice(self.tenants)
        state = spec.new_state(
            priority=rng.choice([0, 0, 1]), retention=Retention([kept]), **fields
        )
        resumed = state.request.resumed
        tokens = [list(resumed[i].token_ids) if i in resumed else [] for i in range(spec.count)]
        self.calls[state] = Call(worker, spec, state, state.source, tokens)
        if spec.hands_off and rng.random() < 0.5:
            state.request.connector.on_progress = functools.partial(
                note_progress, self.calls[state]
            )
        worker.add(state)
        self.run(worker, rng.randint(0, most_steps))
        return self.calls[state]

    def run(self, worker, num_steps, delivers=True):
        """Outputs that are not delivered are on their way, while the engine goes on."""
        for _ in range(num_steps):
            if not worker.step():
                break
        worker.outputs += worker.scheduler.take_outputs()
        while delivers and worker.outputs:
            self.receive(self.calls[worker.outputs[0].state], worker.outputs.pop(0))

    def receive(self, call, output):
        if output.is_last and call.state.failure is not None:
            self.close(call)
        if not call.is_open:
            if output.leased_blocks:
                call.worker.scheduler.cache.end_lease(output.leased_blocks)
            return
        tokens = call.tokens[output.sequence_index]
        assert output.offset == len(tokens)
        tokens += output.token_ids
        if output.leased_blocks:
            assert_early_reads_were_good(call, output.leased_blocks)
            lease = Lease(len(self.hand_offs), b"", len(call.spec.prompt), output.leased_blocks)
            call.worker.leases.grant(lease)
            self.hand_offs.append(HandOff(call, lease, self.loop.now + LEASE_S))
        if output.is_final:
            assert_whole(call)
            self.close(call)

    def close(self, call):
        if call.is_open:
            call.is_open = False
            call.worker.remove_request(call.state)
            if call.pull:
                call.pull.abandon()

    def move_on(self, pull):
        if pull.state is LoadState.OVERDUE:
            pull.fail()
        elif not pull.read:
            pull.claim()
        elif pull.written:
            pull.finish()

    def open_calls(self):
        return [call for call in self.calls.values() if call.is_open]

    def open_pulls(self):
        return [pull for pull in self.pulls if not pull.is_over]

    def live_hand_offs(self):
        return [h for h in self.hand_offs if h.leases.holds(h.lease)]

    def unclaimed_hand_offs(self):
        return [h for h in self.live_hand_offs() if not h.lease.is_claimed]

    def leased_blocks(self, worker):
        tables = [h.lease.blocks for h in self.live_hand_offs() if h.call.worker is worker]
        tables += [output.leased_blocks for output in worker.outputs if output.leased_blocks]
        return [block for each in tables for block in blocks_of(each)]


class WorkersWithMixedGroups(Workers):
    """Each cache group has a block size and a block count of its own."""

    def draw_groups(self, rng):
        return rng.choice(MIXED_GROUPS)

    def draw_num_blocks(self, rng, block_sizes):
        return [-(-rng.choice(POOL_SIZES) * BLOCK // size) for size in block_sizes]


class WorkersWithStates(Workers):
    """Snapshots are close together, so that sequences this short have all kinds."""

    def __init__(self):
        super().__init__()
        self.states_by_hash = {}

    def draw_groups(self, rng):
        of_kv = [[NO_WINDOW], [NO_WINDOW], [NO_WINDOW, Window(3)], [Window(7, 2)]]
        windows = [*rng.choice(of_kv), RECURRENT]
        return windows, [BLOCK] * len(windows)

    def draw_num_blocks(self, rng, block_sizes):
        return [rng.choice(POOL_SIZES)] * (len(block_sizes) - 1) + [rng.choice([3, 4, 6, 30])]

    @invariant()
    def a_snapshot_never_changes_and_is_where_a_block_ends(self):
        for worker in self.workers:
            for block, entry in worker.pools[-1]._entries.items():
                state = worker.runner.memory[-1][block, 0]
                assert self.states_by_hash.setdefault(entry.hash, state) == state
                assert len(HISTORY[state]) % BLOCK == 0


def note_progress(call, tables, num_tokens, attempt, dp_rank):
    if (state_group := call.worker.runner.state_group) is not None:
        assert tables.pop(state_group) == [NO_BLOCK]
    for group, table in enumerate(tables):
        for index, block in enumerate(table[: num_tokens // call.worker.runner.block_sizes[group]]):
            use = Use("an early read", call.worker.pools, [(group, block)])
            call.announced.append((attempt, group, index, use))


def assert_early_reads_were_good(call, leased):
    """A destination keeps what it was told of in the last attempt, if the window shows it."""
    for attempt, group, index, use in call.announced:
        if attempt == call.state.stats.num_admissions and leased[group][index] != NO_BLOCK:
            assert use.blocks == [(group, leased[group][index])]
            use.check()


def being_loaded(worker):
    blocks = [each for load in worker.cache.loads._loads for each in load.blocks]
    return [(worker.pools.index(pool), block) for pool, block in blocks]


def held_by_copies(step):
    return [(c.group, block) for c in step.block_copies for block in (c.source, c.destination)]


def assert_whole(call):
    for index, whole in enumerate(expected(call.spec)):
        assert index in call.state.dropped_indices or call.tokens[index] == whole


def test_an_abort_does_not_free_a_block_that_a_step_in_flight_copies_into():
    """The last two children are admitted with a copy each, but the step has no room for them."""
    worker = FakeWorker("max_num_tokens=2", overlaps=True)
    worker.add(state := new_request([100, 101], 5, num_sequences=4))
    worker.run(3)
    worker.remove_request(state)
    worker.run()
    worker.assert_clean()


@pytest.mark.parametrize("machine", [Workers, WorkersWithMixedGroups, WorkersWithStates])
def test_blocks_add_up_and_answers_are_right_whatever_happens_in_any_order(machine, monkeypatch):
    monkeypatch.setattr(recurrent_states, "_PROMPT_TAIL", 2)
    monkeypatch.setattr(recurrent_states, "_OUTPUT_INTERVAL", BLOCK)
    run_state_machine_as_test(machine, settings=settings(max_examples=120, stateful_step_count=50))
