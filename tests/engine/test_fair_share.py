"""Several tenants in one engine."""

import dataclasses
import random
from types import SimpleNamespace

import pytest
from engines import new_request
from fake_model import BLOCK, FakeEngine, expected_output
from hypothesis import given
from hypothesis import strategies as st

from splitserve.core.tenancy.tenants import Tenant
from splitserve.engine.kv_cache.blocks import eviction
from splitserve.engine.kv_cache.blocks.entry import Entry
from splitserve.engine.stats.step_log import take_steps
from splitserve.engine.types.request import AdapterInput
from splitserve.engine.types.retention import Priority, Retention, RetentionRange

A, B = Tenant("a"), Tenant("b")
each_depth = pytest.mark.parametrize("overlaps", [False, True])


def request_of(tenant, length, max_tokens, start, **fields):
    prompt = list(range(100 * start + 100, 100 * start + 100 + length))
    return new_request(prompt, max_tokens, tenant=tenant, cache_salt=tenant.name, **fields)


def lora(name):
    return AdapterInput(lora=SimpleNamespace(digest=name, data=b""))


def steps_until_done(engine, own):
    engine.add(own)
    for count in range(1, 1000):
        engine.run(1)
        if len(engine.output_of(own)) == own.request.max_tokens:
            return count
    raise AssertionError("it never ended")


def finish(engine, states):
    engine.run()
    for each in states:
        assert engine.output_of(each) == expected_output(
            each.request.prompt, each.request.max_tokens
        )
    engine.assert_clean()


@each_depth
@pytest.mark.parametrize(("batch_size", "num_blocks"), [(4, 400), (64, 24)], ids=["batch", "pool"])
def test_a_tenant_that_fills_a_worker_is_preempted_for_another(batch_size, num_blocks, overlaps):
    engine = FakeEngine(f"max_batch_size={batch_size}", num_blocks=num_blocks, overlaps=overlaps)
    hogs = [request_of(B, 13, 60, index, priority=100) for index in range(20)]
    engine.add(*hogs)
    engine.run(3)
    own = request_of(A, 17, 2, 50)
    assert steps_until_done(engine, own) <= 5
    assert sum(each.stats.num_preemptions for each in hogs) and not own.stats.num_preemptions
    finish(engine, [own, *hogs])


def test_a_policy_that_promises_no_eviction_gives_the_next_free_place_instead():
    policy = "scheduler_config.capacity_scheduler_policy=GUARANTEED_NO_EVICT"
    engine = FakeEngine("max_batch_size=2", policy)
    engine.add(*(hogs := [request_of(B, 3, 10, index, priority=100) for index in range(20)]))
    engine.run(1)
    own = request_of(A, 3, 1, 50)
    assert steps_until_done(engine, own) == 10
    finish(engine, [own, *hogs])
    assert not engine.scheduler.totals.num_preemptions


def test_the_batch_settles_at_the_tenants_weights():
    engine, heavy = FakeEngine("max_batch_size=8", num_blocks=2000), Tenant("heavy", 3)
    engine.add(*(states := [request_of(B, 3, 40, index) for index in range(12)]))
    engine.run(2)
    engine.add(*(more := [request_of(heavy, 3, 40, index) for index in range(12)]))
    engine.run(20)
    running = [s.request.tenant for s in engine.scheduler.sequences() if s.row is not None]
    assert (running.count(B), running.count(heavy)) == (2, 6)
    assert engine.scheduler.totals.num_preemptions == 6
    finish(engine, states + more)


def test_a_short_prompt_is_in_the_next_step_and_that_step_is_short():
    engine = FakeEngine("max_num_tokens=16", num_blocks=400)
    engine.add(*(hogs := [request_of(B, 90, 1, index, priority=100) for index in range(8)]))
    engine.run(1)
    own = request_of(A, 3, 1, 50)
    assert steps_until_done(engine, own) == 1
    engine.run(1)
    assert [sum(sizes) for sizes in engine.chunk_sizes()] == [16, 8 + 3, 16]
    finish(engine, [own, *hogs])


def test_when_the_pool_runs_out_it_is_the_tenant_with_most_that_loses():
    engine = FakeEngine(num_blocks=16)
    hogs = [request_of(B, 8, 30, index, priority=100) for index in range(4)]
    engine.add(*hogs, own := request_of(A, 4, 20, 50))
    finish(engine, [own, *hogs])
    assert sum(each.stats.num_preemptions for each in hogs) and not own.stats.num_preemptions


@each_depth
def test_a_prompt_as_long_as_the_pool_holds_up_no_short_request_and_still_runs(overlaps):
    engine = FakeEngine("max_batch_size=64", num_blocks=100, overlaps=overlaps)
    engine.add(*(states := [request_of(A, 3 * BLOCK, 60, index) for index in range(4)]))
    engine.run(2)
    engine.add(huge := request_of(B, 98 * BLOCK, 2, 20))
    engine.run(2)
    assert steps_until_done(engine, request_of(A, 3, 1, 30)) <= 2
    for index in range(80):  # each would overlap the one before
        engine.add(later := request_of(A, 2 * BLOCK, 4, 40 + index))
        states.append(later)
        engine.run(1)
    assert len(engine.output_of(huge)) == 2
    assert not any(each.stats.num_preemptions for each in states[:4])
    finish(engine, [huge, *states])


@each_depth
def test_a_tenant_that_has_every_lora_slot_gives_one_up(overlaps):
    engine = FakeEngine("lora_config.max_loras=2", num_blocks=400, overlaps=overlaps)
    hogs = [request_of(B, 3, 50, index, adapter=lora(b"%d" % index)) for index in range(4)]
    engine.add(*hogs, *(plain := [request_of(A, 3, 50, 10 + index) for index in range(4)]))
    engine.run(2)
    own = request_of(A, 3, 2, 50, adapter=lora(b"own"))
    assert steps_until_done(engine, own) == (4 if overlaps else 2)
    assert engine.scheduler.totals.num_preemptions == 1
    finish(engine, [own, *hogs, *plain])


@given(st.integers())
def test_no_two_tenants_preempt_each_other_for_ever(seed):
    rng = random.Random(seed)
    sets = f"max_batch_size={rng.choice([1, 2, 5])}", f"max_num_tokens={rng.choice([3, 8, 64])}"
    sets += (f"lora_config.max_loras={rng.choice([1, 2, 3])}",)
    engine, states = FakeEngine(*sets, num_blocks=12, overlaps=rng.random() < 0.5), []
    loras = [AdapterInput(), *(lora(b"%d" % index) for index in range(rng.choice([0, 5])))]
    tenants = [Tenant(name, rng.choice([0.1, 1, 1, 5])) for name in "abc"]
    for index in range(15):
        lengths = rng.randint(1, 28), rng.randint(1, 20)
        states.append(request_of(rng.choice(tenants), *lengths, index, adapter=rng.choice(loras)))
        engine.add(states[-1])
        engine.run(rng.randint(0, 3))
    finish(engine, states)


# The cache


def num_cached(engine, own):
    engine.add(own)
    finish(engine, [own])
    return own.stats.num_cached_tokens


@pytest.mark.parametrize(("num_blocks", "host"), [(32, 0), (8, 32)], ids=["pool", "tier"])
def test_retention_orders_blocks_only_within_a_tenants_share(num_blocks, host):
    engine, for_ever = (
        FakeEngine(num_blocks=num_blocks, host=host),
        RetentionRange(0, 99, Priority(100)),
    )
    for index in range(17):
        num_cached(engine, request_of(B, 4 * BLOCK + 1, 1, index, retention=Retention([for_ever])))
    lengths = [
        num_cached(engine, request_of(A, 4 * BLOCK + 1, 1, index)) for index in (50, 51, 52, 50)
    ]
    assert lengths == [0, 0, 0, 4 * BLOCK]


def test_an_idle_tenant_has_no_share_of_the_cache(monkeypatch):
    order, clock = eviction.EvictionOrder(), SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(eviction, "time", clock)
    order.add("a", Entry(b"", priority=Priority(100), tenant=A))
    clock.monotonic = lambda: eviction.IDLE_S
    for key in ("b0", "b1", "b2"):
        order.add(key, Entry(b"", tenant=B))
    order.expire_priorities()
    assert list(order) == ["b0", "b1", "a", "b2"]
    clock.monotonic = lambda: eviction.IDLE_S + 1
    assert next(iter(order)) == "b0"  # the tiers are saving by the old order
    order.expire_priorities()
    assert list(order) == ["a", "b0", "b1", "b2"]


@pytest.mark.parametrize("num_more", range(12))
def test_no_count_tells_how_much_of_a_block_a_guess_got_right(num_more):
    def counts_after(guess):
        engine = FakeEngine("max_num_tokens=8")
        num_cached(engine, new_request([*range(100, 100 + BLOCK), 1, 2, 3], 1))
        engine.finished.clear()
        own = new_request([*range(100, 100 + BLOCK), *guess, *[9] * num_more], 1)
        num_reused, totals = num_cached(engine, own), engine.scheduler.totals
        steps = take_steps(
            engine.finished, engine.scheduler, [], load := engine.scheduler.load(), False
        )
        stats = dataclasses.replace(own.stats, arrival_time=0, first_scheduled_time=0)
        stats.num_cached_tokens = stats.num_tokens_in_cached_blocks
        sizes = [
            (s.num_context_tokens, s.stats.num_decode_tokens, s.stats.num_context_chunks)
            for s in steps
        ]
        return num_reused, (stats, load, sizes, totals.num_tokens, totals.num_prompt_tokens)

    (more, right), (fewer, wrong) = counts_after([1, 2]), counts_after([7, 7])
    assert more > fewer
    assert right == wrong
