"""A whole fleet on this machine: how many workers, and each one's share of it."""

from ..core import machine
from ..core.errors import SetupError
from ..core.settings import ROLES, Role, Settings, WorkerSettings
from .process import WorkerProcess


def count_workers(settings: Settings) -> dict[Role, int]:
    """One context server and one generation server, unless only mixed ones are asked for."""
    asked: dict[Role, int | None] = {}
    for role, fleet in settings.fleets.items():
        asked[role] = (
            (len(fleet.urls) or None) if fleet.num_instances is None else fleet.num_instances
        )
    is_mixed_only = bool(asked["mixed"]) and not asked["context"] and not asked["generation"]
    defaults = {"context": int(not is_mixed_only), "generation": int(not is_mixed_only), "mixed": 0}
    return {role: defaults[role] if count is None else count for role, count in asked.items()}


def check_transports(settings: Settings, counts: dict[Role, int]) -> None:
    """Refuse fleets that could never pull from one another."""
    owner, reader = (
        settings.workers[role].cache_transceiver_config.backend
        for role in ("context", "generation")
    )
    pair = {owner, reader}
    if counts["context"] and counts["generation"] and "GRPC" in pair and pair & {"NIXL", "UCX"}:
        raise SetupError(
            f"cache_transceiver_config.backend is {owner} for the context servers and {reader} for "
            "the generation servers, so no KV could move. Give both the same."
        )


def share_out(settings: Settings, counts: dict[Role, int]) -> list[tuple[Role, WorkerSettings]]:
    """Settings for each worker, with the cores and memory divided unless the user chose."""
    roles: list[Role] = [role for role in ROLES for _ in range(counts[role])]
    num_cores, num_spare = divmod(machine.num_cores(), len(roles))
    workers: list[tuple[Role, WorkerSettings]] = []
    for index, role in enumerate(roles):
        worker, cache = settings.workers[role], settings.workers[role].kv_cache_config
        if "cpu_memory_fraction" not in cache.model_fields_set:
            fraction = cache.cpu_memory_fraction / len(roles)
            cache = cache.model_copy(update={"cpu_memory_fraction": fraction})
        num_threads = worker.num_threads or max(1, num_cores + (index < num_spare))
        update = {"num_threads": num_threads, "kv_cache_config": cache}
        workers.append((role, worker.model_copy(update=update)))
    return workers


def with_addresses(settings: Settings, processes: list[WorkerProcess]) -> Settings:
    """The settings for a router in front of these processes."""
    fleets = {
        role: fleet.model_copy(
            update={"urls": tuple(p.address for p in processes if p.role == role)}
        )
        for role, fleet in settings.fleets.items()
    }
    return settings.model_copy(update={"fleets": fleets})
