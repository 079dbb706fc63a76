"""Undoing what llama.cpp's converter does to a checkpoint's tensors, and to their names."""

import functools
import re

from torch import Tensor

from ...core.utils.errors import SetupError
from ..config.decoder_config import DecoderConfig
from ..config.gguf.architectures import ROPE_TENSORS, ROTATES_NEIGHBOURS
from .reader import Stored, Weights

_NAME = re.compile(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)")


def name_as_in_config(weights: Weights, architecture: str, config: DecoderConfig) -> None:
    """A GGUF file has no tensor that its model does not use, so an unknown one is refused."""
    modules_of = functools.cache(functools.partial(_modules, config))
    for name in sorted(set(weights.names()).difference(ROPE_TENSORS)):
        layer, module, ending = match.groups() if (match := _NAME.fullmatch(name)) else [None] * 3
        if (own := modules_of(layer and int(layer)).get(str(module))) is None:
            raise SetupError(f"{weights.model} stores {name}, which is not supported.")
        stored = weights.describe(name)
        if isinstance(own, list):
            weights.unstack(name, [[f"{expert}.{ending}"] for expert in own])
            continue
        if module in ("attn_q", "attn_k") and architecture in ROTATES_NEIGHBOURS:
            stored = _with_halves_apart(stored, config.head_size)
        elif str(module).endswith("norm") and config.norm_offset:
            stored = stored._replace(convert=lambda weight: weight - config.norm_offset)
        weights.replace(name, {f"{own}.{ending}": stored})


def _modules(config: DecoderConfig, layer: int | None) -> dict[str, str | list[str] | None]:
    """Our modules by theirs. For a stack of experts, there is one for each."""
    n = config.names
    if layer is None:
        return {"token_embd": n.embedding, "output_norm": n.final_norm, "output": n.head}
    if layer >= config.num_layers:
        return {}
    own = {"attn_norm": n.attention_norm, "attn_output": n.output, "ffn_norm": n.mlp_norm}
    own |= {"post_attention_norm": n.after_attention_norm, "post_ffw_norm": n.after_mlp_norm}
    own |= zip(("attn_q", "attn_k", "attn_v") if n.qkv[1:] else ["attn_qkv"], n.qkv, strict=True)
    own |= zip(("attn_q_norm", "attn_k_norm"), n.head_norms, strict=True)
    dense = (f"{n.mlp}.{name}" for name in (n.down, *n.gate_up[::-1]))  # a fused one is "up"
    own |= zip(("ffn_down", "ffn_up", "ffn_gate"), dense, strict=False)
    modules: dict[str, str | list[str] | None] = {
        theirs: ours and f"{n.layers}.{layer}.{ours}" for theirs, ours in own.items()
    }
    if config.experts is not None:
        mixture, indices = n.mixture_of(layer), range(config.experts.num_experts)
        modules["ffn_gate_inp"] = mixture.router
        for theirs, ours in zip(("gate", "up", "down"), mixture.matrices, strict=True):
            modules[f"ffn_{theirs}_exps"] = [f"{mixture.experts}.{i}.{ours}" for i in indices]
    return modules


def _with_halves_apart(stored: Stored, head_size: int) -> Stored:
    """If the shape is wrong, reading it will say so."""
    num_heads, rest = divmod(stored.shape[0], head_size)

    def convert(flat: Tensor) -> Tensor:
        return flat.view(num_heads, head_size // 2, 2, -1).transpose(1, 2).reshape(stored.shape)

    return stored if rest else stored._replace(convert=convert)
