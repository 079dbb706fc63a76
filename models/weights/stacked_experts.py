"""Checkpoints that keep all of a layer's experts in one tensor.

`split_experts` gives each expert's matrices the names that they have in any other checkpoint, so a
family needs no code for them. That includes gpt-oss's, in MXFP4 or not, with their biases:

    Stored under `experts.`    Read as `experts.N.`
    gate_up_proj               gate_proj.weight and up_proj.weight
    gate_up_proj_blocks        gate_proj.weight_packed and up_proj.weight_packed
    gate_up_proj_scales        gate_proj.weight_scale and up_proj.weight_scale
    gate_up_proj_bias          gate_proj.bias and up_proj.bias
    down_proj and so on        down_proj.weight and so on

Llama 4's matrices are `[in, out]`, as gpt-oss's are unless they are quantized.
"""

import functools
import math

from torch import Tensor

from ...core.utils.errors import SetupError
from ..config.decoder_config import Experts, Names
from .reader import Stored, Weights

_ENDINGS = {"": "weight", "_blocks": "weight_packed", "_scales": "weight_scale", "_bias": "bias"}
_NUM_AXES = {"": 3, "_blocks": 4, "_scales": 3, "_bias": 2}


def split_experts(weights: Weights, names: Names, experts: Experts) -> None:
    for own in map(names.mixture_of, experts.layers):
        *gate_up, down = own.matrices
        is_gpt_oss = f"{own.experts}.gate_up_proj_bias" in weights
        stacks = {"gate_up_proj": gate_up, "up_proj": gate_up, "down_proj": [down]}
        for stack, matrices in stacks.items():
            name, indices = f"{own.experts}.{stack}", range(experts.num_experts)
            modules = [[f"{own.experts}.{index}.{each}" for each in matrices] for index in indices]
            is_transposed = experts.are_transposed or _fits_only_transposed(
                weights, name, len(matrices) * experts.intermediate_size
            )
            if is_gpt_oss or is_transposed:
                for kind in [kind for kind in _ENDINGS if name + kind in weights]:
                    _split_rows(weights, name, kind, modules, is_interleaved=is_gpt_oss)
            elif name in weights:
                weights.unstack(name, [[f"{x}.weight" for x in each] for each in modules])


def _fits_only_transposed(weights: Weights, stack: str, inner_size: int) -> bool:
    """Qwen3-VL's were published as `[in, out]`, and transformers tells by their shape too."""
    if stack not in weights or len(shape := weights.describe(stack).shape) != 3:
        return False
    inner, outer = shape[:0:-1] if stack.endswith("down_proj") else shape[1:]
    return inner != inner_size == outer


def _split_rows(
    weights: Weights, stack: str, kind: str, modules: list[list[str]], is_interleaved: bool
) -> None:
    """The rows of an expert's modules may take turns. Unquantized, its matrices are `[in, out]`."""
    whole, parts = weights.describe(stack + kind), dict[str, Stored]()
    if len(whole.shape) != _NUM_AXES[kind] or whole.shape[0] != len(modules):
        raise SetupError(
            f"{stack}{kind} of {weights.model} has shape {whole.shape}, but its config.json calls "
            f"for {_NUM_AXES[kind]} axes, and {len(modules)} of {modules[0][0]}.{_ENDINGS[kind]}."
        )
    _, first, *others = whole.shape
    lying, size = (first, math.prod(others))[: 1 + bool(others)], len(whole.span) // len(modules)
    height, *width = lying if kind else lying[::-1]
    for index, own in enumerate(modules):
        for turn, module in enumerate(own):
            run = slice(turn * height // len(own), (turn + 1) * height // len(own))
            rows = slice(turn, None, len(own)) if is_interleaved else run
            parts[f"{module}.{_ENDINGS[kind]}"] = whole._replace(
                shape=(len(range(height)[rows]), *width),
                span=whole.span[index * size :][:size],
                convert=functools.partial(_take_rows, lying, rows, not kind),
            )
    weights.replace(stack + kind, parts)


def _take_rows(shape: tuple[int, ...], rows: slice, is_transposed: bool, flat: Tensor) -> Tensor:
    return (flat.view(shape).T if is_transposed else flat.view(shape))[rows]
