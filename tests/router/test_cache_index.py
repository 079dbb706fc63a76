"""What the router makes of cache events, and how it chooses."""

import pytest

from splitserve.core.config.loading import load_settings
from splitserve.core.serving.request_context import RequestContext
from splitserve.core.utils.hashing import short_hashes
from splitserve.router.dispatch.dispatcher import Dispatcher
from splitserve.router.dispatch.routed_request import RoutedRequest
from splitserve.router.registry.cache_index import Prompt
from splitserve.router.registry.worker_registry import WorkerRegistry
from splitserve.v1.cache_pb2 import CacheEvent
from splitserve.v1.inference_pb2 import REQUEST_TYPE_CONTEXT_ONLY, Request
from splitserve.v1.kv_transfer_pb2 import CACHE_KIND_RECURRENT
from splitserve.v1.worker_pb2 import ExchangeResponse, Load, WorkerInfo

TOKENS = list(range(160))
HASHES = short_hashes(b"root", TOKENS, 16)


def fleet(count=2, has_states=False, **group):
    urls = [f"127.0.0.1:{port + 1}" for port in range(count)]
    settings = load_settings(flags={"mixed_servers.urls": urls})
    registry = WorkerRegistry(settings, None)
    dispatcher = Dispatcher(registry, settings)
    for worker in registry.workers:
        limits = {"max_decode_len": 999, "max_prompt_len": 999}
        worker.info = WorkerInfo(id=worker.address, cache_root_hash=b"root", **limits)
        worker.info.cache_state.groups.add(tokens_per_block=16, **group)
        if has_states:
            worker.info.cache_state.groups.add(kind=CACHE_KIND_RECURRENT, tokens_per_block=1 << 30)
        worker.info.comm_state.ranks.add().agent_state.connection_info = worker.address
        worker.cache.set_info(worker.info)
        tell(worker)
    return registry, dispatcher


def tell(worker, *events, num_running=0, room=999):
    load = Load(num_running=num_running, num_spare_sequences=room, num_spare_blocks=room)
    worker.apply_update(ExchangeResponse(load=load, cache_events=events))


def stored(indices):
    return CacheEvent(stored={"block_hashes": [HASHES[index] for index in indices]})


def choose(queue, **fields):
    routed = RoutedRequest(
        RequestContext(1), Request(input_token_ids=TOKENS, max_tokens=1, **fields)
    )
    if worker := queue.choose(routed):
        worker.release(routed.attempt_id, abort=False)
    return worker


@pytest.mark.parametrize(
    ("window", "indices", "num_blocks"),
    [
        ({}, range(7), 7),
        ({}, [0, 1, 3, 4], 2),
        ({}, range(5, 10), 0),
        ({"window": 33}, [7, 8], 9),
        ({"window": 34}, [7, 8], 0),
        ({"window": 36, "num_sink_tokens": 4}, [0, 4, 5, 7, 9], 6),
        ({"window": 36, "num_sink_tokens": 4}, [4, 5], 0),
    ],
)
def test_a_prefix_is_stored_only_with_every_block_that_is_still_seen(window, indices, num_blocks):
    worker = fleet(**window)[0].workers[0]
    tell(worker, stored(indices))
    assert worker.cache.count_stored(Prompt(Request(input_token_ids=TOKENS))) == 16 * num_blocks


def test_the_longest_prefix_wins_until_its_worker_is_busy_or_full():
    registry, dispatcher = fleet(3)
    _, near, best = registry.workers
    tell(near, stored(range(5)))
    tell(best, stored(range(10)), num_running=1)
    assert choose(dispatcher.decode_queue.placement) is best
    assert choose(dispatcher.decode_queue.placement, cache_salt="other") is registry.workers[0]
    for load in ({"num_running": 3}, {"num_running": 1, "room": 0}):
        tell(best, **load)
        assert choose(dispatcher.decode_queue.placement) is near


def test_the_index_forgets_what_is_removed_flushed_lost_or_never_came():
    registry, dispatcher = fleet(3)
    for worker in registry.workers:
        tell(worker, stored(range(4)))
    choose(dispatcher.decode_queue.placement)
    tell(registry.workers[0], CacheEvent(removed={"block_hashes": HASHES[:4]}))
    tell(registry.workers[1], CacheEvent(created={}))
    assert registry.cache_index.match(Prompt(Request(input_token_ids=TOKENS))) == [0, 0, 64]
    registry.workers[2].mark_down("it was killed")
    assert registry.cache_index.holders == {}


def test_a_context_phase_that_others_wait_for_is_not_held_back_for_room():
    registry, dispatcher = fleet()
    tell(registry.workers[1], num_running=2, room=0)
    params = {"disagg_id": 1, "disagg_info_endpoint": registry.workers[1].address}
    fields = {"request_type": REQUEST_TYPE_CONTEXT_ONLY, "context_phase_params": params}
    assert choose(dispatcher._prefill_queue.placement, **fields) is registry.workers[1]


def test_with_recurrent_layers_a_prefix_is_stored_only_up_to_a_snapshot():
    registry, dispatcher = fleet(3, has_states=True)
    prompt, (_, with_kv, with_snapshot) = Prompt(Request(input_token_ids=TOKENS)), registry.workers
    tell(with_kv, stored(range(9)))
    assert with_kv.cache.count_stored(prompt) == 0
    assert choose(dispatcher.decode_queue.placement) is with_kv  # where it will leave one
    snapshots = CacheEvent(stored={"block_hashes": [HASHES[5] ^ 1, HASHES[8] ^ 1]})
    tell(with_snapshot, stored(range(7)), snapshots)
    assert with_snapshot.cache.count_stored(prompt) == 6 * 16
    assert choose(dispatcher.decode_queue.placement) is with_snapshot
