"""The speculator that the settings ask for."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

from ...core.config.settings import WorkerSettings
from ...kernels.cpu.backend import CpuKernels
from ...kernels.paged_kv import CacheGroup, PagedKv
from ...models.layers.model import Model
from ..kv_cache.build import scratch_states
from ..types.runner import Runner
from .core_share import CoreShare
from .costs import StepCosts, copy_step_s, time_steps
from .draft_model import ModelDrafter
from .drafter import Drafter
from .lengths import AdaptiveLengths, FixedLengths
from .ngram import NgramDrafter
from .self_draft import DraftStep, SelfDrafter
from .speculator import Speculator

_STEPS_REMEMBERED = 250  # for which other workers' prompts hold drafts back
_UNTIMED = StepCosts(float, float)


def build_speculator(
    model: Model,
    kv: list[PagedKv],
    settings: WorkerSettings,
    runners: list[Runner],
    self_draft: DraftStep | None = None,
) -> Speculator | None:
    """`runners` are the model's, and its draft model's if it has one."""
    config, vocab_size = settings.speculative_config, model.dimensions.vocab_size
    if config.decoding_type is None or not config.max_draft_len:
        return None
    has_graphs = model.kernels.device.type == "cuda" and settings.cuda_graph_config is not None
    costs = [
        time_steps(runner, settings, model.max_seq_len, vocab_size, has_graphs)
        if config.adaptive_draft_len
        else _UNTIMED
        for runner in runners
    ]
    drafters: list[Drafter] = [NgramDrafter(vocab_size)]
    if config.decoding_type == "DraftTarget":
        sizes = {i: each.group.tokens_per_block for i, each in enumerate(kv) if each.group.is_draft}
        drafters = [ModelDrafter(runners[1], costs[1], sizes, vocab_size, settings.max_num_tokens)]
    if self_draft is not None:
        assert isinstance(model.kernels, CpuKernels) and model.self_draft is not None
        share = model.self_draft.parameters.size_bytes / model.parameters.size_bytes
        token_s = functools.partial(copy_step_s, costs[0], share)
        block_sizes = [each.group.tokens_per_block for each in kv]
        kernels, memory_s = model.kernels, _STEPS_REMEMBERED * costs[0].plain_s(1)
        cores = CoreShare(kernels.core_share, kernels.others_busy_s, memory_s)
        drafters.append(
            SelfDrafter(self_draft, token_s, block_sizes, cores, scratch_states(model, kv))
        )
    lengths = FixedLengths()
    if config.adaptive_draft_len:
        groups = [each.group for each in kv if not each.group.is_draft]
        length_s = _attention_cost(costs[0], groups, model.parameters.size_bytes)
        lengths = AdaptiveLengths(replace(costs[0], length_s=length_s))
    return Speculator(drafters, lengths, config.max_draft_len, runners[0].heartbeat)


def _attention_cost(
    costs: StepCosts, groups: list[CacheGroup], weight_bytes: int
) -> Callable[[int], float]:
    """What a sequence of some length adds to a step, if its KV is read as fast as the weights."""
    byte_s = costs.plain_s(1) / max(1, weight_bytes)
    parts = [(g.window.size or math.inf, g.block_size_bytes / g.tokens_per_block) for g in groups]
    return lambda length: byte_s * sum(min(length, most) * size for most, size in parts)
