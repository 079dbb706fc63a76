"""Where a LoRA acts on a decoder, and one rank's share of it.

A rank takes the rows of B for its outputs and the columns of A for its inputs. The sums that ranks
exchange anyway then add up to the whole.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from splitserve.v1 import adapters_pb2 as pb
from splitserve.v1.tensor_pb2 import Tensor as TensorMessage

from ...core.utils.tensors import elements_of
from ...kernels.low_rank import LowRank, padded_row
from ..config.decoder_config import DecoderConfig

QKV = (pb.LORA_MODULE_ATTN_Q, pb.LORA_MODULE_ATTN_K, pb.LORA_MODULE_ATTN_V)
GATE_UP = (pb.LORA_MODULE_MLP_GATE, pb.LORA_MODULE_MLP_UP)


class Site(NamedTuple):
    """One of a rank's fused matrices, where a LoRA may act."""

    layer: int
    inputs: range
    outputs: dict[pb.LoraModule, range]  # of each matrix in it, in order

    @property
    def width(self) -> int:
        """The most elements that a LoRA has here, for each unit of its rank."""
        runs = self.outputs.values()
        return sum(padded_row(len(self.inputs)) + padded_row(len(run)) for run in runs)


def lora_targets(c: DecoderConfig) -> dict[str, list[pb.LoraTarget]]:
    """For each module name within a layer, the matrices that it has fused."""
    names, hidden, inner = c.names, c.hidden_size, c.intermediate_size
    queries, keys = c.num_heads * c.head_size, c.num_kv_heads * c.head_size
    attending, dense = [] if c.latent else c.attention_layers, c.dense_layers
    qkv = dict(zip(QKV, (c.num_heads * c.query_size, keys, keys), strict=True))
    gate_up = dict.fromkeys(GATE_UP if c.is_gated else GATE_UP[1:], inner)
    found: dict[str, list[pb.LoraTarget]] = {}
    for layers, modules, num_inputs, outputs in (
        (attending, names.qkv, hidden, qkv),
        (attending, [names.output], queries, {pb.LORA_MODULE_ATTN_DENSE: hidden}),
        (dense, [f"{names.mlp}.{name}" for name in names.gate_up], hidden, gate_up),
        (dense, [f"{names.mlp}.{names.down}"], inner, {pb.LORA_MODULE_MLP_DOWN: hidden}),
    ):
        for index, (module, size) in enumerate(outputs.items() if layers else ()):
            found.setdefault(modules[index % len(modules)], []).append(
                pb.LoraTarget(module=module, num_inputs=num_inputs, num_outputs=size, layers=layers)
            )
    return found


def vocabulary_targets(c: DecoderConfig) -> dict[str, pb.LoraTarget]:
    """The embedding and the head, by their names. Even if they are tied, each has its own LoRA."""
    sizes = {
        c.names.embedding: (pb.LORA_MODULE_EMBEDDING, c.vocab_size, c.hidden_size),
        c.names.head: (pb.LORA_MODULE_LM_HEAD, c.hidden_size, c.vocab_size),
    }
    return {
        name: pb.LoraTarget(module=module, num_inputs=inputs, num_outputs=outputs, layers=[0])
        for name, (module, inputs, outputs) in sizes.items()
    }


def share_of(weights: pb.AdapterWeights, sites: Sequence[Site]) -> dict[int, list[LowRank]]:
    """This rank's slices of a LoRA, by site index."""
    updates = {(update.layer, update.module): update for update in weights.updates}

    def parts_at(site: Site) -> Iterator[LowRank]:
        first_output = 0
        for module, outputs in site.outputs.items():
            if update := updates.get((site.layer, module)):
                down, up = _columns(update.down, site.inputs), _columns(update.up, outputs)
                yield LowRank(down, up, update.scale, first_output)
            first_output += len(outputs)

    return {index: list(parts_at(site)) for index, site in enumerate(sites)}


def _columns(tensor: TensorMessage, run: range) -> Tensor:
    own = elements_of(tensor)[:, run.start : run.stop].copy()
    return torch.from_numpy(own).view(getattr(torch, tensor.dtype))
