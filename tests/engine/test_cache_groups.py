"""Cache groups whose blocks and pools differ in size. The fake model checks every KV read."""

import math

import pytest
from engines import new_request, worker_settings
from fake_model import BLOCK, FakeEngine, expected_output, manager_for, pulled_request
from hypothesis import example, given, settings
from hypothesis import strategies as st

from splitserve.core.config.window import NO_WINDOW, Window
from splitserve.core.utils.hashing import hash_block, salted
from splitserve.engine.kv_cache.blocks.entry import Entry
from splitserve.engine.kv_cache.blocks.pool import BlockPool
from splitserve.engine.kv_cache.group_managers import DraftManager
from splitserve.engine.kv_cache.offload.tier import Key, Tier
from splitserve.engine.kv_cache.offload.tiers import Tiers
from splitserve.engine.kv_cache.prefix_cache import PrefixCache
from splitserve.engine.types.kv_connector import NO_BLOCK, KvConnector
from splitserve.engine.types.sequence import Sequence

LARGE_BLOCK = 3 * BLOCK
each_depth = pytest.mark.parametrize("overlaps", [False, True])
each_kind = pytest.mark.parametrize("window", [NO_WINDOW, Window(9)], ids=["full", "sliding"])


def prompt(length, start=100):
    return list(range(start, start + length))


def two_groups(window, *sets, num_blocks=(100, 30), **options):
    """The first has full attention. The second has this window, and larger blocks."""
    groups = {"windows": [NO_WINDOW, window], "block_sizes": [BLOCK, LARGE_BLOCK]}
    return FakeEngine(*sets, num_blocks=num_blocks, **groups, **options)


def serve(engine, *states):
    """Returns the last one's stats."""
    engine.add(*states)
    engine.run()
    for state in states:
        request = state.request
        for index in range(request.num_sequences):
            expected = expected_output(request.prompt, request.max_tokens, index)
            assert engine.output_of(state, index) == expected
    engine.assert_clean()
    return states[-1].stats


def filled_indices(tables):
    return [[i for i, block in enumerate(table) if block != NO_BLOCK] for table in tables]


@each_kind
@pytest.mark.parametrize(("length", "num_cached"), [(12, 0), (13, 12), (23, 12), (40, 24)])
def test_a_prefix_hits_up_to_where_a_block_of_every_group_ends(window, length, num_cached):
    engine = two_groups(window)
    serve(engine, new_request(prompt(35), 1))
    assert serve(engine, new_request(prompt(length), 20)).num_cached_tokens == num_cached
    assert engine.chunk_sizes()[1] == [length - num_cached]


@each_kind
def test_a_prefix_misses_once_one_group_has_evicted_it(window):
    engine = two_groups(window, num_blocks=(100, 3))
    serve(engine, new_request(prompt(25), 1))
    serve(engine, new_request(prompt(36, 200), 1))
    assert engine.cache.pools[0].counts().cached == 6 + 9
    assert serve(engine, new_request(prompt(25), 5)).num_cached_tokens == 0


@each_kind
@each_depth
@pytest.mark.parametrize(("length", "groups"), [(24, []), (28, [1]), (30, [0, 1])])
def test_a_fork_copies_only_the_groups_whose_last_block_is_part_filled(
    window, overlaps, length, groups
):
    engine = two_groups(window, overlaps=overlaps)
    serve(engine, new_request(prompt(length), 20, num_sequences=3))
    copied = [copy.group for step in engine.runner.steps for copy in step.block_copies]
    assert copied == groups * 3
    assert engine.scheduler.load().num_computed_prompt_tokens == length


@each_kind
@each_depth
@pytest.mark.parametrize("num_blocks", [(12, 30), (100, 4)], ids=["first", "second"])
@pytest.mark.parametrize("policy", ["MAX_UTILIZATION", "GUARANTEED_NO_EVICT"])
def test_whichever_pool_runs_out_preempts_or_holds_back(window, overlaps, num_blocks, policy):
    capacity = f"scheduler_config.capacity_scheduler_policy={policy}"
    engine = two_groups(window, capacity, num_blocks=num_blocks, overlaps=overlaps)
    serve(engine, *(new_request(prompt(5, 100 * i), 40) for i in range(4)))
    assert bool(engine.scheduler.totals.num_preemptions) == (policy == "MAX_UTILIZATION")


def test_a_window_needs_a_pool_no_longer_than_itself():
    engine = two_groups(Window(9), num_blocks=(100, 2))
    assert serve(engine, new_request(prompt(5), 200)).num_preemptions == 0


@pytest.mark.parametrize(("window", "visible"), [(NO_WINDOW, [0, 1, 2]), (Window(9), [1, 2])])
def test_each_group_leases_its_own_blocks_and_pulls_those_that_it_lacks(window, visible):
    context, generation, tokens = two_groups(window), two_groups(window), prompt(30)
    context.add(new_request(tokens, 9, connector=KvConnector(hands_off=True)))
    context.run()
    leased = context.outputs[0].leased_blocks
    assert filled_indices(leased) == [list(range(8)), visible]
    context.cache.end_lease(leased)
    context.assert_clean()

    serve(generation, new_request(prompt(21), 1))  # five small blocks, and one large
    state, source = pulled_request(generation, tokens, 9)
    generation.add(state)
    generation.run()
    assert filled_indices(source.block_tables) == [[5, 6, 7], [1, 2]]
    source.write()
    generation.run()
    assert generation.output_of(state) == expected_output(tokens, 9)
    assert state.stats.num_recomputed_prompt_tokens == 0
    generation.assert_clean()


@each_kind
@pytest.mark.parametrize(("num_blocks", "num_small_from_host"), [((9, 3), 6), ((100, 3), 0)])
def test_each_groups_blocks_come_back_from_the_host_tier(window, num_blocks, num_small_from_host):
    engine = two_groups(window, num_blocks=num_blocks, host=30)
    serve(engine, new_request(prompt(25), 1))
    serve(engine, new_request(prompt(36, 200), 1))
    stats = serve(engine, new_request(prompt(25), 5))
    assert (stats.num_cached_tokens, stats.num_blocks_from_host) == (24, num_small_from_host)
    num_large = 1 if window.size else 2
    assert engine.scheduler.load().host_cache.num_hits == num_small_from_host + num_large


# Hits, against their definition

MAX_LEN = 48
WHOLE_BLOCKS = worker_settings("kv_cache_config.enable_partial_reuse=false").kv_cache_config
sliding_windows = st.builds(
    lambda num_recent, num_sinks: Window(num_recent + num_sinks, num_sinks),
    st.integers(1, 14),
    st.sampled_from([0, 0, 1, 2, 5]),
)
block_indices = st.sets(st.integers(0, 16), max_size=4)


def can_go_on(length, window, block_size, evicted):
    """Whether a block ends there, and no key that the next token attends to is evicted."""
    keys = range(length + 1)
    if window.size:
        keys = [*keys[: window.num_sinks], *keys[window.num_sinks - window.size :]]
    return length % block_size == 0 and evicted.isdisjoint(
        key // block_size for key in keys if key < length
    )


@settings(max_examples=500)
@given(sliding_windows, st.integers(1, 6), block_indices, st.integers(0, MAX_LEN))
def test_a_windows_hit_is_the_longest_prefix_whose_visible_keys_are_cached(
    window, block_size, evicted, limit
):
    def is_cached(end):
        assert 0 < end <= limit and end % block_size == 0
        return end // block_size - 1 not in evicted

    hit = manager_for(BlockPool(1), window, block_size).longest_hit(is_cached, limit)
    assert hit == max(n for n in range(limit + 1) if can_go_on(n, window, block_size, evicted))


@settings(max_examples=500)
@given(
    groups=st.lists(
        st.tuples(st.just(NO_WINDOW) | sliding_windows, st.sampled_from([2, 4, 6]), block_indices),
        min_size=1,
        max_size=3,
    ),
    offloaded=block_indices,
    limit=st.integers(0, MAX_LEN),
    has_draft_model=st.booleans(),
)
@example(  # each group in turn moves the hit into a gap of the other's
    groups=[(Window(3), 2, {9, 7, 5}), (Window(3), 2, {8, 6})],
    offloaded=set(),
    limit=20,
    has_draft_model=False,
)
def test_the_combined_hit_is_the_longest_that_every_group_can_go_on_from(
    groups, offloaded, limit, has_draft_model
):
    """A block counts whether the pool or a tier has it. A draft model's group has no say."""
    size, tokens = math.gcd(*(size for _, size, _ in groups)), prompt(limit + 1)
    groups = [(groups[0][0], size, groups[0][2]), *groups[1:]]
    hashes = {0: salted(b"root", "", b"")}  # by the number of tokens
    for start in range(0, limit + 1 - size, size):
        hashes[start + size] = hash_block(hashes[start], tokens[start : start + size])

    managers, tier = [], Tier(1000, [1] * len(groups))
    for group, (window, block_size, evicted) in enumerate(groups):
        managers.append(manager_for(pool := BlockPool(MAX_LEN), window, block_size))
        for index in set(range(limit // block_size)) - evicted:
            entry = Entry(hashes[(index + 1) * block_size])
            if index in offloaded:
                tier.put(Key(group, entry.hash), entry, None)
            else:
                pool.publish(pool.allocate(), entry)
    managers += [DraftManager(BlockPool(1), size)] * has_draft_model
    cache = PrefixCache(managers, Tiers([tier]), b"root", WHOLE_BLOCKS)

    hit = cache.match(Sequence.root(new_request(tokens, 1)), may_copy=True).num_tokens
    assert hit == max(n for n in range(limit + 1) if all(can_go_on(n, *each) for each in groups))
