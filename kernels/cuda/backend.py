"""The `Kernels` interface on a GPU: cuBLAS for plain products, and Triton for all else."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from splitserve.v1.kv_transfer_pb2 import KV_LAYOUT_TOKEN_MAJOR, KvLayout

from ...core.utils.errors import SetupError
from ..interface import (
    Activation,
    ClampedSwiglu,
    JoinedLinear,
    Linear,
    LinearStack,
    PagedBatch,
    QuantizedLinear,
    num_query_heads,
)
from ..low_rank import LowRankBatch
from ..paged_kv import CacheGroup, PagedKv
from ..quantization import QuantizedMatrix
from ..reference import ReferenceKernels
from . import recurrent, sampling
from .attention import across_heads, rotary
from .attention.decode import decode_attention
from .attention.latent import latent_attention
from .attention.ragged import ragged_attention
from .attention.span import span_attention
from .blocks import move_blocks
from .common import elementwise, gates
from .common.chip import FIRST_WITH_FP8, Chip
from .gemm import packing
from .gemm.codes import embed_codes
from .gemm.experts import ExpertMixer
from .gemm.low_rank import add_low_rank
from .gemm.matmul import Matmul
from .graphs import CudaGraphPool
from .routing import route

MAX_HEAD_SIZE = 512
MAX_LATENT_SIZE = 512 + 64
_LOGITS_AT_ONCE = 1 << 24  # torch takes over 20 bytes for each that it masks or ranks


class TritonKernels:
    """Activations have the model's dtype. The residual stream and every sum are float32.

    On the CPU the kernels run in Triton's interpreter, which is only good for tests.
    """

    name = "triton"
    kv_layout = KV_LAYOUT_TOKEN_MAJOR

    # The ops that are launched alike on every chip
    stack = staticmethod(packing.stack)
    add_norm = staticmethod(elementwise.add_norm)
    add = staticmethod(elementwise.add)
    rescale = staticmethod(elementwise.rescale)
    activate = staticmethod(elementwise.activate)
    concatenate = staticmethod(gates.concatenate)
    gate = staticmethod(gates.gate)
    gated_norm = staticmethod(gates.gated_norm)
    causal_conv = staticmethod(recurrent.causal_conv)
    scan = staticmethod(recurrent.scan)
    mean_squares = staticmethod(across_heads.mean_squares)
    norm_across_heads = staticmethod(across_heads.norm_across_heads)
    rotary_cache_write = staticmethod(rotary.rotary_cache_write)
    latent_cache_write = staticmethod(rotary.latent_cache_write)
    span_attention = staticmethod(span_attention)
    route = staticmethod(route)
    sample = staticmethod(sampling.sample)
    log_probs = staticmethod(sampling.log_probs)

    def __init__(
        self, device: torch.device, is_batch_invariant: bool, chip: Chip | None = None
    ) -> None:
        """With a `chip`, it launches what it would on that one."""
        self.device = device
        self.is_batch_invariant = is_batch_invariant
        self._chip = chip or Chip.of(device)
        self._graphs = CudaGraphPool() if device.type == "cuda" else None
        self._matmul = Matmul(self._chip, is_batch_invariant)
        self._mixer = ExpertMixer(self._chip, is_batch_invariant)
        self._torch = ReferenceKernels(device)  # for ops that only compare or copy, exactly
        self.put_rows, self.panels = self._torch.put_rows, self._torch.panels

    def check_model(self, dtype: torch.dtype, head_size: int) -> None:
        if head_size > MAX_HEAD_SIZE:
            raise SetupError(
                f"The model's heads have {head_size} elements; a GPU takes {MAX_HEAD_SIZE}."
            )
        if dtype == torch.bfloat16 and self.device.type == "cpu":
            raise SetupError("Triton's interpreter cannot multiply bfloat16. Set dtype to float16.")

    def check_cache(self, group: CacheGroup) -> None:
        if group.spec.dtype == torch.float8_e4m3fn and not self._chip.has_fp8:
            raise SetupError(
                f"kv_cache_config.dtype: fp8 needs compute capability {FIRST_WITH_FP8 / 10}, and "
                f"this GPU has {self._chip.capability / 10}. Use int8, which is as small."
            )
        is_latent = group.spec.kv_factor == 1 and not group.spec.is_recurrent
        if is_latent and (size := group.spec.head_size) > MAX_LATENT_SIZE:
            raise SetupError(
                f"The model's latents have {size} elements; a GPU takes {MAX_LATENT_SIZE}."
            )

    def pack(
        self, weight: Tensor, bias: Tensor | None = None, scales: Tensor | None = None
    ) -> Linear:
        bias_dtype = weight.dtype if scales is None else torch.float32
        bias = None if bias is None else self.pack_norm(bias.to(bias_dtype))
        scales = None if scales is None else self.pack_norm(scales)
        return Linear(self.pack_norm(weight), bias, weight.shape[0], weight.shape[1], scales)

    def pack_quantized(
        self, matrix: QuantizedMatrix, dtype: torch.dtype, bias: Tensor | None = None
    ) -> QuantizedLinear:
        return packing.pack_quantized(matrix, dtype, bias, self.device, self._chip.has_fp8)

    def pack_norm(self, weight: Tensor) -> Tensor:
        # On the CPU it may map a file. On a GPU it is a copy already, and may be gigabytes.
        return weight.to(self.device, copy=weight.is_cpu).contiguous()

    def embed(self, token_ids: Tensor, table: Linear) -> Tensor:
        if isinstance(table, QuantizedLinear):
            return embed_codes(token_ids, table)
        return elementwise.take_rows(table.weight, token_ids, torch.float32, table.scales)

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return elementwise.take_rows(x, rows, x.dtype)

    def linear(self, x: Tensor, layer: Linear) -> Tensor:
        if isinstance(layer, JoinedLinear):
            return torch.cat([self.linear(x, part) for part in layer.parts], dim=1)
        if layer.scales is None:
            x = x.to(layer.weight.dtype)  # a router's may be float32 in any model
        if layer.scales is not None or self.is_batch_invariant:
            return self._matmul(x, [layer])
        return F.linear(x, layer.weight, layer.bias)

    def add_low_rank(self, out: Tensor, x: Tensor, batch: LowRankBatch, site: int) -> None:
        add_low_rank(out, x, batch, site, self._chip)

    def linear_by_head(self, x: Tensor, stack: LinearStack) -> Tensor:
        return self._matmul(x, stack.members)

    def attention(
        self,
        qkv: Tensor,
        batch: PagedBatch,
        layer: int,
        scale: float,
        soft_cap: float = 0.0,
        sink_logits: Tensor | None = None,
    ) -> Tensor:
        out = qkv.new_empty(len(qkv), num_query_heads(qkv, batch) * batch.kv.spec.head_size)
        arguments = qkv, out, batch, layer, scale, soft_cap, sink_logits
        if num_decodes := self._num_split(batch):
            decode_attention(*arguments, self._chip.num_multiprocessors)
        if num_decodes < len(qkv):
            ragged_attention(*arguments, num_decodes, self.is_batch_invariant)
        return out

    def latent_attention(
        self,
        absorbed: Tensor,
        queries: Tensor,
        num_heads: int,
        batch: PagedBatch,
        layer: int,
        scale: float,
    ) -> Tensor:
        arguments = (absorbed, queries, num_heads, batch, layer, scale)
        return latent_attention(*arguments, self._num_split(batch), self._chip)

    def _num_split(self, batch: PagedBatch) -> int:
        """How many sequences take split-KV decoding. Batch invariance needs one kernel for all."""
        return 0 if self.is_batch_invariant else batch.num_decodes

    def mix_experts(
        self,
        x: Tensor,
        expert_ids: Tensor,
        weights: Tensor,
        gate_up: LinearStack,
        down: LinearStack,
        first_expert: int,
        activation: Activation | ClampedSwiglu = "silu",
        weighs_inputs: bool = False,
    ) -> Tensor:
        stacks = gate_up, down, first_expert
        return self._mixer(x, expert_ids, weights, *stacks, activation, weighs_inputs)

    def capture(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        return self._graphs.capture(function) if self._graphs else function

    def rank(self, logits: Tensor, token_ids: Tensor, num_top: int) -> tuple[Tensor, Tensor]:
        count = _lines_at_once(logits)
        slices = zip(logits.split(count), token_ids.split(count), strict=True)
        ranks, tops = zip(*(self._torch.rank(*each, num_top) for each in slices), strict=True)
        return torch.cat(ranks), torch.cat(tops)

    def mask(self, logits: Tensor, lines: Tensor, masks: Tensor) -> None:
        count = _lines_at_once(logits)
        for each in zip(lines.split(count), masks.split(count), strict=True):
            self._torch.mask(logits, *each)

    def gather_blocks(self, kv: PagedKv, block_ids: Tensor, staging: Tensor) -> None:
        move_blocks(kv, block_ids, staging, self.kv_layout, is_gather=True)

    def scatter_blocks(
        self, kv: PagedKv, block_ids: Tensor, staging: Tensor, layout: KvLayout
    ) -> None:
        move_blocks(kv, block_ids, staging, layout, is_gather=False)


def _lines_at_once(logits: Tensor) -> int:
    return max(1, _LOGITS_AT_ONCE // logits.shape[1])
