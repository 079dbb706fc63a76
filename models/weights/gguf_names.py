"""Undoing what llama.cpp's converter does to a checkpoint's tensors, and to their names."""

import functools
import re
from collections.abc import Callable

import torch
from torch import Tensor

from ...core.utils.errors import SetupError
from ..config.decoder_config import DecoderConfig, Recurrent
from ..config.gguf.architectures import ROPE_TENSORS, ROTATES_NEIGHBOURS
from .reader import Stored, Weights

Modules = dict[str, str | list[str] | None]
"""Our modules by theirs. For a stack of experts, there is one for each."""

_NAME = re.compile(r"(?:blk\.(\d+)\.)?(.*?)(\.weight|\.bias|)")
_PLAIN_TENSORS = ("attn_sinks", "ssm_dt")  # whose names have no ending here
_RECURRENT = {
    **{f"shortconv.{name}": name for name in ("conv", "in_proj", "out_proj")},
    "attn_qkv": "in_proj_qkv",
    "attn_gate": "in_proj_z",
    "ssm_out": "out_proj",
    "ssm_alpha": "in_proj_a",
    "ssm_beta": "in_proj_b",
    "ssm_a": "A_log",
    "ssm_dt": "dt_bias",
    "ssm_conv1d": "conv1d",
    "ssm_norm": "norm",
}


def name_as_in_config(weights: Weights, architecture: str, config: DecoderConfig) -> None:
    """A file has no tensor that its model does not use, but for any last layers, which draft."""
    modules_of = functools.cache(functools.partial(_modules, config))
    drafting = {_split(name)[0] for name in weights.names() if ".nextn." in name}
    for name in sorted(set(weights.names()).difference(ROPE_TENSORS)):
        index, module, ending = _split(name)
        if index in drafting and index not in range(config.num_layers):
            continue
        if (own := modules_of(index).get(module)) is None:
            raise SetupError(f"{weights.model} stores {name}, which is not supported.")
        if isinstance(own, list):
            _unstack(weights, name, [expert + ending for expert in own])
            continue
        stored = _as_original(weights.describe(name), module, architecture, config)
        if (r := config.recurrent) and index in r.layers and r.values_per_head > 1:
            stored = _with_values_by_head(stored, module, r)
        weights.replace(name, {own + ending * (module not in _PLAIN_TENSORS): stored})


def _split(name: str) -> tuple[int | None, str, str]:
    """Its layer, its module and its ending."""
    match = _NAME.fullmatch(name)
    return (int(match[1]) if match[1] else None, match[2], match[3]) if match else (None, "", "")


def _unstack(weights: Weights, name: str, new_names: list[str]) -> None:
    """Matrices or biases, one for each expert."""
    stack, count = weights.describe(name), len(new_names)
    if stack.shape[0] != count:
        raise SetupError(f"{name} of {weights.model} has {stack.shape[0]} experts, not {count}.")
    size = len(stack.span) // count
    spans = {each: stack.span[i * size :][:size] for i, each in enumerate(new_names)}
    weights.replace(
        name, {k: stack._replace(shape=stack.shape[1:], span=x) for k, x in spans.items()}
    )


def _modules(config: DecoderConfig, layer: int | None) -> Modules:
    n = config.names
    if layer is None:
        norms: Modules = dict.fromkeys(("output_norm", "token_embd_norm"), n.final_norm)
        return norms | {"token_embd": n.embedding, "output": n.head}
    if layer >= config.num_layers:
        return {}
    own = {"attn_norm": n.attention_norm, "attn_output": n.output, "ffn_norm": n.mlp_norm}
    own |= {"post_attention_norm": n.after_attention_norm or n.mlp_norm}
    own |= {"post_ffw_norm": n.after_mlp_norm, "attn_sinks": "self_attn.sinks"}
    own |= zip(("attn_q", "attn_k", "attn_v") if n.qkv[1:] else ["attn_qkv"], n.qkv, strict=True)
    own |= zip(("attn_q_norm", "attn_k_norm"), n.head_norms, strict=True)
    if config.recurrent and layer in config.recurrent.layers:
        own |= {theirs: f"{n.recurrent}.{ours}" for theirs, ours in _RECURRENT.items()}
    modules: Modules = {theirs: x and f"{n.layers}.{layer}.{x}" for theirs, x in own.items()}
    # A fused gate and up is "up".
    matrices = dict(zip(("down", "up", "gate"), (n.down, *n.gate_up[::-1]), strict=False))
    modules |= {f"ffn_{k}": f"{n.layers}.{layer}.{n.mlp}.{x}" for k, x in matrices.items()}
    if config.experts is not None:
        mixture, indices = n.mixture_of(layer), range(config.experts.num_experts)
        modules |= {"ffn_gate_inp": mixture.router, "ffn_gate_inp_shexp": f"{mixture.shared}_gate"}
        modules |= {f"ffn_{k}_shexp": f"{mixture.shared}.{x}" for k, x in matrices.items()}
        for theirs, ours in zip(("gate", "up", "down"), mixture.matrices, strict=True):
            modules[f"ffn_{theirs}_exps"] = [f"{mixture.experts}.{i}.{ours}" for i in indices]
    return modules


def _as_original(stored: Stored, module: str, architecture: str, config: DecoderConfig) -> Stored:
    if module in ("attn_q", "attn_k") and architecture in ROTATES_NEIGHBOURS:
        heads = torch.arange(stored.shape[0] // config.head_size * config.head_size)
        return _with_rows(stored, heads.view(-1, config.head_size // 2, 2).mT.flatten())
    if module.endswith("norm") and module != "ssm_norm" and config.norm_offset:
        return _then(stored, lambda weight: weight - config.norm_offset)
    if module == "ssm_a":
        return _then(stored, lambda rates: (-rates).log())
    if module in ("ssm_conv1d", "shortconv.conv") and len(stored.shape) == 2:
        return stored._replace(shape=(stored.shape[0], 1, stored.shape[1]))
    if module == "ffn_gate_inp_shexp" and len(stored.shape) == 1:
        return stored._replace(shape=(1, *stored.shape))
    return stored


def _with_values_by_head(stored: Stored, module: str, r: Recurrent) -> Stored:
    """The file has each key head's first value head, then each one's second, and so on."""
    heads = torch.arange(r.num_heads * r.values_per_head).view(-1, r.num_heads).T.flatten()
    values = torch.arange(len(heads) * r.value_size).view(len(heads), -1)[heads].flatten()
    if module in ("ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt"):
        return _with_rows(stored, heads)
    if module in ("attn_gate", "attn_qkv", "ssm_conv1d"):
        first = 0 if module == "attn_gate" else 2 * r.num_heads * r.key_size
        return _with_rows(stored, torch.cat([torch.arange(first), first + values]))
    if module != "ssm_out":
        return stored
    if stored.blocks:  # which may have columns of two heads
        return stored._replace(column_runs=tuple(heads.tolist()))
    return _then(stored, lambda x: x[:, values]) if stored.shape[1:] == values.shape else stored


def _with_rows(stored: Stored, rows: Tensor) -> Stored:
    """If its shape is wrong, reading it will say so."""
    return _then(stored, lambda x: x[rows]) if stored.shape[0] == len(rows) else stored


def _then(stored: Stored, change: Callable[[Tensor], Tensor]) -> Stored:
    earlier = stored.convert or (lambda flat: flat.view(stored.shape))
    return stored._replace(convert=lambda flat: change(earlier(flat)))
