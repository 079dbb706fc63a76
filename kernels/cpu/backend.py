"""The native CPU backend: tensors in, pointers out. The arithmetic is in csrc/."""

import ctypes
from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from splitserve.v1.kv_transfer_pb2 import KV_LAYOUT_PACKED, KvLayout

from ...core.utils.errors import SetupError
from ..interface import (
    Activation,
    HeadNorm,
    KeySpans,
    LatentRotary,
    Linear,
    LinearStack,
    PagedBatch,
    QuantizedLinear,
    Routing,
    num_query_heads,
)
from ..low_rank import LowRankBatch
from ..memory import CPU
from ..paged_kv import CacheGroup, PagedKv
from ..quantization import QuantizedMatrix
from .activations import Activations
from .graph import CpuGraph
from .logits import CpuLogits
from .native import (
    ACTIVATION_CODES,
    DTYPE_CODES,
    PagedBatchStruct,
    address,
    describe_batch,
    load_library,
)
from .packing import Packer, describe_matrix, stack_matrices


class CpuKernels(CpuLogits):
    """Activations are float32, and so is every sum. No result depends on the batch."""

    device = CPU
    kv_layout = KV_LAYOUT_PACKED

    def __init__(self, instruction_set: str, num_threads: int) -> None:
        self.name = f"cpu-{instruction_set}"
        self._library = load_library(instruction_set)
        self._library.set_num_threads(num_threads)
        self._num_threads = num_threads
        self._packer = Packer(self._library.panel_columns(), self._library.vector_lanes())
        self._native: ctypes.CDLL | CpuGraph = (
            self._library
        )  # these two are a tape's while it records
        self._empty: Callable[[int, int], Tensor] = Activations().empty
        self._tapes_memory = Activations()  # apart, since playing one overwrites all that is spare
        self._structs = WeakKeyDictionary[PagedBatch, PagedBatchStruct]()

    def for_another_thread(self) -> "CpuKernels":
        """It has the same helper threads, in each call that finds them free."""
        return CpuKernels(self.name.removeprefix("cpu-"), self._num_threads)

    def free_activations(self) -> None:
        self._empty = Activations().empty

    def pin_threads(self, cores: Sequence[int]) -> None:
        """Keep each thread on a core of its own. The first is the thread that calls this."""
        for index, core in enumerate(cores):
            self._library.pin_thread(index, core)

    def check_model(self, dtype: torch.dtype, head_size: int) -> None:
        pass

    def check_cache(self, group: CacheGroup) -> None:
        if group.spec.kv_factor == 1 and (group.spec.is_quantized or group.window.size):
            raise SetupError("Latent attention works with neither eight-bit KV nor a window.")
        if group.spec.dtype not in DTYPE_CODES:
            raise SetupError("kv_cache_config.dtype: fp8 needs a GPU. On a CPU, use int8.")

    def pack(
        self, weight: Tensor, bias: Tensor | None = None, scales: Tensor | None = None
    ) -> Linear:
        return self._packer.plain(weight, bias, scales)

    def pack_quantized(
        self, matrix: QuantizedMatrix, dtype: torch.dtype, bias: Tensor | None = None
    ) -> QuantizedLinear:
        return self._packer.quantized(matrix, dtype, bias)

    def stack(self, layers: Sequence[Linear]) -> LinearStack:
        return stack_matrices(layers)

    def panels(self, layer: Linear) -> Tensor:
        return layer.weight.transpose(1, 2)

    def pack_norm(self, weight: Tensor) -> Tensor:
        return weight.to(torch.float32, copy=True)

    def embed(self, token_ids: Tensor, table: Linear) -> Tensor:
        out = self._empty(len(token_ids), table.in_features)
        pointers = map(address, (token_ids, table.weight, table.scales, out))
        self._native.embed(*pointers, *out.shape, DTYPE_CODES[table.weight.dtype])
        return out

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        out = self._empty(len(rows), x.shape[1])
        self._native.take_rows(x.data_ptr(), rows.data_ptr(), out.data_ptr(), *out.shape)
        return out

    def put_rows(self, x: Tensor, rows: Tensor, values: Tensor) -> None:
        self._native.put_rows(x.data_ptr(), rows.data_ptr(), values.data_ptr(), *values.shape)

    def linear(self, x: Tensor, layer: Linear) -> Tensor:
        num_rows = x.shape[0]
        out = self._empty(num_rows, layer.out_features)
        self._native.linear(x.data_ptr(), out.data_ptr(), num_rows, *describe_matrix(layer))
        return out

    def add_low_rank(self, out: Tensor, x: Tensor, batch: LowRankBatch, site: int) -> None:
        slots = batch.slots
        own = (t.data_ptr() + site * t.stride(0) * t.itemsize for t in (slots.table, slots.scales))
        pointers = *map(address, (x, out, batch.token_slots)), *own, slots.memory.data_ptr()
        self._native.add_low_rank(
            *pointers, *x.shape, out.shape[1], DTYPE_CODES[slots.memory.dtype]
        )

    def linear_by_head(self, x: Tensor, stack: LinearStack) -> Tensor:
        (num_rows, width), num_heads = x.shape, len(stack.members)
        out = self._empty(num_rows, num_heads * stack.members[0].out_features)
        pointers = map(address, (x, stack.table, out))
        self._native.linear_by_head(*pointers, num_rows, num_heads, width // num_heads)
        return out

    def add_norm(
        self,
        x: Tensor | None,
        residual: Tensor,
        weight: Tensor,
        eps: float,
        offset: float = 0.0,
        bias: Tensor | None = None,
    ) -> Tensor:
        out = self._empty(*residual.shape)
        pointers = map(address, (x, residual, weight, bias, out))
        self._native.add_norm(*pointers, *out.shape, eps, offset)
        return out

    def add(self, total: Tensor, x: Tensor) -> None:
        self._native.add_rows(total.data_ptr(), x.data_ptr(), *total.shape)

    def rescale(self, x: Tensor, factor: float = 1.0, soft_cap: float = 0.0) -> None:
        self._native.rescale(x.data_ptr(), *x.shape, factor, soft_cap)

    def rotary_cache_write(
        self, qkv: Tensor, angles: Tensor, norm: HeadNorm | None, batch: PagedBatch, layer: int
    ) -> None:
        norm_arguments = (None, None, 0.0, 0.0)
        if norm is not None:
            weights = norm.query_weight.data_ptr(), norm.key_weight.data_ptr()
            norm_arguments = (*weights, norm.eps, norm.offset)
        self._native.rotary_cache_write(
            qkv.data_ptr(),
            angles.data_ptr(),
            angles.shape[1],
            *norm_arguments,
            self._describe(batch),
            layer,
            num_query_heads(qkv, batch),
        )

    def attention(
        self, qkv: Tensor, batch: PagedBatch, layer: int, scale: float, soft_cap: float = 0.0
    ) -> Tensor:
        num_heads = num_query_heads(qkv, batch)
        out = self._empty(qkv.shape[0], num_heads * batch.kv.spec.head_size)
        self._native.paged_attention(
            qkv.data_ptr(), out.data_ptr(), self._describe(batch), layer, num_heads, scale, soft_cap
        )
        return out

    def span_attention(
        self, queries: Tensor, spans: KeySpans, batch: PagedBatch, layer: int, scale: float
    ) -> Tensor:
        (num_rows, width), group = queries.shape, batch.kv.group
        out = self._empty(num_rows, group.spec.num_kv_heads * group.spec.head_size)
        own = map(address, (queries, out, spans.firsts, spans.lasts, spans.bias, spans.bias_starts))
        sizes = layer, width // group.spec.head_size, spans.bias_stride
        self._native.span_attention(*own, self._describe(batch), *sizes, scale)
        return out

    def latent_cache_write(
        self, queries: Tensor, latents: Tensor, rotary: LatentRotary, batch: PagedBatch, layer: int
    ) -> None:
        self._native.latent_cache_write(
            *map(address, (queries, latents, rotary.angles)),
            rotary.angles.shape[1],
            rotary.is_interleaved,
            rotary.norm_weight.data_ptr(),
            rotary.eps,
            self._describe(batch),
            layer,
            rotary.num_heads,
            queries.shape[1] // rotary.num_heads,
        )

    def latent_attention(
        self,
        absorbed: Tensor,
        queries: Tensor,
        num_heads: int,
        batch: PagedBatch,
        layer: int,
        scale: float,
    ) -> Tensor:
        out = self._empty(*absorbed.shape)
        pointers = *map(address, (absorbed, queries, out)), self._describe(batch)
        head_sizes = (x.shape[1] // num_heads for x in (absorbed, queries))
        self._native.latent_attention(*pointers, layer, num_heads, *head_sizes, scale)
        return out

    def activate(self, x: Tensor, activation: Activation, is_gated: bool) -> Tensor:
        num_rows, width = x.shape
        out = self._empty(num_rows, width // 2 if is_gated else width)
        code = ACTIVATION_CODES[activation]
        self._native.activate(x.data_ptr(), out.data_ptr(), *out.shape, code, is_gated)
        return out

    def route(
        self, logits: Tensor, routing: Routing, load: Tensor, positions: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        shape = logits.shape[0], routing.top_k
        expert_ids, weights = self._empty(*shape).view(torch.int32), self._empty(*shape)
        self._native.route(
            *map(address, (logits, routing.bias, positions, load, expert_ids, weights)),
            *logits.shape,
            routing.top_k,
            routing.scoring == "softmax",
            routing.num_groups,
            routing.top_groups,
            routing.experts_per_group_score,
            routing.normalizes,
            routing.scale,
        )
        return expert_ids, weights

    def mix_experts(
        self,
        x: Tensor,
        expert_ids: Tensor,
        weights: Tensor,
        gate_up: LinearStack,
        down: LinearStack,
        first_expert: int,
    ) -> Tensor:
        out = self._empty(*x.shape)
        pointers = map(address, (x, expert_ids, weights, gate_up.table, down.table, out))
        sizes = *x.shape, down.members[0].in_features, expert_ids.shape[1]
        self._native.mix_experts(*pointers, *sizes, first_expert, len(down.members))
        return out

    def capture(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        tape = CpuGraph(self._library, inputs=function)
        own_empty, self._native, self._empty = self._empty, tape, self._tapes_memory.empty
        try:
            out = function()
        finally:
            self._native, self._empty = self._library, own_empty

        def play() -> Tensor:
            tape.play()
            return out

        return play

    def gather_blocks(self, kv: PagedKv, block_ids: Tensor, staging: Tensor) -> None:
        kv.gather(block_ids, staging)

    def scatter_blocks(
        self, kv: PagedKv, block_ids: Tensor, staging: Tensor, layout: KvLayout
    ) -> None:
        kv.scatter(block_ids, staging, layout)

    def _describe(self, batch: PagedBatch) -> int:
        """The address of the batch as a C struct, which lasts as long as the batch does."""
        if batch not in self._structs:
            self._structs[batch] = describe_batch(batch)
            if isinstance(
                self._native, CpuGraph
            ):  # the function that it records may have made this
                self._native.inputs.append(batch)
        return ctypes.addressof(self._structs[batch])
