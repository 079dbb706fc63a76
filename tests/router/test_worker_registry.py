"""Which workers a router lets in, and what it takes from those that it does not."""

import asyncio

import pytest

from splitserve.core.config.loading import load_settings
from splitserve.router.registry.connection import WorkerDown, heartbeat_ms
from splitserve.router.registry.served_model import ServedModel
from splitserve.router.registry.worker_registry import WorkerRegistry
from splitserve.v1.inference_pb2 import Request
from splitserve.v1.worker_pb2 import WorkerInfo

URLS = ["127.0.0.1:1", "127.0.0.1:2"]


def info_of(kv_dtype, version):
    weights = {"weights_digest": bytes([version])}
    state = weights | {"config_digest": b"config", "groups": [{"dtype": kv_dtype}]}
    state["is_updated"] = True
    weights["number"] = version
    return WorkerInfo(
        id=f"mixed-{version}",
        cache_state=state,
        checkpoint_digest=b"checkpoint",
        weights_version=weights,
        fleet_state={"weights": weights},
    )


def test_a_refused_worker_with_later_weights_does_not_outdate_the_fleet():
    flags = {"mixed_servers.urls": URLS, "store_fleet_state": False}
    registry = WorkerRegistry(load_settings(flags=flags), None)
    ours, stray = registry.workers
    ours.info = info_of("bfloat16", 1)
    registry._validator.model = ServedModel("model", None, ours.info, 0)
    registry.is_in_service = True
    with pytest.raises(WorkerDown, match="different dtypes"):
        asyncio.run(registry._admit(stray, info_of("int8", 2), None))
    assert not ours.is_outdated

    asyncio.run(registry._admit(stray, info_of("bfloat16", 2), None))
    assert ours.is_outdated


@pytest.mark.parametrize("sizes", [(16, 4), (4, 16), (4,)])
def test_a_request_counts_as_its_blocks_in_the_group_where_it_needs_most(sizes):
    registry = WorkerRegistry(load_settings(flags={"mixed_servers.urls": URLS}), None)
    worker = registry.workers[0]
    worker.info = WorkerInfo(cache_state={"groups": [{"tokens_per_block": n} for n in sizes]})
    assert worker.blocks_for(Request(input_token_ids=range(40))) == 11


@pytest.mark.parametrize(
    ("num_workers", "timeout_s", "expected"),
    [(2, 5, 250), (127, 5, 250), (128, 5, 500), (256, 5, 1000), (9999, 60, 1000), (256, 1, 250)],
)
def test_only_a_large_fleet_has_fewer_heartbeats(num_workers, timeout_s, expected):
    assert heartbeat_ms(num_workers, timeout_s) == expected
