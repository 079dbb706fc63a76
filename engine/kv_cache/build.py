"""Building a KV cache manager and its tiers around the pools' memory."""

import errno
import hashlib
import logging
from pathlib import Path

import numpy as np
import torch

from ...core.config.engine import KvCacheConfig
from ...core.config.settings import WorkerSettings
from ...core.utils import machine
from ...core.utils.errors import SetupError
from ...kernels.paged_kv import PagedKv
from ...kernels.selection import describe_arithmetic
from ...kernels.streams import SideStream
from ...models.layers.model import Model
from .blocks.pool import BlockPool
from .group_managers import DraftManager, GroupManager, RecurrentManager, SlidingWindowManager
from .manager import KvCacheManager
from .offload.block_file import FORMAT_VERSION
from .offload.disk_tier import DiskTier
from .offload.tier import Data, Tier
from .offload.tiers import Tiers

logger = logging.getLogger(__name__)

_DEFAULT_DISK_BYTES = 10 << 30
_SCRATCH_STATES = 8


def build_cache(
    model: Model, kv: list[PagedKv], settings: WorkerSettings, name: str
) -> KvCacheManager:
    """`name` is for its folder on disk."""
    config = settings.kv_cache_config
    root_hash = _root_hash(model, config)

    tiers = _build_tiers(model, kv, config, root_hash, name)
    behind = Tiers(tiers, _Memory(kv), config.secondary_offload_min_priority)
    groups = [_manager_for(each, model, config) for each in kv]
    return KvCacheManager(groups, behind, root_hash, settings)


def num_scratch_states(model: Model) -> int:
    return _SCRATCH_STATES if model.self_draft else 0


def scratch_states(model: Model, kv: list[PagedKv]) -> range:
    """The last blocks of states, which no pool gives out. The model's few-bit copy drafts there."""
    end = sum(len(each.blocks) for each in kv if each.spec.is_recurrent)
    return range(max(0, end - num_scratch_states(model)), end)


def follow_weights(
    cache: KvCacheManager, model: Model, kv: list[PagedKv], config: KvCacheConfig
) -> None:
    """They have changed. Forget all KV, and name blocks as a worker that loaded them would."""
    cache.flush()
    cache.prefix_cache.root_hash = root_hash = _root_hash(model, config)
    for tier in cache.tiers.all:
        if isinstance(tier, DiskTier):
            tier.set_fingerprint(_fingerprint(model, kv, root_hash))


def _manager_for(kv: PagedKv, model: Model, config: KvCacheConfig) -> GroupManager:
    if kv.spec.is_recurrent:
        pool = BlockPool(len(kv.blocks) - num_scratch_states(model))
        return RecurrentManager(pool, config.tokens_per_block)
    group, pool = kv.group, BlockPool(len(kv.blocks))
    if group.is_draft:
        return DraftManager(pool, group.tokens_per_block)
    if group.window.size:
        return SlidingWindowManager(pool, group.tokens_per_block, group.window)
    return GroupManager(pool, group.tokens_per_block)


def _root_hash(model: Model, config: KvCacheConfig) -> bytes:
    form = config.dtype
    if config.max_attention_window:
        form += "".join(f" {window.size}/{window.num_sinks}" for window in model.windows)
    draft = model.draft.parameters.config_digest if model.draft else b""
    return hashlib.sha256(model.digest + draft + form.encode()).digest()


def _fingerprint(model: Model, kv: list[PagedKv], root_hash: bytes) -> bytes:
    sizes = [each.group.block_size_bytes for each in kv]
    form = (FORMAT_VERSION, describe_arithmetic(model.kernels), kv[0].group.spec.layout, *sizes)
    return hashlib.sha256(root_hash + " ".join(map(str, form)).encode()).digest()


def _build_tiers(
    model: Model, kv: list[PagedKv], config: KvCacheConfig, root_hash: bytes, name: str
) -> list[Tier]:
    if not config.enable_block_reuse:
        if config.host_cache_size or config.disk_cache_dir:
            logger.warning("With enable_block_reuse off, there is no host or disk cache.")
        return []
    sizes = [each.group.block_size_bytes for each in kv]
    state_group = next((i for i, each in enumerate(kv) if each.spec.is_recurrent), None)
    tiers = [_host_tier(config, sizes, state_group)] if config.host_cache_size else []
    if config.disk_cache_dir is not None and config.disk_cache_size != 0:
        fingerprint = _fingerprint(model, kv, root_hash)
        capacity_bytes = config.disk_cache_size or _DEFAULT_DISK_BYTES
        root = Path(config.disk_cache_dir).expanduser()
        try:
            tiers.append(DiskTier(root, name, capacity_bytes, fingerprint, sizes, state_group))
        except OSError as error:
            problem = f"kv_cache_config.disk_cache_dir: cannot use {root}: {error.strerror}."
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise SetupError(problem) from None
            logger.warning("%s There is no disk cache.", problem)
    for tier in tiers:
        if tier.capacity_blocks == 0:
            raise SetupError(
                f"kv_cache_config.{tier.level.name.lower()}_cache_size is {tier.capacity_bytes} "
                f"bytes, and one block takes {sum(sizes)}. It also takes a unit, as in 4GiB."
            )
    return tiers


def _host_tier(config: KvCacheConfig, block_sizes: list[int], state_group: int | None) -> Tier:
    if config.host_cache_size > machine.memory_bytes():
        raise SetupError(
            f"kv_cache_config.host_cache_size is {config.host_cache_size / 1e9:.1f} GB. "
            f"This machine has {machine.memory_bytes() / 1e9:.1f} GB."
        )
    return Tier(config.host_cache_size, block_sizes, state_group)


class _Memory:
    """On the CPU it copies with numpy, as torch would start threads of its own."""

    def __init__(self, kv: list[PagedKv]) -> None:
        self._kv, device = kv, kv[0].blocks.device
        self._saves, self._fetches = (SideStream(device, is_for_copies=True) for _ in range(2))

    def read(self, group: int, block: int) -> Data:
        source = self._kv[group].blocks[block]
        with self._saves.synchronized():
            return source.cpu().numpy() if source.is_cuda else source.numpy().copy()

    def write(self, group: int, block: int, data: Data) -> None:
        destination = self._kv[group].blocks[block]
        with self._fetches.synchronized():
            if destination.is_cuda:
                destination.copy_(torch.from_numpy(data))
            else:
                np.copyto(destination.numpy(), data)
