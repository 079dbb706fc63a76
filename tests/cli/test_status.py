"""What `status` says of a worker's report."""

import contextlib
import io
import json
from types import SimpleNamespace

from splitserve.cli import status
from splitserve.router.http.admin.cluster_info import describe_cluster
from splitserve.router.registry.cache_index import CacheIndex, CacheView
from splitserve.router.registry.remote_worker import RemoteWorker
from splitserve.v1.kv_transfer_pb2 import KvPath
from splitserve.v1.worker_pb2 import Load, TierLoad


def test_status_names_a_tiers_problem_but_no_path_to_a_worker_that_has_gone(monkeypatch, capsys):
    worker = RemoteWorker("mixed", "host:1", CacheView(CacheIndex()), listener=None)
    worker.info.id, worker.state, worker.problem = "mixed-1", "ready", ""
    worker.load = Load(
        host_cache=TierLoad(num_blocks=2, size_bytes=64, num_hits=1),
        disk_cache=TierLoad(problem="the disk is full"),
        kv_paths=[KvPath(owner="gone", transport="grpc", reason="it was far away")],
    )
    registry = SimpleNamespace(workers=[worker], listing_problems=lambda: ["x does not resolve."])
    balancing = SimpleNamespace(is_in_charge=False)
    router = SimpleNamespace(registry=registry, balancing=balancing, is_ready=True, num_queued=0)
    info = describe_cluster(router)
    (described,) = info["current_workers"]["mixed_servers"]
    host_cache = {"num_blocks": 2, "size_bytes": 64, "num_hits": 1, "problem": None}
    assert described["host_cache"] == host_cache

    reply = contextlib.nullcontext(io.StringIO(json.dumps(info)))
    monkeypatch.setattr(status, "call_router", lambda url, route: reply)
    assert status.show_status("unused")
    assert capsys.readouterr().out.splitlines()[2:] == [
        "x does not resolve.",
        "The disk cache of mixed-1 has a problem: the disk is full.",
        "The fleet is ready.",
    ]
