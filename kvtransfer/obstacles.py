"""Why KV between two GPUs is staged through host memory, and a hint for each cause.

They are worded only here. The log, `status`, `doctor`, the page and the metrics pass them on.
"""

import contextlib
import os
import re
import socket
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from splitserve.v1.kv_transfer_pb2 import GpuState, Obstacle

from ..core.config.transports import NOT_ENCRYPTED, TRUST_THE_FABRIC
from .backends import cuda_builds
from .layout.staging import BlockForm

SOURCE_SIDE = "on the owner's side"

_MAX_TEXT = 600  # it travels with every step's load
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")  # which a host's containers share
_RDMA_DEVICES = Path("/dev/infiniband")
_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
# The names that UCX_TLS may give a transport, its own first.
_CUDA_COPY, _CUDA_IPC = ("cuda_copy", "cuda"), ("cuda_ipc", "cuda")
_RDMA = (
    ("rc_verbs", "rc_v", "rc", "ib"),
    ("rc_mlx5", "rc_x", "rc", "ib"),
    ("dc_mlx5", "dc_x", "dc", "ib"),
)
_UNSET_TLS = "Unset UCX_TLS, or let it allow {}."
_ON_ONE_HOST = (
    "On one host, each worker must see the other's GPU, and the two cards need peer access "
    "(`nvidia-smi topo -p2p r`). Containers must share the host's IPC and process namespaces. "
    "GPUDirect RDMA needs none of that."
)
_ACROSS_HOSTS = (
    "Across hosts, both need an active RDMA port (`ibv_devinfo`) that UCX_NET_DEVICES does not "
    "hide, and GPUDirect RDMA: DMA-BUF, or the nvidia-peermem module."
)


def excluded_by(setting: str) -> Obstacle:
    if setting == NOT_ENCRYPTED:
        return Obstacle(cause=setting, mend=TRUST_THE_FABRIC)
    return Obstacle(cause=setting, mend="Set cache_transceiver_config.backend to DEFAULT.")


def wrong_build() -> Obstacle | None:
    if not (mismatch := cuda_builds.nixl_mismatch()):
        return None
    return Obstacle(cause=mismatch, mend=f"Run `{cuda_builds.how_to_install_nixl()}`.")


def explain_failed_start(problem: str) -> Obstacle:
    """Why NIXL failed to start on a GPU. Its own error is the same whatever the cause."""
    if cuda_builds.installed_nixl_major() is None:
        advice = cuda_builds.how_to_install_nixl()
        return Obstacle(cause="NIXL is not installed", mend=f"Run `{advice}`.")
    if not _allows(_CUDA_COPY):
        found = [_leaves_out("cuda_copy", "cuda_copy and cuda_ipc")]
    else:
        found = [each for each in (wrong_build(), *_of_allocator()) if each is not None]
    if not found:
        hint = (
            "Start the worker with UCX_LOG_LEVEL=debug, and UCX's lines in its log say why. With "
            "RDMA, `ulimit -l` must be unlimited."
        )
        found = [Obstacle(cause=problem, mend=hint)]
    whole = _join(found)
    return Obstacle(cause=f"NIXL cannot register GPU memory: {whole.cause}", mend=whole.mend)


def describe_gpu(no_nixl: Obstacle | None) -> GpuState:
    """What may keep NIXL from this process. It is reported only once a pair has had to stage."""
    host_id = socket.gethostname()
    with contextlib.suppress(OSError):
        host_id = _BOOT_ID.read_text().strip()
    return GpuState(
        host_id=host_id,
        no_nixl=no_nixl,
        to_exporting=_of_allocator(),
        on_one_host=_on_one_host(),
        across_hosts=_across_hosts(),
    )


def explain_staging(
    ours: GpuState, theirs: GpuState, forms: Sequence[tuple[BlockForm, BlockForm]], reason: str
) -> Obstacle:
    """`forms` has each group's pair, ours first. `reason` is why NIXL is not used, if so."""
    found = list(_of_forms(forms))
    without_nixl = [[side.no_nixl] * side.HasField("no_nixl") for side in (ours, theirs)]
    is_one_host = ours.host_id == theirs.host_id
    if any(without_nixl):
        found += _by_side(*without_nixl)
    elif reason and is_one_host:
        found += _by_side(ours.on_one_host, [*theirs.on_one_host, *theirs.to_exporting])
    elif reason:
        found += _by_side(ours.across_hosts, theirs.across_hosts)
    if found:  # with other forms the probe was of a read into staging, so it proves no more
        return _join(found)
    if reason.startswith((f"{SOURCE_SIDE}, NIXL", f"{SOURCE_SIDE}, cache_transceiver_config")):
        hint = "One of the owner's other ranks has no NIXL. Run `splitserve doctor` on its host."
    else:
        hint = _ON_ONE_HOST if is_one_host else _ACROSS_HOSTS
    return _join([Obstacle(cause=reason, mend=hint)])


def _of_forms(forms: Iterable[tuple[BlockForm, BlockForm]]) -> Iterator[Obstacle]:
    for ours, theirs in forms:
        if ours.tokens_per_block != theirs.tokens_per_block:
            yield Obstacle(
                cause=f"the owner's blocks have {theirs.tokens_per_block} tokens and the reader's "
                f"{ours.tokens_per_block}",
                mend="Give both workers the same kv_cache_config.tokens_per_block.",
            )
        if ours.layout != theirs.layout:
            yield Obstacle(
                cause="their kernels order a block's elements differently",
                mend="Give both workers the same kernels.",
            )


def _of_allocator() -> Iterator[Obstacle]:
    """Without a multi-node NVLink fabric, UCX can export only what cudaMalloc gave."""
    options = r"expandable_segments\s*:\s*True|backend\s*:\s*cudaMallocAsync"
    for variable in _ALLOCATOR_VARIABLES:
        for option in re.findall(options, os.environ.get(variable, "")):
            yield Obstacle(
                cause=f"{variable} has {option}, whose memory UCX cannot share",
                mend=f"Take {option} out of {variable}.",
            )


def _on_one_host() -> Iterator[Obstacle]:
    if not _allows(_CUDA_IPC):
        yield _leaves_out("cuda_ipc", "cuda_copy and cuda_ipc")
    variable = "UCX_CUDA_IPC_ENABLE_GET_ZCOPY"
    if (value := os.environ.get(variable, "on")).lower() not in ("on", "y", "yes", "1"):
        yield Obstacle(cause=f"{variable} is {value}", mend=f"Unset {variable}.")


def _across_hosts() -> Iterator[Obstacle]:
    if not any(_RDMA_DEVICES.glob("uverbs*")):
        yield Obstacle(
            cause="there is no RDMA device to reach the other host with",
            mend="Put both workers on one host, or give each host an InfiniBand or RoCE adapter "
            "with GPUDirect RDMA, and each container /dev/infiniband.",
        )
    elif not any(map(_allows, _RDMA)):
        yield _leaves_out("RDMA", "rc and cuda_copy")


def _allows(names: Sequence[str]) -> bool:
    """UCX_TLS lists the transports to use, or after a ^ those not to."""
    value = os.environ.get("UCX_TLS", "all").strip()
    listed = {name.strip().removeprefix("\\") for name in value.removeprefix("^").split(",")}
    return listed.isdisjoint([*names, "all"]) == value.startswith("^")


def _leaves_out(transport: str, needed: str) -> Obstacle:
    cause = f"UCX_TLS is {os.environ['UCX_TLS']}, which leaves out {transport}"
    return Obstacle(cause=cause, mend=_UNSET_TLS.format(needed))


def _by_side(ours: Sequence[Obstacle], theirs: Sequence[Obstacle]) -> Iterator[Obstacle]:
    for each in (*ours, *theirs):
        side = "on the reader's side" if each in ours else SOURCE_SIDE
        side = "on both sides" if each in ours and each in theirs else side
        yield Obstacle(cause=f"{side}, {each.cause}", mend=each.mend)


def _join(obstacles: Sequence[Obstacle]) -> Obstacle:
    cause = ", and ".join(dict.fromkeys(each.cause for each in obstacles))
    hint = " ".join(dict.fromkeys(each.mend for each in obstacles))
    return Obstacle(cause=cause[:_MAX_TEXT], mend=hint[:_MAX_TEXT])
