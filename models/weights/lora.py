"""Where a LoRA acts on a decoder, and one rank's share of it.

A rank takes the rows of B for its outputs and the columns of A for its inputs. The sums that ranks
exchange anyway then add up to the whole.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import cycle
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

_Matrix = tuple[str, pb.LoraModule, int, int]  # its name in a layer, and its inputs and outputs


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
    """For each module name within a layer, the matrices that it has fused, in each of its sizes."""
    layers = defaultdict[_Matrix, list[int]](list)
    for layer, matrix in _matrices(c):
        layers[matrix].append(layer)
    found = defaultdict[str, list[pb.LoraTarget]](list)
    for (name, module, inputs, outputs), own in layers.items():
        found[name].append(
            pb.LoraTarget(module=module, num_inputs=inputs, num_outputs=outputs, layers=own)
        )
    return dict(found)


def _matrices(c: DecoderConfig) -> Iterator[tuple[int, _Matrix]]:
    """Those that a LoRA may change, each with its layer."""
    names, hidden = c.names, c.hidden_size
    for layer in [] if c.latent else c.attention_layers:
        for name, module, (count, size) in zip(cycle(names.qkv), QKV, c.qkv_of(layer)):
            yield layer, (name, module, hidden, count * size)
        mixed = c.num_heads * c.heads_of(layer).size
        yield layer, (names.output, pb.LORA_MODULE_ATTN_DENSE, mixed, hidden)
    for layer in c.dense_layers:
        inner = c.intermediate_size_of(layer)
        for name, module in zip(cycle(names.gate_up), GATE_UP if c.is_gated else GATE_UP[1:]):
            yield layer, (f"{names.mlp}.{name}", module, hidden, inner)
        yield layer, (f"{names.mlp}.{names.down}", pb.LORA_MODULE_MLP_DOWN, inner, hidden)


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
