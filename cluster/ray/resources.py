"""What each server reserves of a cluster, as the bundles of its placement group. Needs no Ray."""

import itertools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ...core.config.settings import (
    DEFAULT_GRPC_PORT,
    Role,
    RouterSettings,
    Settings,
    WorkerSettings,
)
from ...core.utils.errors import SetupError

Resources = dict[str, float]
"""Amounts by Ray's names, of one node or one bundle."""


class WorkerSpec(NamedTuple):
    """The settings and resources that every worker of a fleet has."""

    settings: WorkerSettings
    bundles: list[Resources]
    """The placement group's bundles, one for each host."""

    def with_settings(self, **values: object) -> "WorkerSpec":
        return self._replace(settings=self.settings.model_copy(update=values))


def worker_specs(
    settings: Settings, counts: dict[Role, int], nodes: Sequence[Resources]
) -> dict[Role, WorkerSpec]:
    """Unless the user chose, CPU workers take half of the CPUs.

    That leaves capacity for more workers, and for those of a node that is lost.
    """
    workers, has_gpus = settings.workers, any(node.get("GPU") for node in nodes)
    if any(worker.pinned_cores for worker in workers.values()):
        raise SetupError("Ray does not say which cores a worker has. Remove pinned_cores.")
    cpus = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1] or [0]
    num_ranks = sum(count * workers[role].layout.num_ranks for role, count in counts.items())
    widest = max(workers[role].num_local_ranks for role, count in counts.items() if count)
    cpus_per_rank = max(1, min(sum(cpus) // num_ranks, min(cpus) // widest) // 2)
    return {role: _worker_spec(worker, has_gpus, cpus_per_rank) for role, worker in workers.items()}


def _worker_spec(worker: WorkerSettings, has_gpus: bool, cpus_per_rank: int) -> WorkerSpec:
    num_ranks, per_host = worker.layout.num_ranks, worker.num_local_ranks
    needs_gpu = worker.device == "cuda" or worker.kernels == "triton"
    takes_gpus = needs_gpu or (has_gpus and worker.may_use_gpu)
    num_threads = worker.num_threads or per_host * (1 if takes_gpus else cpus_per_rank)
    own: dict[str, object] = {"num_threads": num_threads}
    bundles: list[Resources] = [{"CPU": num_threads} for _ in range(0, num_ranks, per_host)]
    if takes_gpus:
        for index, bundle in enumerate(bundles):
            num_local = min(per_host, num_ranks - index * per_host)
            bundle["GPU"] = worker.gpu_memory_share if num_local == 1 else num_local
    else:
        own["device"] = "cpu"  # even on a node with GPUs that joins later
    return WorkerSpec(worker.model_copy(update=own), bundles)


def on_node(worker: WorkerSettings, node: Resources) -> WorkerSettings:
    """Gives a worker the same share of KV memory as of the node's CPUs, unless the user chose."""
    cache, num_threads = worker.kv_cache_config, worker.num_threads or 1
    share = num_threads / max(num_threads, node.get("CPU", 0))
    cache = cache.with_defaults(cpu_memory_fraction=cache.cpu_memory_fraction * share)
    return worker.model_copy(update={"kv_cache_config": cache})


def router_ports(router: RouterSettings, index: int) -> tuple[int, int]:
    """A router's HTTP and gRPC ports. They count up, since routers may share a node. 0 stays 0."""
    grpc_port = DEFAULT_GRPC_PORT if router.grpc_port is None else router.grpc_port
    taken: set[int] = set()

    def take(first: int) -> int:
        taken.add(port := first and next(p for p in itertools.count(first) if p not in taken))
        return port

    return [(take(router.port), take(grpc_port)) for _ in range(index + 1)][-1]


def describe_shortage(
    unplaced: Iterable[tuple[str, Sequence[Resources]]], nodes: Sequence[Resources], free: Resources
) -> str:
    """`unplaced` has each server's kind and bundles."""
    kinds = Counter((kind, _describe_bundles(bundles)) for kind, bundles in unplaced)
    wanted = [f"{_count(count, kind)} ({needs})" for (kind, needs), count in kinds.items()]
    sizes = Counter(_describe(node) for node in nodes)
    have = [f"{_count(count, 'node')} with {size}" for size, count in sizes.items()]
    return (
        f"{' and '.join(wanted)}. The cluster has {', '.join(have)}. With the rest placed, it has "
        f"{_describe(free)} free"
    )


def _describe_bundles(bundles: Sequence[Resources]) -> str:
    where = "one node" if len(bundles) == 1 else f"each of {len(bundles)} nodes"
    return f"{_describe(bundles[0])} on {where}"


def _describe(resources: Resources) -> str:
    parts = [_count(resources[name], name) for name in ("CPU", "GPU") if resources.get(name)]
    return " and ".join(parts) or "no CPUs"


def _count(number: float, thing: str) -> str:
    return f"{number:g} {thing}{'s' * (number != 1)}"
