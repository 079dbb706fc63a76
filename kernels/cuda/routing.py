"""Choosing experts. A program of one warp takes one token, with its scores as `[group, expert]`."""

import torch
import triton.language as tl
from torch import Tensor

from ..interface import PADDING, Routing
from .common.elementwise import sigmoid
from .common.launch import Value, jit, launch, padded

_PADDING = tl.constexpr(PADDING)
_LOWEST = tl.constexpr(-1e38)
_NO_ID = tl.constexpr(1 << 30)


@jit
def _in_best_groups(
    standings: Value, ids: Value, TOP_GROUPS: tl.constexpr, EXPERTS_PER_SCORE: tl.constexpr
) -> Value:
    scores = tl.max(standings, 1)
    if EXPERTS_PER_SCORE == 2:
        best = tl.min(tl.where(standings == scores[:, None], ids, _NO_ID), 1)
        scores += tl.max(tl.where(ids == best[:, None], float("-inf"), standings), 1)
    groups = tl.arange(0, standings.shape[0])
    own, other = scores[:, None], scores[None, :]
    is_ahead = (other > own) | ((other == own) & (groups[None, :] < groups[:, None]))
    return (tl.sum(is_ahead.to(tl.int32), 1) < TOP_GROUPS)[:, None]


@jit(do_not_specialize_on_alignment=["positions"])
def _route(
    logits: Value,
    bias: Value,
    positions: Value,
    load: Value,
    expert_ids: Value,
    weights: Value,
    scale: Value,
    expert_scales: Value,
    NUM_GROUPS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    EXPERTS_PER_SCORE: tl.constexpr,
    TOP_K: tl.constexpr,
    IS_SOFTMAX: tl.constexpr,
    NORMALIZES: tl.constexpr,
    GROUPS: tl.constexpr,
    EXPERTS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    groups, members = tl.arange(0, GROUPS)[:, None], tl.arange(0, EXPERTS)[None, :]
    exists = (groups < NUM_GROUPS) & (members < GROUP_SIZE)
    ids = tl.where(exists, groups * GROUP_SIZE + members, _NO_ID)
    line = logits + token * NUM_GROUPS * GROUP_SIZE
    scores = tl.load(line + ids, exists, float("-inf")).to(tl.float32)
    if IS_SOFTMAX:
        scores = tl.exp(scores - tl.max(scores))
        scores /= tl.sum(scores)
    else:
        scores = sigmoid(scores)
    standings = scores if bias is None else scores + tl.load(bias + ids, exists, 0)
    standings = tl.where(standings > _LOWEST, standings, _LOWEST)  # NaN too must choose real ids
    standings = tl.where(exists, standings, float("-inf"))
    if TOP_GROUPS < NUM_GROUPS:
        is_kept = _in_best_groups(standings, ids, TOP_GROUPS, EXPERTS_PER_SCORE)
        standings = tl.where(is_kept | ~exists, standings, _LOWEST)

    slots = tl.arange(0, SLOTS)
    chosen, shares = tl.zeros([SLOTS], tl.int32), tl.zeros([SLOTS], tl.float32)
    for slot in range(TOP_K):
        best = tl.min(tl.where(standings == tl.max(standings), ids, _NO_ID))
        chosen = tl.where(slots == slot, best, chosen)
        shares = tl.where(slots == slot, tl.sum(tl.where(ids == best, scores, 0)), shares)
        standings = tl.where(ids == best, float("-inf"), standings)
    if NORMALIZES:
        shares /= tl.sum(shares) + 1e-20
    is_slot = slots < TOP_K
    shares *= scale
    if expert_scales is not None:
        shares *= tl.load(expert_scales + chosen, is_slot, 0)
    tl.store(expert_ids + token * TOP_K + slots, chosen, is_slot)
    tl.store(weights + token * TOP_K + slots, shares, is_slot)
    if positions is not None:
        is_slot &= tl.load(positions + token) != _PADDING
    tl.atomic_add(load + chosen, 1, is_slot, sem="relaxed")


def route(
    logits: Tensor, routing: Routing, load: Tensor, positions: Tensor | None
) -> tuple[Tensor, Tensor]:
    expert_ids = logits.new_empty(len(logits), routing.top_k, dtype=torch.int32)
    weights = torch.empty_like(expert_ids, dtype=torch.float32)
    num_groups = routing.num_groups if routing.top_groups < routing.num_groups else 1
    group_size = logits.shape[1] // num_groups
    launch(
        _route,
        (len(logits),),
        logits,
        routing.bias,
        positions,
        load,
        expert_ids,
        weights,
        float(routing.scale),
        routing.expert_scales,
        NUM_GROUPS=num_groups,
        GROUP_SIZE=group_size,
        TOP_GROUPS=routing.top_groups,
        EXPERTS_PER_SCORE=routing.experts_per_group_score,
        TOP_K=routing.top_k,
        IS_SOFTMAX=routing.scoring == "softmax",
        NORMALIZES=routing.normalizes,
        GROUPS=padded(num_groups),
        EXPERTS=padded(group_size),
        SLOTS=padded(routing.top_k),
        num_warps=1,
    )
    return expert_ids, weights
