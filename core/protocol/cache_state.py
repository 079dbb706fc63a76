"""Whether two workers' KV caches are compatible."""

from copy import deepcopy

from splitserve.v1.kv_transfer_pb2 import (
    CACHE_KIND_FULL_ATTENTION,
    CACHE_KIND_RECURRENT,
    CACHE_KIND_SLIDING_WINDOW,
    CacheKind,
    CacheState,
)

from ..config.parallel import ParallelConfig

TOKENS_PER_STATE = 1 << 30
"""The block size of a recurrent group: one state stands for all of a sequence's tokens."""


def has_states(state: CacheState) -> bool:
    return any(group.kind == CACHE_KIND_RECURRENT for group in state.groups)


def layout_of(state: CacheState) -> ParallelConfig:
    """The parts of a worker's parallel config that shape its KV cache."""
    return ParallelConfig(
        tensor_size=state.tensor_parallel_size or 1,
        pipeline_size=state.pipeline_parallel_size or 1,
        has_attention_dp=state.attention_dp_size > 1,
        layers_per_stage=tuple(state.layers_per_stage),
    )


def find_mismatch(a: CacheState, b: CacheState, allows_versions: bool = False) -> str | None:
    """Why the two cannot exchange KV, as a phrase, or None if they can.

    With `allows_versions` it passes over other weights of the same model.
    """
    for ours, theirs in zip(a.groups, b.groups, strict=False):
        if ours.dtype != theirs.dtype and not ours.is_draft:
            return f"different dtypes ({ours.dtype} and {theirs.dtype})"
    is_one_model = a.config_digest == b.config_digest
    if a.weights_digest != b.weights_digest and not (is_one_model and allows_versions):
        if is_one_model and (a.is_updated or b.is_updated):
            return "different versions of the weights"
        return "different models (the weights, config, dtype or quantization differ)"
    if a.draft_digest != b.draft_digest:
        return "different draft models (speculative_config.speculative_model)"
    if _windows(a) != _windows(b):
        return "different kv_cache_config.max_attention_window or sink_token_length"
    if _kinds(a) != _kinds(b):
        return "different kinds of KV cache"
    return None if _shapes(a) == _shapes(b) else "different KV shapes"


def on_dp_rank(state: CacheState, dp_rank: int) -> CacheState:
    """A copy that describes a lease on this attention-DP rank."""
    copy = deepcopy(state)
    copy.attention_dp_rank = dp_rank
    return copy


def is_either_updated(a: CacheState, b: CacheState) -> bool:
    """Whether one was updated from the other's weights in `keep` mode, which allows mixing them."""
    return a.weights_digest in b.kept_digests or b.weights_digest in a.kept_digests


def _windows(state: CacheState) -> list[object]:
    return [(group.window, group.num_sink_tokens) for group in state.groups]


def _kinds(state: CacheState) -> list[CacheKind]:
    """A worker that states no kind has only those that a group's window implies."""
    return [
        g.kind or (CACHE_KIND_SLIDING_WINDOW if g.window else CACHE_KIND_FULL_ATTENTION)
        for g in state.groups
    ]


def _shapes(state: CacheState) -> list[object]:
    """Leaves out the layout, block size and ranks, all of which a transfer converts."""
    return [
        (g.layers[:], g.num_kv_heads_per_layer[:], g.size_per_head, g.kv_factor)
        for g in state.groups
    ]
