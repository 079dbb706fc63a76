"""Moving an encoder's heavy layers onto the native kernels.

They are faster than torch's, and give the same bits on any number of threads.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...kernels.cpu.backend import CpuKernels
from ...kernels.interface import BIAS_SLACK, Activation, KeySpans, PagedBatch
from ...kernels.paged_kv import CacheGroup, CacheSpec, PagedKv
from ..transformers_backend.weights import PackedWeight

_ATTENTION = "splitserve_whole"
_TOKENS_PER_BLOCK = 32
_ACTIVATIONS: dict[str, Activation] = {
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
}


class CpuLayers:
    """Matrices, keys and values get `dtype`, as a decoder's do. The rest stays float32."""

    def __init__(self, kernels: CpuKernels, dtype: torch.dtype) -> None:
        self._kernels, self._dtype = kernels.for_another_thread(), dtype
        self._batch_of = functools.lru_cache(1)(self._make_batch)

    def replace_layers(self, module: nn.Module) -> None:
        from transformers import AttentionInterface

        AttentionInterface.register(_ATTENTION, lambda own, *args, **kw: own.attend(*args, **kw))
        parts: list[Any] = list(module.modules())
        for part in parts:
            if (kind := type(part).__name__) == "Linear":
                weight = part.weight.data.to(self._dtype)
                del part.weight
                part.weight = PackedWeight(weight, self._kernels, None)
            elif kind == "LayerNorm":
                part.forward = _by_rows(self._norm, part)
            elif kind in _ACTIVATIONS:
                part.forward = _by_rows(self._kernels.activate, _ACTIVATIONS[kind], False)
            elif kind.endswith("Attention") and hasattr(part, "config"):
                part.attend, part.config._attn_implementation = self._attend, _ATTENTION

    def free_memory(self) -> None:
        """Inputs differ too much in size for their working memory to be worth keeping."""
        self._kernels.free_activations()
        self._batch_of.cache_clear()

    def _norm(self, rows: Tensor, layer: nn.LayerNorm) -> Tensor:
        return self._kernels.add_norm(None, rows, layer.weight, layer.eps, bias=layer.bias)

    def _attend(self, *tensors: Tensor, **options: Any) -> tuple[Tensor, None]:
        """Attention for transformers. An input is never padded, so each token sees all others."""
        _, num_heads, count, size = tensors[0].shape
        # A KV head that several queries share is repeated for each.
        heads = (x[0, :, None].expand(-1, num_heads // len(x[0]), -1, -1) for x in tensors[:3])
        qkv = torch.stack([each.flatten(0, 1).transpose(0, 1) for each in heads], 1).flatten(1)
        batch, lines = self._batch_of(count, num_heads, size), ()
        if (bias := options.get("position_bias")) is not None:
            lines = F.pad(bias[0].flatten(1), (0, BIAS_SLACK)), batch.positions * count
        spans = KeySpans(batch.token_rows, batch.token_rows + (count - 1), *lines)
        self._kernels.rotary_cache_write(qkv, qkv.new_empty(0, 0), None, batch, 0)
        out = self._kernels.span_attention(
            qkv, spans, batch, 0, options.get("scaling") or size**-0.5
        )
        return out.view(1, count, num_heads, size), None

    def _make_batch(self, count: int, num_heads: int, size: int) -> PagedBatch:
        """One sequence, in row 0, with a pool of its own that each layer overwrites."""
        group = CacheGroup(CacheSpec(num_heads, size, _TOKENS_PER_BLOCK, self._dtype))
        kv = PagedKv.allocate(group, num_blocks := -(-count // _TOKENS_PER_BLOCK))
        positions, table = (torch.arange(n, dtype=torch.int32) for n in (count, num_blocks))
        ends = torch.tensor([0, count], dtype=torch.int32)
        return PagedBatch(kv, table[None], positions, torch.zeros_like(positions), ends)


def _by_rows(kernel: Callable[..., Tensor], *others: object) -> Callable[[Tensor], Tensor]:
    return lambda x: kernel(x.reshape(-1, x.shape[-1]).contiguous(), *others).view(x.shape)
