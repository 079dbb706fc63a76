"""Which of a worker's ranks share a host, and what each gets of it. No torch."""

import socket

from ..core.config.parallel import Split
from ..core.config.settings import WorkerSettings
from ..core.utils import machine
from ..core.utils.errors import SetupError
from ..core.utils.network import is_loopback, join_address, listen, split_address

_LOOPBACK = "127.0.0.1"


def ranks_on_host(settings: WorkerSettings, rank: int) -> range:
    """The ranks on the same host as this one, itself included. The first starts the others."""
    num_ranks, count = settings.layout.num_ranks, settings.num_local_ranks
    first = rank - rank % count
    return range(first, min(first + count, num_ranks))


def spans_hosts(settings: WorkerSettings) -> bool:
    return settings.num_local_ranks < settings.layout.num_ranks


def check_rank_flags(
    settings: WorkerSettings, rank: int, leader: str | None, is_started_by_hand: bool
) -> None:
    """Check `--rank` and `--leader` against the settings."""
    num_ranks = settings.layout.num_ranks
    if rank >= num_ranks:
        raise SetupError(
            f"--rank is {rank}, but tensor_parallel_size times pipeline_parallel_size is "
            f"{num_ranks}."
        )
    if is_started_by_hand and rank != ranks_on_host(settings, rank).start:
        firsts = list(range(0, num_ranks, settings.num_local_ranks))
        raise SetupError(
            f"--rank is {rank}, but by ranks_per_host the hosts' first ranks are {firsts}. Each "
            "starts the others on its host."
        )
    if leader is None and (rank or spans_hosts(settings)):
        raise SetupError("A worker that spans hosts needs --leader HOST:PORT, the same on each.")
    if leader is not None:
        try:
            split_address(leader)
        except ValueError as error:
            raise SetupError(f"--leader: {error}.") from None
        if not rank and not spans_hosts(settings):
            raise SetupError("--leader is for a worker that spans hosts. Set ranks_per_host too.")
    cache = settings.kv_cache_config
    if num_ranks > 1 and (cache.host_cache_size or cache.disk_cache_dir):
        name = "host_cache_size" if cache.host_cache_size else "disk_cache_dir"
        raise SetupError(f"kv_cache_config.{name} cannot be used on a worker with several ranks.")


def open_rendezvous(
    settings: WorkerSettings, host: str, leader: str | None
) -> tuple[socket.socket, str]:
    """Where rank 0 waits for the others, and the address. On one host, that is loopback."""
    if leader is None:
        listener = listen(_LOOPBACK, 0, "--leader")
        return listener, join_address(_LOOPBACK, listener.getsockname()[1])
    if is_loopback(host) and not is_loopback(split_address(leader)[0]):
        raise SetupError(f"Other hosts cannot reach a rank 0 on {host}. Set --host.")
    return listen(host, split_address(leader)[1], "--leader"), leader


def settings_for_rank(settings: WorkerSettings, rank: int) -> WorkerSettings:
    """The settings count threads, cores and memory for all of the worker's ranks on a host."""
    local, cache, cores = ranks_on_host(settings, rank), settings.kv_cache_config, ()
    if len(local) == 1:
        return settings
    share, pinned = Split(rank - local.start, len(local)), settings.pinned_cores
    if len(pinned) >= len(local):
        cores = tuple(pinned[index] for index in share.of(len(pinned)))
    num_threads = len(share.of(len(pinned) or settings.num_threads or machine.num_cores()))
    fraction = {"cpu_memory_fraction": cache.cpu_memory_fraction / len(local)}
    own = {"num_threads": num_threads, "pinned_cores": cores}
    return settings.model_copy(update=own | {"kv_cache_config": cache.model_copy(update=fraction)})
