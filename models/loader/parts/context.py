"""What the builders of all sublayers share."""

import functools

import torch
from torch import Tensor

from splitserve.v1 import adapters_pb2 as pb

from ....core.config.parallel import Shard, Split
from ....core.config.settings import Quantization
from ....kernels.interface import Kernels, activation_dtype
from ...config.decoder_config import DecoderConfig, Rope
from ...layers.common import NoNorm, Norm
from ...layers.rope import query_scales, rotation_table
from ...weights.lora import Site
from ...weights.packer import WeightPacker
from ...weights.parameters import Parameters, Vector
from ...weights.reader import WeightSource
from ...weights.slices import HashingSource, scaled


class BuildContext:
    def __init__(
        self,
        config: DecoderConfig,
        weights: WeightSource,
        kernels: Kernels,
        parameters: Parameters,
        max_seq_len: int,
        quantization: Quantization | None,
        shard: Shard,
        is_filled: bool,
        is_hashed: bool,
    ) -> None:
        self.config, self.shard, self.device = config, shard, kernels.device
        self.weights, self.parameters, self.max_seq_len = weights, parameters, max_seq_len
        self.lora_sites: list[Site] = []
        self.no_norm = NoNorm(activation_dtype(kernels, parameters.dtype))

        def source(readers: Split) -> WeightSource:
            return HashingSource(weights, readers, parameters.digests) if is_hashed else weights

        @functools.cache  # layers share their tables
        def angles(rope: Rope | None, size: int) -> Tensor:
            return rotation_table(rope, size, max_seq_len).to(kernels.device)

        self.angles, self._source = angles, source(shard.tensor)
        self.packer, self.experts_packer = (
            WeightPacker(config, each, kernels, parameters, quantization, is_filled)
            for each in (self._source, source(shard.within_expert))
        )

    @functools.cached_property
    def query_scales(self) -> Tensor:
        assert self.config.query_scaling is not None
        return query_scales(self.config.query_scaling, self.max_seq_len).to(self.device)

    def heads(self, count: int, size: int) -> tuple[int, range]:
        """How many elements that many heads have, and which are this rank's."""
        return count * size, scaled(self.shard.heads.of(count), size)

    def add_site(self, layer: int, inputs: range, outputs: dict[pb.LoraModule, range]) -> int:
        self.lora_sites.append(Site(layer, inputs, outputs))
        return len(self.lora_sites) - 1

    def norm(self, module: str) -> Norm:
        c = self.config
        weight = self.packer.vector(f"{module}.weight", c.hidden_size)
        bias = self.packer.vector(f"{module}.bias", c.hidden_size) if c.has_layer_norm else None
        return Norm(weight, c.norm_eps, c.norm_offset, bias)

    def rounded(self, scale: float) -> float:
        """An embedding's scale in the model's dtype, as it was in training."""
        return torch.tensor(scale, dtype=self.parameters.dtype).item()

    def float32_runs(self, name: str, shape: tuple[int, ...], *runs: range) -> list[Tensor]:
        """Runs of a small tensor's elements, which stay in float32 whatever the model's dtype."""
        elements = self._source.read(name, *shape).flatten()
        own = torch.cat([elements[run.start : run.stop] for run in runs])
        own = own.to(self.device, torch.float32)
        memory = own.view(shape) if len(own) == len(elements) else own
        self.parameters.places[name] = Vector(memory, keeps_float32=True)
        return list(own.split([len(run) for run in runs]))
