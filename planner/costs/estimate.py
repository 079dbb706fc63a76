"""Costs from a model's config and a GPU's data sheet: memory or arithmetic bounds each part."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass

from ...core.config.parallel import ParallelConfig
from ...core.config.settings import WorkerSettings
from ...core.utils.errors import SetupError
from ...engine.runner.pool_size import MOST_GPU_BLOCKS, count_states
from ...models.config.checkpoint import find_config, model_of
from ...models.config.decoder_config import DecoderConfig
from ...models.config.parsing import decoder_config, read_config
from ...models.config.sharding import check_sharding
from ...models.config.wrappers.rule import is_native
from .hardware import GPUS_PER_HOST, Gpu
from .model import Costs, Curve, WorkerCosts

# None of these was measured. docs/benchmarking.md quotes the main ones.
_OF_FLOPS, _OF_BANDWIDTH = 0.6, 0.8
_LAYER_S = 30e-6  # its kernels' launches
_SUM_S = 15e-6  # the latency of one sum over ranks
_ROW_S = 15e-6  # the host's work for a token
_REQUEST_S, _CLAIM_S = 3e-3, 2e-3
_NETWORK_BYTES_PER_S = 25e9  # for each GPU
_RESERVED_BYTES = 3e9  # the CUDA context, graphs and activations

_FOUR_BIT_BYTES = 0.53  # with the scales and zeros
_STATE_ELEMENT_BYTES = 4
_RECURRENT_PROJECTIONS = {"conv": (4, 0), "gated_delta": (3, 2), "kda": (2, 1), "mamba2": (3, 1)}
"""Besides queries and keys: how many are as wide as the values, and how many give one number."""
_TOKEN_COUNTS = tuple(1 << power for power in range(15))
_LEAST_KV_TOKENS = 4096


@dataclass(frozen=True)
class Sizes:
    """Counts of weights or elements, over all layers. Norms and biases are too few to count."""

    shared: int
    """The layers' weights that every token uses."""
    experts: int
    chosen_share: float
    """The share of the experts that one token uses."""
    head: int
    embedding: int
    """Any per-layer embeddings, and the embedding unless it is tied to the head."""
    kv_per_head: int
    """The KV elements of one token and one head."""
    num_kv_heads: int
    products_per_pair: int
    """The multiplications for one query with one key and its value."""
    state_per_head: int
    """The elements of one sequence's recurrent state, for one head."""


def sizes_of(c: DecoderConfig) -> Sizes:
    width, num_matrices = c.hidden_size, 3 if c.is_gated else 2
    attention = kv = per_pair = 0
    for layer in c.attention_layers:
        own, size, _ = c.heads_of(layer)
        attention += width * (sum(map(math.prod, c.qkv_of(layer))) + c.num_heads * size)
        kv += 0 if c.borrows_kv(layer) else 2 * own * size
        per_pair += 2 * size
    num_attending, num_kv_heads = len(c.attention_layers), c.num_kv_heads
    kv //= num_kv_heads
    if latent := c.latent:
        queries, rank = c.num_heads * c.head_size, latent.query_rank
        kv, num_kv_heads = latent.rank + latent.rotary_size, 1
        expanded = c.num_heads * (c.head_size - latent.rotary_size + latent.value_size)
        attention = rank * (width + queries) if rank else width * queries
        attention += width * kv + latent.rank * expanded + c.num_heads * latent.value_size * width
        attention, kv, per_pair = (num_attending * n for n in (attention, kv, kv + latent.rank))
    mixing = state = 0
    if r := c.recurrent:
        num_wide, num_scalars = _RECURRENT_PROJECTIONS[r.kind]
        rows = 2 * r.key_size + num_wide * r.values_size + num_scalars * r.values_per_head
        mixing = len(r.layers) * r.num_heads * width * rows
        state = len(r.layers) * r.state_size
    inner, in_experts, chosen_share = sum(map(c.intermediate_size_of, c.dense_layers)), 0, 0.0
    per_layer = c.num_layers * c.per_layer_size  # three matrices and a table are this wide
    if experts := c.experts:
        inner += len(experts.layers) * experts.shared_size
        in_experts = len(experts.layers) * experts.num_experts * experts.intermediate_size
        chosen_share = experts.top_k / experts.num_experts
    return Sizes(
        shared=attention + mixing + width * (num_matrices * inner + 3 * per_layer),
        experts=num_matrices * width * in_experts,
        chosen_share=chosen_share,
        head=c.vocab_size * width,
        embedding=c.vocab_size * (per_layer + (0 if c.ties_embeddings else width)),
        kv_per_head=kv,
        num_kv_heads=num_kv_heads,
        products_per_pair=c.num_heads * per_pair,
        state_per_head=state,
    )


def estimate_costs(settings: WorkerSettings, gpu: Gpu, num_devices: int) -> Costs:
    checkpoint = find_config(model_of(settings))
    if not is_native((hf := read_config(checkpoint)).model_type):
        raise SetupError(
            f"--hardware needs a native family, and {settings.model} runs through transformers. "
            "Leave it out, to measure."
        )
    config = decoder_config(checkpoint, hf)
    estimates = (_Estimate(config, settings, gpu, each) for each in _layouts(config, num_devices))
    layouts = tuple(each.costs() for each in estimates if each.kv_tokens >= _LEAST_KV_TOKENS)
    if not layouts:
        raise SetupError(
            f"{settings.model} leaves no room for KV on {num_devices} of {gpu.title}, in any "
            "layout. Raise --devices, or quantize it."
        )
    note = (
        f"The estimate assumes {_OF_FLOPS:.0%} of the data sheet's arithmetic, "
        f"{_OF_BANDWIDTH:.0%} of its bandwidth, and {8 * _NETWORK_BYTES_PER_S / 1e9:.0f} Gb/s of "
        "RDMA for each GPU. It has not been checked against a GPU."
    )
    return Costs(settings.model, gpu.title, "cuda", "estimate", layouts, (note,))


def _layouts(config: DecoderConfig, num_devices: int) -> Iterator[ParallelConfig]:
    """Tensor parallelism within a host, and then stages of the widest that divides the model."""
    widest = ParallelConfig()
    for size in (1, 2, 4, GPUS_PER_HOST):
        with contextlib.suppress(SetupError):
            if size <= num_devices:
                check_sharding(config, ParallelConfig(size))
                yield (widest := ParallelConfig(size))
    for num_stages in (2, 4):
        with contextlib.suppress(SetupError):
            if widest.tensor_size * num_stages <= num_devices:
                check_sharding(config, layout := ParallelConfig(widest.tensor_size, num_stages))
                yield layout


class _Estimate:
    def __init__(
        self, config: DecoderConfig, settings: WorkerSettings, gpu: Gpu, layout: ParallelConfig
    ) -> None:
        self._config, self._settings, self._gpu, self._layout = config, settings, gpu, layout
        self._sizes = sizes = sizes_of(config)
        self._value_bytes = 4 if settings.dtype == "float32" else 2
        quantized_bytes = {"int8": 1, "int4": _FOUR_BIT_BYTES, None: self._value_bytes}
        self._weight_bytes = quantized_bytes[settings.quantization]
        # For one stage's ranks together.
        self._bytes_per_s = layout.tensor_size * _OF_BANDWIDTH * gpu.memory_gb_per_s * 1e9
        self._products_per_s = layout.tensor_size * _OF_FLOPS * gpu.tflops * 1e12 / 2
        if packing := config.packing:
            self._weight_bytes = packing.bits_per_weight / 8
        # Ranks that outnumber the KV heads each have a copy of one.
        element_bytes = self._value_bytes if settings.kv_cache_config.dtype == "auto" else 1
        num_heads = max(sizes.num_kv_heads, layout.tensor_size)
        self._kv_bytes = sizes.kv_per_head * num_heads * element_bytes
        num_heads = max(config.recurrent.num_heads, layout.tensor_size) if config.recurrent else 0
        self._state_bytes = sizes.state_per_head * num_heads * _STATE_ELEMENT_BYTES

    @property
    def num_states(self) -> int | None:
        if not self._state_bytes or (budget_bytes := self._budget_bytes) <= 0:
            return None
        block_bytes = self._kv_bytes * self._settings.kv_cache_config.tokens_per_block
        num_blocks = budget_bytes // block_bytes
        return count_states(self._settings, self._state_bytes, num_blocks, budget_bytes)

    @property
    def kv_tokens(self) -> int:
        size_bytes = self._budget_bytes - (self.num_states or 0) * self._state_bytes
        most = MOST_GPU_BLOCKS * self._settings.kv_cache_config.tokens_per_block
        return min(size_bytes // self._kv_bytes, most)

    @property
    def _budget_bytes(self) -> int:
        """For KV and states together."""
        sizes, config = self._sizes, self._settings.kv_cache_config
        free_bytes = self._layout.num_ranks * (self._gpu.memory_gb * 1e9 - _RESERVED_BYTES)
        free_bytes -= (sizes.shared + sizes.experts) * self._weight_bytes
        free_bytes -= (sizes.head + sizes.embedding) * self._value_bytes
        return int(free_bytes * config.free_gpu_memory_fraction)

    def costs(self) -> WorkerCosts:
        config, layout = self._config, self._layout
        pair_s = self._sizes.products_per_pair / self._products_per_s
        windows = [config.window_of(layer).size for layer in config.attention_layers]
        byte_s = 1 / (layout.num_ranks * _NETWORK_BYTES_PER_S)
        return WorkerCosts(
            by_tokens=Curve(_TOKEN_COUNTS, tuple(map(self._layers_s, _TOKEN_COUNTS))),
            by_sampled_rows=Curve(_TOKEN_COUNTS, tuple(map(self._head_s, _TOKEN_COUNTS))),
            key_s=max(pair_s, self._kv_bytes / self._bytes_per_s),
            pair_s=pair_s,
            by_pulled_tokens=Curve.line(
                _CLAIM_S + self._state_bytes * byte_s, self._kv_bytes * byte_s
            ),
            kv_tokens=self.kv_tokens,
            max_seq_len=self._settings.max_seq_len or config.default_seq_len,
            request_s=_REQUEST_S,
            tensor_parallel_size=layout.tensor_size,
            pipeline_parallel_size=layout.pipeline_size,
            window=max(windows),
            windowed_share=sum(map(bool, windows)) / len(windows),
            num_states=self.num_states,
        )

    def _layers_s(self, num_tokens: int) -> float:
        sizes, config, num_ranks = self._sizes, self._config, self._layout.tensor_size
        touched_share = 1 - (1 - sizes.chosen_share) ** num_tokens
        read_bytes = (sizes.shared + touched_share * sizes.experts) * self._weight_bytes
        num_products = num_tokens * (sizes.shared + sizes.chosen_share * sizes.experts)
        if config.packing and config.packing.method == "fp8" and self._gpu.has_fp8:
            num_products /= 2
        layer_s = _LAYER_S
        if num_ranks > 1:  # two sums, each of which goes round a ring twice
            size_bytes = (
                2 * (1 - 1 / num_ranks) * num_tokens * config.hidden_size * self._value_bytes
            )
            layer_s += 2 * (_SUM_S + size_bytes / (_OF_BANDWIDTH * self._gpu.link_gb_per_s * 0.5e9))
        bound_s = max(read_bytes / self._bytes_per_s, num_products / self._products_per_s)
        return bound_s + config.num_layers * layer_s

    def _head_s(self, num_rows: int) -> float:
        per_weight_s = max(self._value_bytes / self._bytes_per_s, num_rows / self._products_per_s)
        state_s = 2 * self._state_bytes / self._bytes_per_s  # a decode reads it and writes it
        return self._sizes.head * per_weight_s + num_rows * (_ROW_S + state_s)
