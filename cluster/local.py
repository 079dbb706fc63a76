"""A whole fleet on this machine: how many workers, and each one's share of it."""

import itertools
import os
from typing import NamedTuple

from ..core.config.settings import ROLES, Role, Settings, WorkerSettings
from ..core.config.transports import TRANSPORTS_OF, check_encryption
from ..core.utils import gpus, machine
from ..core.utils.errors import SetupError

_NEIGHBOURS_VARIABLE = "SPLITSERVE_NUM_NEIGHBOURS"


def count_workers(settings: Settings) -> dict[Role, int]:
    """One context server and one generation server, unless only mixed ones are asked for."""
    asked: dict[Role, int | None] = {
        role: (len(fleet.urls) or None) if fleet.num_instances is None else fleet.num_instances
        for role, fleet in settings.fleets.items()
    }
    is_mixed_only = bool(asked["mixed"]) and not asked["context"] and not asked["generation"]
    default_roles = () if is_mixed_only else ("context", "generation")
    return {role: int(role in default_roles) if n is None else n for role, n in asked.items()}


def check_transports(settings: Settings, counts: dict[Role, int]) -> None:
    """Refuse fleets that could never pull from one another, or only in the clear."""
    for role in filter(counts.get, counts):
        check_encryption(settings.workers[role])
    source = settings.workers["context"].cache_transceiver_config.backend
    destination = settings.workers["generation"].cache_transceiver_config.backend
    in_common = set(TRANSPORTS_OF[source]) & set(TRANSPORTS_OF[destination])
    if counts["context"] and counts["generation"] and not in_common:
        raise SetupError(
            f"cache_transceiver_config.backend is {source} for the context servers and "
            f"{destination} for the generation servers, so no KV could move. Give both the same."
        )


class Placement(NamedTuple):
    role: Role
    settings: WorkerSettings
    environment: dict[str, str]


def share_out(settings: Settings, counts: dict[Role, int], gpu_names: list[str]) -> list[Placement]:
    """Divides the cores, the memory and the GPUs among the workers, unless the user chose."""
    roles: list[Role] = [role for role in ROLES for _ in range(counts[role])]
    sizes = [settings.workers[role].layout.num_ranks for role in roles]
    num_cores, num_spare = divmod(machine.num_cores(), sum(sizes))
    cores_by_rank = (num_cores + (rank < num_spare) for rank in itertools.count())
    workers, environment = [], {_NEIGHBOURS_VARIABLE: str(len(roles) - 1)}
    for index, role in enumerate(roles):
        worker, cache = settings.workers[role], settings.workers[role].kv_cache_config
        cache = cache.with_defaults(cpu_memory_fraction=cache.cpu_memory_fraction / len(roles))
        num_threads = max(1, sum(itertools.islice(cores_by_rank, sizes[index])))
        worker = worker.with_defaults(num_threads=len(worker.pinned_cores) or num_threads)
        own: dict[str, object] = {"kv_cache_config": cache}
        if port := worker.metrics_port:  # workers that were given the same one count up from it
            earlier = [settings.workers[each].metrics_port for each in roles[:index]]
            own["metrics_port"] = port + earlier.count(port)
        workers.append(Placement(role, worker.model_copy(update=own), environment))
    return _share_gpus(workers, gpu_names) if gpu_names else _pin(workers, machine.own_cores())


def count_neighbours() -> int:
    """In a worker: how many others `share_out` has put on its machine."""
    return int(os.environ.get(_NEIGHBOURS_VARIABLE, "0"))


def _pin(workers: list[Placement], cores: list[int]) -> list[Placement]:
    """Pins threads only if there is one for each core. With fewer, the system finds idle cores."""
    counts = [worker.settings.num_threads or 0 for worker in workers]
    is_crowded = sum(worker.settings.layout.num_ranks for worker in workers) > len(cores)
    if sum(counts) != len(cores) or is_crowded or any(w.settings.pinned_cores for w in workers):
        return workers
    spare = iter(cores)
    shares = [tuple(itertools.islice(spare, count)) for count in counts]
    return [
        worker._replace(settings=worker.settings.with_defaults(pinned_cores=share))
        for worker, share in zip(workers, shares, strict=True)
    ]


def _share_gpus(workers: list[Placement], names: list[str]) -> list[Placement]:
    """Assigns a GPU to each rank, round-robin. A worker's ranks use the first GPUs that it sees."""
    turns, owned = itertools.cycle(range(len(names))), {}
    for index, (_, settings, _) in enumerate(workers):
        if settings.may_use_gpu:
            owned[index] = list(itertools.islice(turns, settings.layout.num_ranks))
    shares = [
        _share_of_card([workers[index].settings for index, own in owned.items() if card in own])
        for card in range(len(names))
    ]
    placed = list(workers)
    for index, own in owned.items():
        role, settings, environment = workers[index]
        settings = settings.with_defaults(gpu_memory_share=min(shares[card] for card in own))
        placed[index] = Placement(role, settings, environment | gpus.env_starting_at(names, own[0]))
    return placed


def _share_of_card(sharers: list[WorkerSettings]) -> float:
    """A worker's share of a GPU: an equal one, or less if the user gave others more."""
    given = [t.gpu_memory_share for t in sharers if "gpu_memory_share" in t.model_fields_set]
    equal, rest = 1 / max(1, len(sharers)), (1 - sum(given)) / max(1, len(sharers) - len(given))
    return min(equal, rest) if rest > 0 else equal
