"""`splitserve doctor --url`, and its hints for pairs of workers whose KV path is slow or broken."""

import json
from typing import Any

from .common.http_client import call_router

STAGED = "Staged through the host"
_NO_UCXX = "ucxx is not installed"

_SAME_BACKEND = "Give both workers the same cache_transceiver_config.backend, such as DEFAULT."
_ONE_SIDED = (
    "One-sided reads need RDMA, or one host where UCX_TLS is unset or includes cma and the workers "
    "may read each other's memory. Across a TCP network, UCXX is the fastest there is."
)
# Keyed by words in the reasons that workers give. The first match is the hint that gains most.
_BY_REASON = {
    "is down": "Bring the worker back. `splitserve status` shows each one's state.",
    " refused: ": "If the fleet is overloaded, try again when it is not.",
    "cluster_tls is set": (
        "That is the price of encryption. If the network is trusted, set "
        "cluster_tls.trusted_fabric to true on both workers."
    ),
    "NIXL is not installed": "On both workers: pip install nixl-cu12==1.5.1 nixl-cu13==1.5.1",
    _NO_UCXX: (
        "On both workers: pip install 'splitserve[ucxx]', or 'splitserve[ucxx-cu13]' beside a "
        "torch for CUDA 13."
    ),
    "UCX cannot reach": (
        "Let the two open TCP connections to each other, both ways. UCX_TCP_PORT_RANGE chooses "
        "the ports, and UCX_NET_DEVICES the interface."
    ),
    "UCX cannot listen": "Set UCX_NET_DEVICES to the interface that leads to the other worker.",
    "ucxx failed": "Unset UCX_TLS and UCX_NET_DEVICES, or let them allow tcp between the two.",
    "backend is": _SAME_BACKEND,
    "backend excludes": _SAME_BACKEND,
    "kv_transfer_timeout_ms": (
        "Check the network between the two and the reader's load, or raise "
        "cache_transceiver_config.kv_transfer_timeout_ms."
    ),
    "no one-sided path": _ONE_SIDED,
    "UCX cannot connect": _ONE_SIDED,
}


def run_fleet_doctor(url: str) -> bool:
    """Returns whether every pair can pull."""
    with call_router(url, "/admin/check_pulls", {}) as response:
        report = json.load(response)
    pairs = report["pairs"]
    names = [f"{_name(pair['owner'])} -> {_name(pair['reader'])}" for pair in pairs]
    width, given = max(map(len, names), default=0), set[str]()
    for name, pair in zip(names, pairs, strict=True):
        if pair["problem"]:
            print(f"{name:<{width}}  FAILED  {pair['problem']}")
            hint = hint_for_failure(pair["problem"])
        else:
            print(f"{name:<{width}}  {pair['transport']:<6}  {_speed(pair)}")
            reason = pair["reason"]
            hint = reason and f"Not one-sided, because {reason}. {_look_up(reason) or _ONE_SIDED}"
            if staging := pair["host_staging"]:
                hint = hint_for_staging(staging["cause"], staging["mend"], reason or "")
        if hint:
            print(f"  -> {'As above.' if hint in given else hint}")
            given.add(hint)
    if not pairs:
        print("No two workers of this fleet can hand a request from one to the other.")
    return report["ok"]


def _name(worker: dict[str, Any]) -> str:
    return worker["id"] or worker["address"]


def _speed(pair: dict[str, Any]) -> str:
    size_bytes, duration_s = pair["size_bytes"], pair["duration_s"]
    if not size_bytes or duration_s <= 0:
        return "not measured, since the reader had the KV already"
    return f"{size_bytes / 1e6:.1f} MB at {size_bytes / duration_s / 1e9:.2f} GB/s"


def hint_for_staging(cause: str, hint: str, reason: str = "") -> str:
    """Explains host staging. `reason` is why the transport is not a faster one."""
    meanwhile = f" Until then, UCXX is faster. {_BY_REASON[_NO_UCXX]}" * (_NO_UCXX in reason)
    return f"{STAGED}, because {cause}. {hint}{meanwhile}"


def hint_for_failure(problem: str) -> str:
    if "no one-sided path" in problem and _look_up(problem) == _ONE_SIDED:
        return "Set cache_transceiver_config.backend to DEFAULT, which also crosses TCP networks."
    return _look_up(problem) or (
        "Check that the reader can reach the owner at its --advertise-host and port, and that both "
        "have the same cluster key and cluster_tls. Their logs say more."
    )


def _look_up(text: str) -> str:
    return next((hint for words, hint in _BY_REASON.items() if words in text), "")
