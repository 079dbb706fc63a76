"""Building an engine around a model."""

import functools
import gc
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

import torch

from ..core.config.parallel import Shard
from ..core.config.settings import Role, WorkerSettings
from ..core.utils.errors import SetupError
from ..kernels.interface import Kernels, takes_pool_at_once
from ..kernels.memory import CPU, if_gpu_is_full
from ..kernels.paged_kv import CacheGroup, PagedKv
from ..models.encoders.encoder import Encoder
from ..models.layers.model import Model
from .engine import Engine
from .kv_cache.build import build_cache, num_scratch_states
from .pipeline import PipelineEngine
from .runner.communicator import Communicator
from .runner.graph_check import check_graphs
from .runner.graphs import CPU_SIZES, GraphSizes
from .runner.model_runner import ModelRunner
from .runner.pool_size import (
    PoolSize,
    blocks_on_cpu,
    blocks_on_gpu,
    budget_on_cpu,
    budget_on_gpu,
    count_states,
    later_bytes,
)
from .runner.warm_up import warm_up
from .scheduler.data_parallel import DataParallelScheduler
from .scheduler.drafts import DraftBudget
from .scheduler.scheduler import Scheduler
from .spec_decode.build import build_speculator

_GPU_DEFAULTS = {"max_num_tokens": 8192, "disable_overlap_scheduler": False}
_LOWER_THE_POOL = "Lower kv_cache_config.free_gpu_memory_fraction or kv_cache_config.max_tokens."


def with_defaults_for(kernels: Kernels, settings: WorkerSettings) -> WorkerSettings:
    if kernels.name != "triton":
        return settings
    # A GPU sets the LoRAs' memory aside at once, so it does only if it is told of them.
    has_lora = "lora_config" in settings.model_fields_set
    return settings.with_defaults(**_GPU_DEFAULTS, enable_lora=has_lora)


def with_their_kv(model: Model, kv: list[PagedKv]) -> list[tuple[Model, list[PagedKv]]]:
    """The model, and any draft model. The first has all groups, since it copies their blocks."""
    own = [each for each in kv if each.group.is_draft]
    return [(model, kv), (model.draft, own)] if model.draft else [(model, kv)]


class Followers(Protocol):
    """A worker's other ranks, as rank 0 builds its engine."""

    def measure_pools(self) -> list[PoolSize]:
        """What each has room for."""
        ...

    def lead(self, kv: list[PagedKv]) -> list[Communicator]:
        """Each makes a pool of this size, and joins the steps of the model and its draft."""
        ...


def allocate_kv(
    model: Model,
    settings: WorkerSettings,
    followers: Followers | None = None,
    encoder: Encoder | None = None,
) -> list[PagedKv]:
    trial = None
    if model.kernels.device != CPU:
        torch.cuda.empty_cache()  # what loading left behind
        hint = "Lower max_num_tokens, max_batch_size or cuda_graph_config.max_batch_size."
        with if_gpu_is_full("trying the fullest step", hint):
            trial = _warm_runners(model, allocate_pool(model, settings, 1), settings, followers)
        if encoder is not None:  # on its own stream, it can reuse none of the engine's memory
            encoder.warm_up(settings.media_config)
    sizes = [measure_pool(model, settings), *(followers.measure_pools() if followers else ())]
    del trial
    return allocate_pool(model, settings, *map(min, zip(*sizes, strict=True)))


def measure_pool(model: Model, settings: WorkerSettings) -> PoolSize:
    """On a GPU, call it while the memory of the fullest step is held."""
    config, groups = settings.kv_cache_config, _groups(model, settings)
    block_bytes = sum(group.block_size_bytes for group in groups if not group.spec.is_recurrent)
    state_bytes = sum(group.block_size_bytes for group in groups if group.spec.is_recurrent)
    if model.kernels.device == CPU:
        budget_bytes = budget_on_cpu(config)
        count_blocks = functools.partial(blocks_on_cpu, config, block_bytes, model.max_seq_len)
    else:
        budget_bytes = budget_on_gpu(settings, later_bytes(settings, block_bytes) + state_bytes)
        count_blocks = functools.partial(blocks_on_gpu, settings, block_bytes)
    if not state_bytes:
        return PoolSize(count_blocks(budget_bytes))
    num_states = count_states(settings, state_bytes, count_blocks(budget_bytes), budget_bytes)
    return PoolSize(count_blocks(budget_bytes - num_states * state_bytes), num_states)


def size_of_pool(model: Model, kv: list[PagedKv]) -> PoolSize:
    counts = (len(each.blocks) - num_scratch_states(model) for each in kv if each.spec.is_recurrent)
    return PoolSize(len(kv[0].blocks), *counts)


def allocate_pool(
    model: Model, settings: WorkerSettings, num_blocks: int, num_states: int = 1
) -> list[PagedKv]:
    num_states += num_scratch_states(model)
    if (device := model.kernels.device) != CPU:
        gc.collect()
        torch.cuda.empty_cache()
    with if_gpu_is_full("allocating the KV pool", _LOWER_THE_POOL):
        kv = [
            PagedKv.allocate(group, num_states if group.spec.is_recurrent else num_blocks, device)
            for group in _groups(model, settings)
        ]
    if device == CPU and takes_pool_at_once(model.kernels):
        for each in kv:
            each.clear()
    return kv


def build_engine(
    model: Model,
    kv: list[PagedKv],
    settings: WorkerSettings,
    role: Role = "mixed",
    followers: Followers | None = None,
) -> Engine:
    layout = settings.layout
    caches = [build_cache(model, kv, settings, role) for _ in range(layout.num_dp_ranks)]
    with if_gpu_is_full("warming up beside the KV pool", _LOWER_THE_POOL):
        runner, *drafts = runners = _warm_runners(model, kv, settings, followers)
        if model.kernels.device.type == "cuda":
            for each, (own, _) in zip(runners, with_their_kv(model, kv), strict=True):
                check_graphs(each, own)
        runner.speculator = speculator = build_speculator(
            model, kv, settings, [*runners], runner.self_draft
        )
    budget = DraftBudget()
    if speculator is not None:
        writes_kv = any(each.has_kv or each.shares_kv for each in speculator.drafters)
        lookahead = speculator.max_draft_len * writes_kv
        budget = DraftBudget(speculator.lengths, lookahead, speculator.drafts_for_hand_offs)
    if caches[1:]:
        scheduler = DataParallelScheduler(settings, caches, budget)
    else:
        scheduler = Scheduler(settings, caches[0], budget)
    if layout.pipeline_size > 1:
        return PipelineEngine(scheduler, runner, layout.pipeline_size)
    # A draft follows from the last step's tokens, so the next step must wait for those.
    overlaps = not settings.disable_overlap_scheduler and speculator is None
    return Engine(scheduler, runner, overlaps, *drafts)


def build_runners(
    model: Model,
    kv: list[PagedKv],
    settings: WorkerSettings,
    shard: Shard,
    communicators: Sequence[Communicator],
) -> list[ModelRunner]:
    """The model's, and any draft model's, which takes no LoRA."""
    runners, limits = [], (settings.max_batch_size, settings.max_num_tokens)
    for (each, own), communicator in zip(with_their_kv(model, kv), communicators, strict=False):
        lora = settings.lora_config if settings.enable_lora and each is model else None
        sizes = graph_sizes(each, settings)
        runners.append(ModelRunner(each, own, *limits, sizes, shard, lora, communicator))
    return runners


def _warm_runners(
    model: Model, kv: list[PagedKv], settings: WorkerSettings, followers: Followers | None
) -> list[ModelRunner]:
    communicators = followers.lead(kv) if followers else [Communicator()] * 2
    runners = build_runners(model, kv, settings, Shard(settings.layout), communicators)
    if model.kernels.device != CPU:
        warm_up([*runners], [each for each, _ in with_their_kv(model, kv)], settings)
    return runners


def _groups(model: Model, settings: WorkerSettings) -> list[CacheGroup]:
    config = settings.kv_cache_config
    groups = model.cache_groups(config.tokens_per_block, config.dtype)
    if model.draft is not None:
        own = model.draft.cache_groups(config.tokens_per_block, config.dtype)
        if any(group.spec.is_recurrent for group in own):
            raise SetupError(
                "speculative_config.speculative_model has recurrent layers, which a draft model "
                "cannot have. Choose another, or use SelfDraft or NGram."
            )
        groups += (replace(group, is_draft=True) for group in own)
    for group in groups:
        model.kernels.check_cache(group)
    return groups


def graph_sizes(model: Model, settings: WorkerSettings) -> GraphSizes:
    layout = settings.layout
    # A CUDA graph can hold NCCL's sums, but a CPU graph cannot hold gloo's.
    sums_on_cpu = layout.tensor_size > 1 and model.kernels.device == CPU
    if not model.can_be_captured or sums_on_cpu or layout.has_attention_dp:
        return GraphSizes()
    if model.kernels.name == "triton":
        largest_batch = min(settings.max_batch_size, settings.max_num_tokens)
        return GraphSizes.of(settings.cuda_graph_config, largest_batch)
    return CPU_SIZES if model.kernels.device == CPU else GraphSizes()
