"""Checks of the ops that read the model's own matrices, and of LoRA's products."""

from collections.abc import Callable, Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.cuda.common.launch import ceil_div
from ...kernels.cuda.gemm.packing import has_codes, unpack_rows
from ...kernels.cuda.gemm.tile_shapes import tiles_for
from ...kernels.interface import (
    Activation,
    ClampedSwiglu,
    JoinedLinear,
    Linear,
    LinearStack,
    QuantizedLinear,
)
from ...kernels.low_rank import MAX_PARTS, NO_SLOT, LowRank, LowRankBatch, LowRankSlots, padded_row
from ...kernels.memory import CPU
from ...kernels.quantization import LARGEST
from ...kernels.reference import ReferenceKernels
from ...models.config.packing import GROUP_UNIT
from .checker import REFERENCE, TOLERANCES, Checker, compare, ints, sizes_of

_FP8 = torch.float8_e4m3fn
_NUM_ROWS = 37  # the reference computes only these. A prime, so no two tiles get the same ones.
_ELEMENTS_AT_ONCE = 1 << 24


class _Reference(ReferenceKernels):
    """For matrices as a GPU keeps them. It widens a few of their rows at a time, to float32."""

    def linear(self, x: Tensor, layer: Linear) -> Tensor:
        count = max(1, _ELEMENTS_AT_ONCE // layer.in_features)
        runs = (slice(first, first + count) for first in range(0, layer.out_features, count))
        out = torch.cat([F.linear(x, unpack_rows(layer, rows)) for rows in runs], dim=1)
        return out if layer.bias is None else out + layer.bias


def embed(check: Checker, token_ids: Tensor, table: Linear) -> Tensor:
    hint = {"quantization": None} if table.weight.dtype == torch.int8 else {}
    with check.of(f"embeddings in {_kind_of(table)}", hint):
        token_ids = check.upload(ints(table.out_features - 1, 0, table.out_features // 2))
        out = check.kernels.embed(token_ids, table)
        compare(out, unpack_rows(table, token_ids), TOLERANCES[out.dtype])
    return out


def linear(check: Checker, x: Tensor, layer: Linear) -> Tensor:
    if isinstance(layer, JoinedLinear):
        return torch.cat([linear(check, x, part)[:1] for part in layer.parts], dim=1)
    kernel, kernels = f"products with {_describe(layer)}", check.kernels
    if layer.scales is not None:
        hint = _without_int8(check, layer)
    elif check.settings.deterministic:
        hint = {"deterministic": False}
    else:  # the reference uses cuBLAS too
        kernel += " (cuBLAS)"
        hint = {"device": "cpu"} if check.is_transformers else {"deterministic": True}
    with check.of(kernel, hint):
        x = _activations(check, x, layer)
        expected = _Reference().linear(x.float(), layer)
        counts = _row_counts(check, layer)
        return _compare_at(counts, lambda at: kernels.linear(x[at], layer), expected, layer)


def linear_by_head(check: Checker, x: Tensor, stack: LinearStack) -> Tensor:
    layer, kernels = stack.members[0], check.kernels
    with check.of(f"products by head with {_describe(layer)}"):
        x = _activations(check, x, layer)
        expected = _Reference().linear_by_head(x.float(), stack)
        counts = _row_counts(check, layer)
        return _compare_at(counts, lambda at: kernels.linear_by_head(x[at], stack), expected, layer)


def mix_experts(
    check: Checker,
    x: Tensor,
    expert_ids: Tensor,
    weights: Tensor,
    gate_up: LinearStack,
    down: LinearStack,
    first_expert: int,
    activation: Activation | ClampedSwiglu = "silu",
    weighs_inputs: bool = False,
) -> Tensor:
    """The tokens choose among the stack's ends and middle, and one expert of another rank's."""
    layer, num_experts, top_k = gate_up.members[0], len(down.members), expert_ids.shape[1]
    candidates = first_expert + ints(0, num_experts // 2, num_experts - 1, num_experts)
    # A tile is chosen for twice an expert's even share of the choices. A first call also compiles
    # and runs every other tile, whose results would hide a row that the chosen one left out.
    heights = [tile.rows + 1 for tile in tiles_for(layer, check.settings.deterministic)]
    counts = [max(rows, ceil_div(rows * num_experts, 2 * top_k)) for rows in heights[:-1]]
    counts = [1, 7, *counts] if counts else [1, heights[0]]
    with check.of(f"experts with {_describe(layer)}", _without_int8(check, layer)):
        x = _activations(check, x, layer) / 2  # gate times up may come near the end of float16
        expert_ids = check.upload(candidates[check.randint(len(candidates), len(x), top_k)])
        weights = check.upload((1 + check.randn(len(x), top_k).sigmoid()) / top_k)
        stacks = gate_up, down, first_expert, activation, weighs_inputs
        expected = _Reference().mix_experts(x.float(), expert_ids, weights, *stacks)

        def mix(rows: Tensor) -> Tensor:
            return check.kernels.mix_experts(x[rows], expert_ids[rows], weights[rows], *stacks)

        return _compare_at(counts, mix, expected, down.members[0])


def add_low_rank(check: Checker, out: Tensor, x: Tensor, batch: LowRankBatch, site: int) -> None:
    """Check it in slots of its own. The first part has the highest rank that is allowed."""
    max_rank, num_inputs, width = batch.slots.max_rank, x.shape[1], out.shape[1]
    parts, first = list[LowRank](), 0
    for outputs in torch.arange(width).chunk(MAX_PARTS):
        rank = min(max_rank, 3) if parts else max_rank
        down = check.randn(rank, num_inputs) / num_inputs**0.5
        parts.append(LowRank(down, check.randn(rank, len(outputs)), 2 / rank**0.5, first))
        first += len(outputs)
    size = sum(padded_row(num_inputs) + padded_row(part.up.shape[1]) for part in parts)

    def filled(device: torch.device) -> LowRankBatch:
        slots = LowRankSlots((1, 2, size), max_rank, x.dtype, device)
        slots.fill(1, [(0, part) for part in parts])
        return LowRankBatch(slots, ints(*[1, NO_SLOT, 1] * 5, 0, 1).to(device))

    with check.of(f"LoRAs on {width} x {num_inputs} weights", {"enable_lora": False}):
        batch = filled(CPU)
        out, x = (check.randn(len(batch.token_slots), t.shape[1]).to(t.dtype) for t in (out, x))
        ours, expected = check.upload(out), out.float()
        check.kernels.add_low_rank(ours, check.upload(x), filled(check.kernels.device), 0)
        REFERENCE.add_low_rank(expected, x, batch, 0)
        compare(ours, expected, TOLERANCES[x.dtype])


def _compare_at(
    counts: Iterable[int],
    multiply: Callable[[Tensor], Tensor],
    expected: Tensor,
    layer: Linear,
) -> Tensor:
    """For each count, `multiply` gets the indices of so many of the expected rows, in a cycle.

    Each cycle starts elsewhere, since memory that a kernel leaves unwritten may hold the last's.
    """
    sizes, out = sizes_of(expected), expected
    # Tensor cores add FP8 in few bits, and cuBLAS may do float32 as TF32, which has float16's.
    tolerance = TOLERANCES[_FP8 if layer.weight.dtype == _FP8 else torch.float16]
    for start, count in enumerate(counts):
        rows = torch.arange(start, start + count, device=expected.device) % len(expected)
        out = multiply(rows)
        for part, own in zip(out.split(len(expected)), rows.split(len(expected)), strict=True):
            compare(part, expected[own], max(tolerance, TOLERANCES[out.dtype]), sizes[own])
    return out


def _row_counts(check: Checker, layer: Linear) -> Sequence[int]:
    """Each tile all but full, and the tallest more than full."""
    *others, tallest = tiles_for(layer, check.settings.deterministic)
    return [*(tile.rows - 1 for tile in others), tallest.rows + 1]


def _activations(check: Checker, like: Tensor, layer: Linear) -> Tensor:
    x = check.randn(_NUM_ROWS, like.shape[1])
    if layer.weight.dtype == _FP8:
        # The product rounds its input to FP8, which these survive exactly: the largest in any
        # group is FP8's own times a power of two, and so the group's scale is a power of two.
        x = (128 * x).clamp_(-LARGEST[_FP8], LARGEST[_FP8])
        x[:, ::GROUP_UNIT] = x[:, ::GROUP_UNIT].sign() * LARGEST[_FP8]
        powers = 2.0 ** (check.randint(2, len(x), ceil_div(x.shape[1], 4 * GROUP_UNIT)) - 8)
        x = x.to(_FP8).float() * powers.repeat_interleave(4 * GROUP_UNIT, 1)[:, : x.shape[1]]
    return check.upload(x.to(like.dtype))


def _without_int8(check: Checker, layer: Linear) -> dict[str, object]:
    if layer.weight.dtype != torch.int8 or not check.settings.quantization:
        return {}
    if check.settings.deterministic:  # or plain weights would go through the same code
        return {"quantization": None, "deterministic": False}
    return {"quantization": None}


def _kind_of(layer: Linear) -> str:
    if isinstance(layer, QuantizedLinear):
        if layer.coding and has_codes(layer):
            return f"{layer.coding.bits}-bit coded"
        return "FP8" if layer.zeros is None else "four-bit"
    return str(layer.weight.dtype).removeprefix("torch.")


def _describe(layer: Linear) -> str:
    return f"{layer.out_features} x {layer.in_features} {_kind_of(layer)} weights"
