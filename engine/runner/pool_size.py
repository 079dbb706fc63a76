"""How many blocks a worker's KV pool gets."""

import torch

from ...core.config.engine import KvCacheConfig
from ...core.config.settings import WorkerSettings
from ...core.utils import machine
from ...core.utils.errors import SetupError

DEFAULT_CPU_TOKENS = 32768
MOST_GPU_BLOCKS = 1 << 18  # by default. A tiny model would get millions, each with its host cost.
_CUDA_CONTEXT_BYTES = 768 << 20  # an allowance: torch cannot see the driver's memory
_LIBRARIES_BYTES = 256 << 20  # another: UCX's buffers, and cuBLAS's for each thread that serves


def blocks_on_cpu(config: KvCacheConfig, block_size_bytes: int, max_seq_len: int) -> int:
    """`max_tokens` if it is set. Otherwise the default, within the worker's share of memory."""
    num_tokens = config.max_tokens or max(DEFAULT_CPU_TOKENS, max_seq_len)
    num_blocks = -(-num_tokens // config.tokens_per_block)
    if config.max_tokens is None:
        budget_bytes = int(machine.memory_bytes() * config.cpu_memory_fraction)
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


def blocks_on_gpu(settings: WorkerSettings, block_size_bytes: int, spare_bytes: int = 0) -> int:
    """A fraction of what is free now, while the memory of the fullest step is still held."""
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    if settings.gpu_memory_share < 1:  # what is free may be meant for a worker that loads later
        used_bytes = torch.cuda.memory_reserved() + _CUDA_CONTEXT_BYTES
        free_bytes = min(free_bytes, int(total_bytes * settings.gpu_memory_share) - used_bytes)
    config, free_bytes = settings.kv_cache_config, free_bytes - spare_bytes
    num_blocks = int(free_bytes * config.free_gpu_memory_fraction) // block_size_bytes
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
