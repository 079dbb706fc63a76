"""What a worker tells others about itself."""

import logging
import os
from typing import Any

from splitserve.v1.cache_pb2 import CacheCreated
from splitserve.v1.inference_pb2 import ModelInfo, SamplingConfig
from splitserve.v1.worker_pb2 import WorkerInfo

from ...core.config.settings import Role, WorkerSettings
from ...core.utils.errors import RequestError, SetupError
from ...core.validation.sampling import check_sampling
from ...engine.engine import Engine
from ...engine.kv_cache.blocks.entry import Level
from ...kvtransfer.layout.state import LocalPool
from ...models.config.checkpoint import Checkpoint
from ...models.config.generation_config import (
    SAMPLING_KEYS,
    check_generation_config,
    end_token_ids,
    suppressed_ids,
)
from ...models.config.pooling import read_pooling
from ...models.layers.decoder import Decoder
from ...models.layers.model import Model

logger = logging.getLogger(__name__)


def describe_model(checkpoint: Checkpoint, model: Model) -> ModelInfo:
    defaults: dict[str, Any] = checkpoint.generation_config()
    if defaults.get("num_beams") not in (None, 1):
        logger.warning("The model's default num_beams is not applied. A request sets beam_width.")
    check_generation_config(checkpoint)
    sampling = {name: defaults.get(name) for name in SAMPLING_KEYS}
    if sampling["top_k"] == -1:  # vLLM's way to turn it off
        sampling["top_k"] = 0
    try:
        check_sampling(SamplingConfig(**sampling))
        return ModelInfo(
            name=checkpoint.name,
            vocab_size=model.dimensions.vocab_size,
            hidden_size=model.dimensions.hidden_size,
            max_seq_len=model.max_seq_len,
            eos_token_ids=end_token_ids(checkpoint, model.dimensions.vocab_size),
            default_sampling_config=SamplingConfig(**sampling),
            suppressed_ids=suppressed_ids(checkpoint),
            lacks_head=isinstance(model, Decoder) and model.lacks_head,
            **_describe_embedding(checkpoint),
        )
    except (RequestError, TypeError, ValueError) as error:
        raise SetupError(f"generation_config.json of {checkpoint.name}: {error}") from None


def _describe_embedding(checkpoint: Checkpoint) -> dict[str, Any]:
    """A model whose embeddings we cannot make can still generate."""
    try:
        return {"default_pooling": read_pooling(checkpoint)}
    except SetupError as error:
        return {"why_no_default_pooling": str(error)}


def describe_worker(
    role: Role, model: ModelInfo, engine: Engine, pool: LocalPool, settings: WorkerSettings
) -> WorkerInfo:
    """The caller adds its kernels and its address."""
    cache = engine.scheduler.caches[0]
    num_pool_tokens = cache.pools[0].num_blocks * cache.tokens_per_block
    if cache.max_window_blocks:  # a sequence never holds more
        num_pool_tokens = model.max_seq_len
    if num_pool_tokens < model.max_seq_len and role != "encoder":
        logger.warning(
            "The KV pool holds %d tokens, so a sequence cannot reach the model's %d here. "
            "kv_cache_config.max_tokens sets its size.",
            num_pool_tokens,
            model.max_seq_len,
        )
    max_prompt_len = num_pool_tokens
    if not settings.enable_chunked_prefill:
        max_prompt_len = min(max_prompt_len, settings.max_num_tokens)
    return WorkerInfo(
        id=pool.worker_id,
        pid=os.getpid(),
        rank_pids=[os.getpid()],
        model=model,
        cache_state=pool.cache_state,
        max_prompt_len=max_prompt_len,
        max_decode_len=min(model.max_seq_len, num_pool_tokens),
        reserves_output=engine.scheduler.reserves_output,
        cache_root_hash=cache.prefix_cache.root_hash if cache.prefix_cache.is_on else b"",
        max_window_blocks=cache.max_window_blocks,
    )


def describe_cache(engine: Engine) -> CacheCreated:
    cache = engine.scheduler.caches[0]
    sizes = {tier.level: tier.capacity_blocks for tier in cache.tiers.all}
    sizes[Level.POOL] = cache.pools[0].num_blocks * len(engine.scheduler.caches)
    return CacheCreated(
        num_blocks_per_cache_level=[sizes.get(level, 0) for level in Level],
        tokens_per_block=cache.tokens_per_block,
    )
