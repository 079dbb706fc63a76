"""The fleet as one cache: routing, events, tiers, windows and unlike blocks, on real workers.

All four workers are mixed ones, so each test gives them the roles that it needs.
"""

import contextlib
import itertools
import time

import grpc
import pytest
from fleets import (
    TRANSPORT,
    Router,
    Worker,
    answer,
    concurrently,
    context_only,
    generation_only,
    in_whole_blocks,
    make_request,
    wait_until,
)
from tiny import random_prompt

from splitserve.v1 import inference_pb2 as pb
from splitserve.v1.admin_pb2 import FlushCacheRequest
from splitserve.v1.admin_pb2_grpc import AdminStub
from splitserve.v1.cache_pb2 import WatchCacheRequest
from splitserve.v1.worker_pb2_grpc import WorkerStub

TOKEN_BYTES = 256
seeds = itertools.count(7000)


def cache(**settings):
    return [f"kv_cache_config.{name}={value}" for name, value in settings.items()]


@pytest.fixture(scope="module")
def all_workers(tiny_model, with_plugins, tmp_path_factory):
    tiers = cache(host_cache_size="128KiB", disk_cache_dir=tmp_path_factory.mktemp("kv"))
    setups = {
        "plain": ["max_num_tokens=64"],
        "fine": cache(tokens_per_block=16),
        "coarse": [*cache(tokens_per_block=128), "cache_transceiver_config.backend=GRPC"],
        "small": [*cache(max_tokens=512, event_buffer_max_size=8), *tiers],
    }
    with contextlib.ExitStack() as stack:
        workers = {
            name: stack.enter_context(Worker("mixed", tiny_model, *sets, env=with_plugins))
            for name, sets in setups.items()
        }
        yield {name: worker.ready() for name, worker in workers.items()}


@pytest.fixture
def workers(all_workers):
    yield all_workers
    for worker in all_workers.values():
        worker.wait_until_clean()


def route(workers, context, generation, *sets):
    fleets = (("--context", context), ("--generation", generation))
    flags = [word for flag, names in fleets for n in names for word in (flag, workers[n].address)]
    return Router("router", *flags, *(f"--set={pair}" for pair in ("freeze_timeout_s=60", *sets)))


@pytest.fixture(scope="module")
def router(all_workers):
    sets = ("conditional_disagg_config.max_local_prefill_length=40",)
    with route(all_workers, ["plain", "small"], ["fine", "coarse"], *sets) as router:
        yield router.ready()


@pytest.fixture(scope="module")
def early_router(all_workers):
    with route(all_workers, ["plain"], ["fine"], "schedule_style=generation_first") as router:
        yield router.ready()


def fresh(length, max_tokens=8, **fields):
    return make_request(random_prompt(length, next(seeds)), max_tokens, **fields)


def right(server, request, oracle):
    result = server.generate(request)
    assert answer(result) == answer(oracle.generate(request))
    return result


def handed_off(source, destination, request):
    params = source.generate(context_only(request)).context_phase_params
    return destination.generate(generation_only(request, params))


@contextlib.contextmanager
def slowed(worker):
    """A stream beside it makes each of the worker's steps take 20 ms."""
    request = make_request([1], 4000, streaming=True, logits_post_processor_name="slow")
    next(call := worker.inference.Generate(request))
    try:
        yield
    finally:
        call.cancel()


def events_of(worker, after=0):
    request = WatchCacheRequest(after_event_ids={worker.info.id: after}, once=True)
    return [e for reply in WorkerStub(worker.channel).WatchCache(request) for e in reply.events]


def follow(known, events):
    """What a subscriber does. `known` has each block's level and priority."""
    for event in events:
        kind = event.WhichOneof("data")
        data = getattr(event, kind)
        if kind == "created":
            known.clear()
        for name in getattr(data, "block_hashes", ()):
            assert (name in known) == (kind != "stored")
            known[name] = None if kind == "removed" else (data.cache_level, data.priority)
            if kind == "removed":
                del known[name]
    return events[-1].event_id


# Routing


def test_by_default_a_prompt_goes_where_its_prefix_is_and_new_ones_are_spread(router, oracle):
    requests = [fresh(130) for _ in range(4)]
    homes = [right(router, request, oracle).perf_metrics.context_server for request in requests]
    assert len(set(homes)) == 2
    for index in (2, 3, 1, 1, 0):
        longer = [*requests[index].input_token_ids, *random_prompt(60, next(seeds))]
        result = right(router, make_request(longer, 8), oracle)
        assert result.perf_metrics.context_server == homes[index]
        assert result.cached_tokens == 128


def test_a_burst_with_one_new_prefix_computes_it_once(router):
    start = random_prompt(256, next(seeds))
    requests = [make_request(start + random_prompt(50, next(seeds)), 2) for _ in range(3)]
    results = concurrently(router.generate, requests)
    assert len({result.perf_metrics.context_server for result in results}) == 1


def test_a_conversations_next_turn_is_computed_where_its_answer_was(router, oracle):
    first = right(router, request := fresh(300, max_tokens=100), oracle)
    assert first.perf_metrics.transport != "local"
    history = [*request.input_token_ids, *first.output_token_ids]
    second = right(router, make_request([*history, 1, 2, 3], 8), oracle)
    assert second.perf_metrics.generation_server == first.perf_metrics.generation_server
    assert (second.perf_metrics.transport, second.cached_tokens) == ("local", 384)

    long_turn = right(router, make_request(history + random_prompt(41, next(seeds)), 8), oracle)
    other_tenant = right(router, make_request([*history, 1], 8, cache_salt="b"), oracle)
    assert "local" not in (long_turn.perf_metrics.transport, other_tenant.perf_metrics.transport)
    assert other_tenant.cached_tokens == 0


def test_after_a_flush_the_router_knows_that_nothing_is_cached(router, workers):
    request = fresh(256)
    cold, warm = (router.generate(request) for _ in range(2))
    is_coarse = warm.perf_metrics.context_server == workers["coarse"].info.id
    is_fine = warm.perf_metrics.context_server == workers["fine"].info.id
    size = 128 if is_coarse else 16 if is_fine else 32
    assert (cold.cached_tokens, warm.cached_tokens) == (0, 256 - size)
    status, reply = router.http("/admin/flush_cache", {})
    assert (status, reply["ok"], len(reply["workers"])) == (200, True, 4)
    result = router.generate(request)
    assert (result.cached_tokens, result.perf_metrics.kv_cache_size) == (0, 256 * TOKEN_BYTES)


# Pulls


@pytest.mark.parametrize(
    ("source", "destination"), list(itertools.permutations(["plain", "fine", "coarse"], 2))
)
def test_workers_with_blocks_of_any_two_sizes_hand_off(workers, oracle, source, destination):
    for length in (1, 17, 128, 129, 1100):
        result = handed_off(workers[source], workers[destination], request := fresh(length))
        assert answer(result) == answer(oracle.generate(request))
        assert result.perf_metrics.transport == (
            "grpc" if "coarse" in (source, destination) else TRANSPORT
        )
        assert result.perf_metrics.num_recomputed_prompt_tokens == 0


@pytest.mark.parametrize("length", [256, 270])
def test_a_repeated_prompt_pulls_no_full_block(workers, oracle, length):
    request, pair = fresh(length), (workers["small"], workers["plain"])
    cold, warm = (handed_off(*pair, request) for _ in range(2))
    assert answer(cold) == answer(warm) == answer(oracle.generate(request))
    assert cold.perf_metrics.kv_cache_size >= length * TOKEN_BYTES
    metrics = warm.perf_metrics
    assert warm.cached_tokens == in_whole_blocks(length - 1)
    assert metrics.kv_cache_size == bool(length % 32) * 32 * TOKEN_BYTES
    assert (metrics.transport, metrics.num_recomputed_prompt_tokens) == (TRANSPORT, 0)


def test_params_do_not_carry_kv_from_one_tenant_to_another(workers):
    request = fresh(100, cache_salt="a")
    params = workers["plain"].generate(context_only(request)).context_phase_params
    other = generation_only(request, params)
    other.cache_salt = "b"
    with pytest.raises(grpc.RpcError, match="another prompt"):
        workers["fine"].generate(other)
    workers["fine"].generate(generation_only(request, params))


def test_a_leased_block_is_never_evicted_while_other_prompts_pass(workers, oracle):
    """The pool takes two of these prompts, and has tiers behind it."""
    source, late = workers["small"], fresh(250)
    params = source.generate(context_only(late)).context_phase_params
    others = [fresh(250, max_tokens=4) for _ in range(6)]
    results = concurrently(lambda request: handed_off(source, workers["plain"], request), others)
    results.append(workers["plain"].generate(generation_only(late, params)))
    assert [answer(r) for r in results] == [answer(oracle.generate(r)) for r in [*others, late]]
    assert {result.perf_metrics.transport for result in results} == {TRANSPORT}


# Tiers and events


def test_a_prefix_comes_back_from_each_tier_with_the_same_bits(workers, oracle):
    worker, request = workers["small"], fresh(256, cache_salt="a")
    worker.generate(request)
    for num_evictions, expected in ((1, (8, 0)), (3, (0, 8))):
        for _ in range(num_evictions):
            worker.generate(fresh(504))
        metrics = right(worker, request, oracle).perf_metrics
        if num_evictions == 1:  # the host tier takes 16 blocks
            assert metrics.num_blocks_from_host >= 6
        else:
            assert (metrics.num_blocks_from_host, metrics.num_blocks_from_disk) == expected
        assert metrics.num_reused_blocks == 7
    request.cache_salt = "b"
    assert right(worker, request, oracle).cached_tokens == 0
    assert worker.load.host_cache.size_bytes == 128 << 10


def test_retention_from_a_request_decides_what_outlasts_a_flood(workers):
    worker = workers["small"]
    ranges = [{"token_start": 0, "token_end": 64, "priority": 90}]
    config = {"token_range_retention_configs": ranges}
    requests = [fresh(200, kv_cache_retention_config=config), fresh(200)]
    config = {"token_range_retention_configs": [{"priority": 0}]}
    requests.append(fresh(40, kv_cache_retention_config=config))
    for request in (*requests, fresh(400), fresh(400)):
        worker.generate(request)
    in_pool, in_tiers = [], []
    for request in requests:
        request.max_tokens = 1
        metrics = worker.generate(request).perf_metrics
        in_tiers.append(metrics.num_blocks_from_host + metrics.num_blocks_from_disk)
        in_pool.append(metrics.num_reused_blocks - in_tiers[-1])
    assert (in_pool, in_tiers) == ([2, 0, 0], [4, 6, 0])
    AdminStub(worker.channel).FlushCache(FlushCacheRequest())
    assert (worker.load.blocks.cached, worker.load.disk_cache.num_blocks) == (0, 0)


def test_following_the_events_gives_what_a_snapshot_does(workers):
    worker, known, stale = workers["small"], {}, {}
    first_id = last_id = follow(known, snapshot := events_of(worker))
    assert list(snapshot[0].created.num_blocks_per_cache_level[:2]) == [16, 16]
    call = WorkerStub(worker.channel).WatchCache(
        WatchCacheRequest(after_event_ids={worker.info.id: last_id})
    )
    config, kinds = {"decode_retention_priority": 60, "decode_duration_ms": 1}, set()
    for step in range(12):
        worker.generate(fresh(100, max_tokens=40, kv_cache_retention_config=config))
        if step == 2:
            worker.generate(fresh(500, kv_cache_retention_config={"decode_retention_priority": 0}))
        time.sleep(0.002)
    worker.wait_until_clean()
    behind = events_of(worker, after=first_id)
    assert all(event.is_snapshot for event in behind)
    while last_id < behind[-1].event_id:
        events = next(call).events
        if not any(event.is_snapshot for event in events):
            assert [e.event_id for e in events] == [last_id + 1 + i for i in range(len(events))]
        kinds |= {event.WhichOneof("data") for event in events}
        last_id = follow(known, events)
    call.cancel()
    follow(stale, behind)
    assert known == stale
    assert kinds >= {"stored", "updated"}
    assert {level for level, _ in known.values()} == {0, 1, 2}


def test_evicted_blocks_are_reported_as_removed(workers):
    worker, config = workers["small"], {"token_range_retention_configs": [{"priority": 0}]}
    worker.generate(fresh(500))  # fills the pool
    last_id = events_of(worker)[-1].event_id
    worker.generate(fresh(64, max_tokens=1, kv_cache_retention_config=config))
    (stored,) = (e.stored for e in events_of(worker, last_id) if e.HasField("stored"))
    assert (list(stored.parent_hashes), stored.priority) == ([0, stored.block_hashes[0]], 0)
    last_id = events_of(worker)[-1].event_id
    worker.generate(fresh(64, max_tokens=1))
    removed = {name for e in events_of(worker, last_id) for name in e.removed.block_hashes}
    assert removed == set(stored.block_hashes)


# Generation-first


def early_pair(request, source, disagg_id=None):
    params = {"disagg_id": disagg_id or next(seeds), "disagg_info_endpoint": source.address}
    first = context_only(request)
    first.context_phase_params.MergeFrom(pb.ContextPhaseParams(**params))
    return first, generation_only(request, params)


@pytest.mark.parametrize(
    "sampling",
    [{}, {"temperature": 1, "seed": 3, "num_return_sequences": 3}, {"beam_width": 3}],
    ids=["greedy", "n", "beams"],
)
@pytest.mark.parametrize(("length", "max_tokens"), [(1, 5), (64, 2), (700, 9), (700, 1)])
def test_generation_first_gives_the_same_answer(early_router, oracle, sampling, length, max_tokens):
    request = fresh(length, max_tokens, sampling_config=sampling)
    results = early_router.results(request)
    assert list(map(answer, results)) == list(map(answer, oracle.results(request)))
    metrics = results[-1].perf_metrics
    assert metrics.transport == ("" if max_tokens == 1 else TRANSPORT)
    assert metrics.num_recomputed_prompt_tokens == 0
    early_router.wait_until_clean()


def test_generation_first_pulls_while_the_prompt_is_computed(early_router, workers):
    early_router.generate(fresh(40))
    with slowed(workers["plain"]):
        metrics = early_router.generate(fresh(2000)).perf_metrics
    assert metrics.kv_cache_transfer_start < metrics.first_token_time
    assert metrics.kv_cache_size == 2000 * TOKEN_BYTES


def test_generation_first_recomputes_nothing_for_a_request_that_ends_early(
    early_router, workers, oracle
):
    before, request = workers["fine"].load.num_recomputes, fresh(500, ignore_eos=False)
    request.end_id = oracle.generate(request).output_token_ids[0]
    assert right(early_router, request, oracle).finish_reason == pb.END_ID
    with slowed(workers["plain"]):
        assert early_router.generate(fresh(4000, allotted_time_ms=99)).finish_reason == pb.TIMED_OUT
        workers["fine"].wait_until_clean()
        call = early_router.inference.Generate(fresh(4000))
        wait_until(lambda: workers["fine"].load.num_running)
        call.cancel()
    early_router.wait_until_clean()
    time.sleep(0.5)
    assert workers["fine"].load.num_recomputes == before


@pytest.mark.parametrize("through", ["workers", "router"])
@pytest.mark.parametrize("first", ["context", "generation"])
def test_a_client_drives_generation_first_in_either_order(
    workers, early_router, oracle, through, first
):
    source, destination = workers["plain"], workers["fine"]
    request = fresh(300, sampling_config={"temperature": 1})
    context, generation = early_pair(request, source)
    request.sampling_config.seed = context.context_phase_params.disagg_id
    servers = (source, destination) if through == "workers" else (early_router,) * 2
    if first == "generation":
        call = servers[1].inference.Generate(generation)
        wait_until(lambda: destination.load.num_waiting)
    servers[0].generate(context)
    (response,) = call if first == "generation" else servers[1].inference.Generate(generation)
    assert answer(response.result) == answer(oracle.generate(request))
    assert response.result.perf_metrics.transport == TRANSPORT

    with pytest.raises(grpc.RpcError, match="disagg_id has been used already"):
        servers[0].generate(context)
    again = servers[1].generate(generation)
    assert (answer(again), again.perf_metrics.transport) == (answer(response.result), "recompute")


def test_generation_first_refuses_phases_that_do_not_belong_together(workers, early_router):
    source, destination = workers["plain"], workers["fine"]
    context, generation = early_pair(fresh(50), source)
    source.generate(context)
    for words, change in {
        "another prompt": lambda request: request.input_token_ids.append(1),
        "HOST:PORT": lambda r: r.context_phase_params.ClearField("disagg_info_endpoint"),
        "disagg_id is required": lambda r: r.context_phase_params.ClearField("disagg_id"),
        "cannot be used with disagg_id": lambda r: r.context_phase_params.first_gen_tokens.append(
            1
        ),
        "one token for each sequence": lambda r: r.sampling_config.MergeFrom(
            pb.SamplingConfig(temperature=1, num_return_sequences=2)
        ),
    }.items():
        change(wrong := pb.Request.FromString(generation.SerializeToString()))
        with pytest.raises(grpc.RpcError, match=words):
            destination.generate(wrong)
    for request in early_pair(fresh(50), workers["small"]):
        with pytest.raises(grpc.RpcError, match="not in this fleet"):
            early_router.generate(request)


def test_generation_first_leases_count_against_the_limit_even_with_one_token(workers):
    source = workers["plain"]
    requests = [early_pair(fresh(4000, max_tokens=1), source)[0] for _ in range(7)]
    results = [source.generate(request) for request in requests[:6]]
    with pytest.raises(grpc.RpcError, match="Unclaimed leases would hold over 75%"):
        source.generate(requests[6])
    for result in results:
        source.client.abort(request_id=result.context_phase_params.req_id)


# Windows


@pytest.fixture(scope="module")
def windowed(tiny_model):
    """The first has a pool that never frees for want of room, and no cache."""
    window = cache(max_attention_window=100, sink_token_length=4)
    setups = [
        cache(enable_block_reuse=False),
        [*cache(tokens_per_block=16, max_tokens=320), "max_num_tokens=48"],
        cache(tokens_per_block=64, max_tokens=512),
    ]
    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(Worker("mixed", tiny_model, *window, *s)) for s in setups]
        yield [worker.ready() for worker in workers]


@pytest.mark.parametrize("order", [1, -1], ids=["to larger blocks", "to smaller blocks"])
def test_under_a_window_long_prompts_fit_small_pools_and_little_is_pulled(windowed, oracle, order):
    cold, (source, destination) = windowed[0], windowed[1:][::order]
    for length in (60, 1000, 1023, 2500):
        request = fresh(length, max_tokens=150)
        result = handed_off(source, destination, request)
        assert answer(result) == answer(cold.generate(request)) != answer(oracle.generate(request))
        assert result.perf_metrics.transport == TRANSPORT
        assert result.perf_metrics.kv_cache_size <= (100 + 3 * 32) * TOKEN_BYTES
        # What the destination keeps must be whole, for queries other than those of the pull.
        for cut in (length + 100, length - 50, 40):
            turn = make_request([*request.input_token_ids, *result.output_token_ids][:cut], 3)
            right(destination, turn, cold)

    context, generation = early_pair(request := fresh(2000), source)
    call = destination.inference.Generate(generation)
    source.generate(context)
    assert [answer(r.result) for r in call] == [answer(cold.generate(request))]
    for worker in windowed:
        worker.wait_until_clean()


def test_workers_with_different_windows_do_not_exchange_kv(windowed, workers):
    request = fresh(50, max_tokens=1)
    with pytest.raises(grpc.RpcError, match=r"different kv_cache_config\.max_attention_window"):
        handed_off(windowed[0], workers["plain"], request)


# This one kills a worker, so it comes last.


def test_generation_first_outlives_a_context_server_that_dies_in_mid_prompt(
    all_workers, early_router, oracle
):
    source, destination, request = all_workers["plain"], all_workers["fine"], fresh(4000)
    with slowed(source):
        call = early_router.inference.Generate(request)
        wait_until(lambda: destination.load.blocks.in_use == 250)
        source.process.kill()
    (response,) = call
    assert answer(response.result) == answer(oracle.generate(request))
    assert response.result.perf_metrics.migrations == 1
    destination.wait_until_clean()
