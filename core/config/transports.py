"""Which transports each `cache_transceiver_config.backend` allows, the fastest first."""

from collections.abc import Iterable

from ..utils.errors import SetupError
from .engine import TransferBackend
from .settings import WorkerSettings

TRANSPORTS_OF: dict[TransferBackend, tuple[str, ...]] = {
    "DEFAULT": ("nixl", "ucxx", "grpc"),
    "UCX": ("nixl", "ucxx"),
    "NIXL": ("nixl",),
    "UCXX": ("ucxx",),
    "GRPC": ("grpc",),
}

NOT_ENCRYPTED = "cluster_tls is set without trusted_fabric, and UCX is not encrypted"
TRUST_THE_FABRIC = (
    "If the network between the workers is trusted, set cluster_tls.trusted_fabric to true."
)


def check_encryption(settings: WorkerSettings) -> None:
    """Refuse settings that would send data unencrypted although `cluster_tls` is set."""
    tls, backend = settings.cluster_tls, settings.cache_transceiver_config.backend
    if tls.ca_file is None or tls.trusted_fabric:
        return
    if "grpc" not in TRANSPORTS_OF[backend]:
        raise SetupError(
            f"cache_transceiver_config.backend is {backend}, whose KV cluster_tls cannot encrypt. "
            f"DEFAULT and GRPC are encrypted. {TRUST_THE_FABRIC}"
        )
    if settings.num_local_ranks < settings.layout.num_ranks:
        raise SetupError(
            "With ranks_per_host, ranks send tokens and tensors between hosts, which cluster_tls "
            f"cannot encrypt. {TRUST_THE_FABRIC}"
        )


def slowest(transports: Iterable[str]) -> str:
    return max(transports, key=TRANSPORTS_OF["DEFAULT"].index)
