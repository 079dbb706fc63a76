"""`/cluster_info`."""

from collections.abc import Sequence

from splitserve.v1.kv_transfer_pb2 import CacheState, KvPath, Obstacle
from splitserve.v1.worker_pb2 import BlockCounts, TierLoad

from ....core.config.settings import ROLES
from ....core.tenancy.tenants import is_visible
from ...frontend.router import Router
from ...registry.remote_worker import RemoteWorker
from ..common.parsing import Json
from .common import describe_fields


def describe_cluster(router: Router) -> Json:
    workers = router.registry.workers
    fleets = {
        f"{role}_servers": [_describe(worker) for worker in workers if worker.role == role]
        for role in ROLES
    }
    return {
        "is_ready": router.is_ready,
        "problem": None if router.is_ready else router.why_not_ready(),
        "num_queued": router.num_queued,
        "listing_problems": router.registry.listing_problems(),
        "is_balancer": router.balancing.is_in_charge,
        "current_workers": fleets,
        "host_staging": _staged_pairs(workers),
    }


def describe_obstacle(obstacle: Obstacle) -> Json | None:
    return {"cause": obstacle.cause, "mend": obstacle.mend} if obstacle.cause else None


def _staged_pairs(workers: Sequence[RemoteWorker]) -> list[Json]:
    """One entry for all the pairs that share a cause. Workers that have gone do not count."""
    present = {worker.info.id: worker for worker in workers if worker.state != "down"}
    pairs: dict[tuple[str, str], list[Json]] = {}
    for reader, worker in present.items():
        for path in worker.load.kv_paths:
            if path.HasField("host_staging") and path.owner in present:
                why = path.host_staging.cause, path.host_staging.mend
                pairs.setdefault(why, []).append({"owner": path.owner, "reader": reader})
    return [{"cause": cause, "mend": mend, "pairs": own} for (cause, mend), own in pairs.items()]


def _describe(worker: RemoteWorker) -> Json:
    info, load = worker.info, worker.load
    return {
        "id": info.id or None,
        "address": worker.address,
        "url": worker.url,
        "listed_role": worker.listed_role,
        "is_lent": worker.is_lent,
        "metrics_url": info.metrics_url or None,
        "pid": info.pid or None,
        "rank_pids": info.rank_pids[:],
        "layout": _describe_layout(info.cache_state) if info.id else None,
        "state": worker.state,
        "problem": worker.problem or None,
        "kernels": info.kernels or None,
        "weights_version": info.weights_version.number,
        "weights_digest": info.cache_state.weights_digest.hex() or None,
        "adapters": [
            entry.name or entry.task_id
            for entry in info.adapter_entries
            if entry.digest in worker.adapter_digests and (entry.name or is_visible(entry.tenant))
        ],
        "num_running": load.num_running,
        "num_waiting": load.num_waiting,
        "blocks": _describe_pool(load.blocks),
        "states": _describe_pool(load.states) if load.HasField("states") else None,
        "num_computed_prompt_tokens": load.num_computed_prompt_tokens,
        "num_encoded": load.num_encoded,
        "num_recomputes": load.num_recomputes,
        "kv_paths": [_describe_path(path) for path in load.kv_paths],
        "host_cache": _describe_tier(load.host_cache) if load.HasField("host_cache") else None,
        "disk_cache": _describe_tier(load.disk_cache) if load.HasField("disk_cache") else None,
    }


def _describe_layout(state: CacheState) -> Json:
    return {
        "tensor_parallel_size": state.tensor_parallel_size,
        "pipeline_parallel_size": state.pipeline_parallel_size,
        "pp_partition": state.layers_per_stage[:],
        "enable_attention_dp": state.attention_dp_size > 1,
    }


def _describe_pool(counts: BlockCounts) -> Json:
    return describe_fields(counts, "total", "free", "cached", "in_use", "leased")


def _describe_path(path: KvPath) -> Json:
    names = ("owner", "address", "transport", "reason", "num_failed_pulls", "last_failure")
    return describe_fields(path, *names) | {"host_staging": describe_obstacle(path.host_staging)}


def _describe_tier(tier: TierLoad) -> Json:
    return describe_fields(tier, "num_blocks", "size_bytes", "num_hits", "problem")
