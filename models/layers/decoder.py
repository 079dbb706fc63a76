"""The forward pass."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from splitserve.v1.kv_transfer_pb2 import KV_LAYOUT_TOKEN_MAJOR

from ...core.config.parallel import Shard
from ...core.config.window import Window
from ...core.utils.errors import SetupError
from ...kernels.interface import Kernels, Linear, PagedBatch, activation_dtype
from ...kernels.low_rank import LowRankBatch
from ...kernels.paged_kv import CacheGroup, CacheSpec, group_layers, locate_layers
from ...kernels.quantization import KV_DTYPES
from ..config.decoder_config import DecoderConfig
from ..weights.lora import Site
from ..weights.parameters import Parameters
from .attention import CrossAttention
from .common import LayerStep, NoNorm, Norm, Sublayer
from .embedding import Embedding
from .model import Dimensions, Inputs, Model
from .per_layer import PerLayerEmbedding


@dataclass(frozen=True)
class Layer:
    """It may lack one of its two sublayers, and then lacks that one's norm too."""

    index: int  # in the whole model
    attention_norm: Norm | NoNorm | None
    attention: Sublayer | None  # or a recurrent layer
    mlp_norm: Norm | NoNorm | None
    mlp: Sublayer | None
    cross: CrossAttention | None = None
    per_layer_input: Sublayer | None = None
    scalar: Tensor | None = None  # one factor for the residual, at its end


@dataclass(frozen=True)
class Decoder:
    """The native `Model`. Only the last stage has a head.

    Only the first has an embedding, unless each needs one to make its per-layer embeddings.
    """

    config: DecoderConfig
    shard: Shard
    dtype: torch.dtype
    parameters: Parameters
    max_seq_len: int
    kernels: Kernels
    embedding: Embedding | None
    layers: list[Layer]
    final_norm: Norm | None
    head: Linear | None
    windows: list[Window]
    expert_loads: dict[int, Tensor]
    lora_sites: list[Site]
    head_site: int | None
    draft: Model | None = None
    self_draft: Model | None = None
    angles: Tensor | None = None  # its layers' table, if it has `rope_sections`
    distance_bias: Tensor | None = None  # see `distance_table`
    per_layer: PerLayerEmbedding | None = None
    lacks_head: bool = False  # its embedding stands in for one, so its logits mean nothing
    encoder_digest: bytes = b""
    can_be_captured: bool = True

    @property
    def digest(self) -> bytes:
        return self.parameters.digest()

    @property
    def dimensions(self) -> Dimensions:
        c = self.config
        return Dimensions(c.vocab_size, c.hidden_size, c.num_layers, c.num_kv_heads)

    @functools.cached_property
    def cache_places(self) -> dict[int, tuple[int, int]]:
        """By layer: the group of the cache that it uses, and that cache's index in a block."""
        groups = self.cache_groups(1)  # the same for any block size and dtype
        owners = sorted(layer for group in groups for layer in group.local_layers)
        places = dict(zip(owners, locate_layers(groups), strict=True))
        sources = {layer.index: self.config.kv_layer_of(layer.index) for layer in self.layers}
        return {layer: places[source] for layer, source in sources.items() if source in places}

    def with_draft(self, draft: Model) -> "Decoder":
        return replace(self, draft=draft)

    def with_windows(self, window_of: Callable[[int], Window]) -> "Decoder":
        layers = map(self.config.kv_layer_of, range(self.config.num_layers))
        windows = [narrower(self.config.window_of(index), window_of(index)) for index in layers]
        if (self.config.latent or self.config.cross) and any(window.size for window in windows):
            kind = "cross-attention" if self.config.cross else "latent attention (MLA)"
            raise SetupError(
                f"kv_cache_config.max_attention_window is set, but the model has {kind}, which "
                "takes no window."
            )
        copy = self.self_draft and self.self_draft.with_windows(window_of)
        return replace(self, windows=windows, self_draft=copy)

    def cache_groups(self, tokens_per_block: int, dtype_name: str = "auto") -> list[CacheGroup]:
        dtype, layers = KV_DTYPES.get(dtype_name, self.dtype), range(self.config.num_layers)
        specs = [self._cache_spec(layer, tokens_per_block, dtype) for layer in layers]
        if self.config.latent and any(spec and spec.is_quantized for spec in specs):
            raise SetupError(
                f"kv_cache_config.dtype is {dtype_name}, but the model has latent attention (MLA), "
                "whose cache cannot have eight bits. Set it to auto."
            )
        return group_layers(specs, self.shard.layers(len(layers)))

    def _cache_spec(
        self, layer: int, tokens_per_block: int, dtype: torch.dtype
    ) -> CacheSpec | None:
        c = self.config
        if layer in c.layers_without_attention or c.borrows_kv(layer):
            return None
        if (r := c.recurrent) and layer in r.layers:
            num_heads = len(self.shard.heads.of(r.num_heads))
            return CacheSpec.of_state(num_heads, r.num_heads, r.state_size)
        heads = c.heads_of(layer)
        spec = CacheSpec(
            num_kv_heads=len(self.shard.heads.of(heads.num_kv_heads)),
            total_num_kv_heads=heads.num_kv_heads,
            head_size=heads.size,
            tokens_per_block=tokens_per_block,
            dtype=dtype,
            layout=self.kernels.kv_layout,
            window=self.windows[layer],
        )
        if c.latent is None:
            return spec
        size = c.latent.rank + c.latent.rotary_size
        return replace(spec, head_size=size, layout=KV_LAYOUT_TOKEN_MAJOR, kv_factor=1)

    def forward(self, inputs: Inputs) -> Tensor:
        kernels, (residual, per_layer), x = self.kernels, self._embed(inputs), None
        last = self.layers[-1] if self.final_norm else None
        loras, wanted_loras = inputs.loras or (None, None)

        def only_wanted(x: Tensor | None, residual: Tensor) -> tuple[Tensor | None, Tensor]:
            return wanted_rows(x), kernels.take_rows(residual, inputs.logits_indices)

        def wanted_rows(x: Tensor | None) -> Tensor | None:
            return None if x is None else kernels.take_rows(x, inputs.logits_indices)

        for layer in self.layers:
            group, cache_layer = self.cache_places.get(layer.index, (0, 0))
            step = LayerStep(inputs, inputs.batches[group], cache_layer, loras, per_layer)
            if layer.attention and layer.attention_norm:
                x = layer.attention_norm(kernels, residual, x)  # apart, so that the last x is freed
                x = layer.attention(kernels, x, step)
            if layer.cross is not None:
                x = layer.cross(kernels, layer.cross.norm(kernels, residual, x), step)
            # After the last attention no token reads another, but experts' loads count them all.
            if layer is last and layer.index not in self.expert_loads:
                x, residual = only_wanted(x, residual)
                step = step._replace(loras=wanted_loras, per_layer=wanted_rows(per_layer))
            if layer.mlp and layer.mlp_norm:
                x = layer.mlp_norm(kernels, residual, x)
                x = layer.mlp(kernels, x, step)
            if layer.per_layer_input is not None:
                x = layer.per_layer_input(kernels, self._as_it_is(kernels, residual, x), step)
            if layer.scalar is not None and x is not None:
                kernels.add(residual, x)
                factors = layer.scalar.as_strided((len(residual), 1, 1), (0, 0, 0))
                x, residual = None, kernels.gate(residual[:, None], factors, "identity")
            if layer is last and layer.index in self.expert_loads:
                x, residual = only_wanted(x, residual)
            if inputs.embeddings and layer.index < len(inputs.deepstack):
                self._add_to_rows(residual, inputs.embeddings[0], inputs.deepstack[layer.index])
        if self.final_norm is not None:
            return self.final_norm(kernels, residual, x)
        if x is not None:
            kernels.add(residual, x)
        return residual

    def logits(self, hidden_states: Tensor, loras: LowRankBatch | None = None) -> Tensor:
        assert self.head is not None
        logits = self.kernels.linear(hidden_states, self.head)
        if loras is not None and self.head_site is not None:
            self.kernels.add_low_rank(logits, hidden_states, loras, self.head_site)
        if self.config.logit_soft_cap or self.config.logit_scale != 1:
            self.kernels.rescale(logits, self.config.logit_scale, self.config.logit_soft_cap)
        return logits

    def store_encoded(self, encoded: Tensor, batch: PagedBatch) -> None:
        """Compute and store cross-attention's KV for these rows of an encoder's output."""
        encoded = encoded.to(activation_dtype(self.kernels, self.dtype))
        for layer in self.layers:
            assert layer.cross is not None
            layer.cross.store(self.kernels, encoded, batch, layer.index)

    def angles_at(self, positions: Tensor) -> Tensor:
        """M-RoPE's `Inputs.angles`, from each token's time, row and column."""
        assert self.angles is not None
        sections = enumerate(self.config.rope_sections)
        axes = [index % 3 for index, size in sections for _ in range(size)]
        return self.angles.gather(0, positions[:, axes * 2])

    @property
    def _as_it_is(self) -> NoNorm:
        return NoNorm(activation_dtype(self.kernels, self.dtype))

    def _add_to_rows(self, residual: Tensor, indices: Tensor, values: Tensor) -> None:
        rows = self.kernels.take_rows(residual, indices)
        self.kernels.add(rows, values.to(residual.device, non_blocking=True))
        self.kernels.put_rows(residual, indices, rows)

    def _embed(self, inputs: Inputs) -> tuple[Tensor, Tensor | None]:
        """The first residual, and any per-layer embeddings."""
        kernels, per_layer = self.kernels, None
        if self.embedding is not None:
            embedded = self.embedding(kernels, inputs)
            if self.per_layer is not None:
                x = self._as_it_is(kernels, embedded)
                per_layer = self.per_layer(kernels, inputs.token_ids, x)
            if self.layers[0].index == 0:
                return embedded, per_layer
        assert inputs.residual is not None
        # A copy, since the layers add to it, and capturing a graph may run it once more.
        count = len(inputs.residual)
        all_rows = _count_to(1 << count.bit_length(), kernels.device)[:count]
        return kernels.take_rows(inputs.residual, all_rows), per_layer


def narrower(own: Window, asked: Window) -> Window:
    """The narrower window. A layer trained with one gets no sinks: it never saw that far back."""
    if not own.size:
        return asked
    if not 0 < asked.size < own.size:
        return own
    if own.is_chunked:
        raise SetupError(
            f"kv_cache_config.max_attention_window has {asked.size} for a layer that attends "
            f"within chunks of {own.size} tokens. It may not be less than that."
        )
    return Window(asked.size)


@functools.cache  # graphs hold its address
def _count_to(end: int, device: torch.device) -> Tensor:
    return torch.arange(end, dtype=torch.int32, device=device)
