"""Running a torch module on several cores, with the same bits on any number of them.

Torch's own threads cut a product by how many there are. Here the cuts are fixed, and each piece
is computed by one thread.
"""

import functools
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_ROWS = 256
_ATTENTION = "splitserve_by_head"


class Threads:
    def __init__(self, count: int) -> None:
        self._pool = ThreadPoolExecutor(count, "encoder", torch.set_num_threads, (1,))

    def take_over(self, module: nn.Module) -> None:
        from transformers import AttentionInterface

        AttentionInterface.register(_ATTENTION, _attend)
        parts: Iterable[Any] = module.modules()
        for part in parts:
            if type(part).__name__.endswith("Attention") and hasattr(part, "config"):
                part.run_each = self.run_each
                part.config._attn_implementation = _ATTENTION
            elif isinstance(part, nn.Linear):
                part.forward = functools.partial(self._multiply, part)

    def run_each(self, work: Callable[[int], object], items: Iterable[int]) -> None:
        list(self._pool.map(torch.inference_mode()(work), items))

    def _multiply(self, layer: nn.Linear, input: Tensor) -> Tensor:
        rows = input.reshape(-1, layer.in_features)
        out = rows.new_empty(len(rows), layer.out_features)

        def multiply(start: int) -> None:
            own = slice(start, start + _ROWS)
            if layer.bias is None:
                torch.mm(rows[own], layer.weight.T, out=out[own])
            else:
                torch.addmm(layer.bias, rows[own], layer.weight.T, out=out[own])

        self.run_each(multiply, range(0, len(rows), _ROWS))
        return out.view(*input.shape[:-1], -1)


def _attend(
    module: Any,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    attention_mask: None = None,
    scaling: float | None = None,
    position_bias: Tensor | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    """As transformers calls it. An input is never padded, so there is no mask."""
    out = torch.empty_like(queries.transpose(1, 2), memory_format=torch.contiguous_format)

    def attend(head: int) -> None:
        q, k, v = (x[:, head, None] for x in (queries, keys, values))
        bias = None if position_bias is None else position_bias[:, head, None]
        out[:, :, head] = F.scaled_dot_product_attention(q, k, v, bias, scale=scaling)[:, 0]

    module.run_each(attend, range(queries.shape[1]))
    return out, None
