"""How many blocks a worker's KV pool gets, and how many recurrent states."""

from typing import NamedTuple

import torch

from ...core.config.engine import MIN_STATES, KvCacheConfig
from ...core.config.settings import WorkerSettings
from ...core.utils import machine
from ...core.utils.errors import SetupError

DEFAULT_CPU_TOKENS = 32768
MOST_GPU_BLOCKS = 1 << 18  # by default. A tiny model would get millions, each with its host cost.
_CUDA_CONTEXT_BYTES = 768 << 20  # an allowance: torch cannot see the driver's memory
_LIBRARIES_BYTES = 256 << 20  # another: UCX's buffers, and cuBLAS's for each thread that serves
_MOST_FOR_STATES = 0.5  # of the pool's memory, by default
_TOKENS_PER_SNAPSHOT = 128  # of the pool's. A snapshot is of no use without its prefix's KV.


class PoolSize(NamedTuple):
    num_blocks: int
    num_states: int = MIN_STATES


def count_states(
    settings: WorkerSettings, state_bytes: int, num_blocks: int, budget_bytes: int
) -> int:
    """`max_states` if it is set. Otherwise enough for a batch and for snapshots, if they fit."""
    config = settings.kv_cache_config
    if config.max_states is None:
        num_snapshots = num_blocks * config.tokens_per_block // _TOKENS_PER_SNAPSHOT
        most = int(_MOST_FOR_STATES * budget_bytes) // state_bytes
        return max(MIN_STATES, min(settings.max_batch_size + MIN_STATES + num_snapshots, most))
    if config.max_states * state_bytes >= budget_bytes:
        raise SetupError(
            f"kv_cache_config.max_states is {config.max_states}, which takes "
            f"{config.max_states * state_bytes / 1e9:.1f} GB. The whole pool may take "
            f"{budget_bytes / 1e9:.1f} GB."
        )
    return config.max_states


def budget_on_cpu(config: KvCacheConfig) -> int:
    """The bytes that are the worker's share of memory."""
    return int(machine.memory_bytes() * config.cpu_memory_fraction)


def blocks_on_cpu(
    config: KvCacheConfig, block_size_bytes: int, max_seq_len: int, budget_bytes: int
) -> int:
    """`max_tokens` if it is set. Otherwise the default, within the budget."""
    num_tokens = config.max_tokens or max(DEFAULT_CPU_TOKENS, max_seq_len)
    num_blocks = -(-num_tokens // config.tokens_per_block)
    if config.max_tokens is None:
        return max(1, min(num_blocks, budget_bytes // block_size_bytes))
    if num_blocks * block_size_bytes > machine.memory_bytes():
        raise SetupError(
            f"kv_cache_config.max_tokens is {num_tokens}, which takes "
            f"{num_blocks * block_size_bytes / 1e9:.1f} GB. "
            f"This machine has {machine.memory_bytes() / 1e9:.1f} GB."
        )
    return num_blocks


def later_bytes(settings: WorkerSettings, block_size_bytes: int) -> int:
    """GPU memory that is taken only once the pool is there, and so by no trial step."""
    # A pull from blocks of another size passes through it: a lane of staging, or one such block.
    num_staged = max(settings.cache_transceiver_config.max_tokens_in_buffer // 4, 1024)
    token_bytes = block_size_bytes // settings.kv_cache_config.tokens_per_block
    return _LIBRARIES_BYTES + num_staged * token_bytes


def budget_on_gpu(settings: WorkerSettings, spare_bytes: int = 0) -> int:
    """A fraction of what is free now, while the memory of the fullest step is still held."""
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    if settings.gpu_memory_share < 1:  # what is free may be meant for a worker that loads later
        used_bytes = torch.cuda.memory_reserved() + _CUDA_CONTEXT_BYTES
        free_bytes = min(free_bytes, int(total_bytes * settings.gpu_memory_share) - used_bytes)
    return int((free_bytes - spare_bytes) * settings.kv_cache_config.free_gpu_memory_fraction)


def blocks_on_gpu(settings: WorkerSettings, block_size_bytes: int, budget_bytes: int) -> int:
    config, num_blocks = settings.kv_cache_config, budget_bytes // block_size_bytes
    if num_blocks < 1:
        shared = ", or start fewer workers on this GPU" if settings.gpu_memory_share < 1 else ""
        raise SetupError(
            "The weights and the fullest step leave no GPU memory for KV. Lower max_num_tokens "
            f"({settings.max_num_tokens}) or max_batch_size ({settings.max_batch_size}){shared}. "
            "media_config.longest_edge and cache_transceiver_config.max_tokens_in_buffer count too."
        )
    if config.max_tokens is None:
        return min(num_blocks, MOST_GPU_BLOCKS)
    return min(num_blocks, -(-config.max_tokens // config.tokens_per_block))
