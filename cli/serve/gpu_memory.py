"""Checks that the workers' weights fit this machine's GPUs, before a command starts them."""

from ...cluster import gpu_fit
from ...cluster.local import Placement
from ...core.config.settings import Role, Settings, WorkerSettings
from ...core.utils.gpus import describe_gpus


def place_fleet(settings: Settings) -> list[Placement]:
    return gpu_fit.place_fleet(settings, describe_gpus(), weigh)


def check_gpu_memory(settings: Settings, counts: dict[Role, int], hint: str) -> list[Placement]:
    return gpu_fit.check_gpu_memory(settings, counts, describe_gpus(), weigh, hint)


def weigh(worker: WorkerSettings) -> list[int]:
    """Returns the bytes of weights on each rank. It downloads the model if it must."""
    # Only a machine with GPUs needs this.
    from ...models.config.weight_sizes import weight_bytes_by_rank
    from .worker import checkpoint_for

    return weight_bytes_by_rank(checkpoint_for(worker), worker)
