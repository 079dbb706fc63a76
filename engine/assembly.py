"""Putting an engine together around a model, with a pool sized from the settings."""

from ..core import machine
from ..core.errors import SetupError
from ..core.settings import KvCacheConfig, WorkerSettings
from ..kernels.paged_kv import PagedKv
from ..models.decoder import Decoder
from .block_pool import BlockPool
from .engine import Engine
from .kv_cache import KvCache
from .runner import Runner
from .scheduler import Scheduler

DEFAULT_POOL_TOKENS = 32768


def allocate_kv(model: Decoder, config: KvCacheConfig) -> list[PagedKv]:
    """`max_tokens` if it is set. Otherwise the default, within the worker's share of memory."""
    groups = model.cache_groups(config.tokens_per_block)
    block_size_bytes = sum(group.block_size_bytes for group in groups)
    num_tokens = config.max_tokens or max(DEFAULT_POOL_TOKENS, model.max_seq_len)
    num_blocks = -(-num_tokens // config.tokens_per_block)
    if config.max_tokens is None:
        budget_bytes = int(machine.memory_bytes() * config.cpu_memory_fraction)
        num_blocks = max(1, min(num_blocks, budget_bytes // block_size_bytes))
    elif num_blocks * block_size_bytes > machine.memory_bytes():
        raise SetupError(
            f"kv_cache_config.max_tokens is {num_tokens}, which takes "
            f"{num_blocks * block_size_bytes / 1e9:.1f} GB. "
            f"This machine has {machine.memory_bytes() / 1e9:.1f} GB."
        )
    return [PagedKv(group, num_blocks) for group in groups]


def build_engine(model: Decoder, kv: list[PagedKv], settings: WorkerSettings) -> Engine:
    config = settings.kv_cache_config
    pools = [BlockPool(len(group.blocks)) for group in kv]
    cache = KvCache(pools, config.tokens_per_block, model.digest, config.enable_block_reuse)
    runner = Runner(model, kv, settings.max_batch_size, settings.max_num_tokens)
    return Engine(Scheduler(settings, cache), runner, not settings.disable_overlap_scheduler)
