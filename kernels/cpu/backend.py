"""The native CPU backend: tensors in, pointers out. The arithmetic is in csrc/."""

import contextlib
import ctypes
from collections.abc import Callable, Iterator, Mapping, Sequence
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from splitserve.v1.kv_transfer_pb2 import KV_LAYOUT_PACKED

from ...core.utils.errors import SetupError
from ..interface import (
    L2_NORM_EPS,
    PLAIN_ROTARY,
    Activation,
    ClampedSwiglu,
    Conv,
    GatedNorm,
    HeadNorm,
    JoinedLinear,
    KeySpans,
    LatentRotary,
    Linear,
    LinearStack,
    PagedBatch,
    QuantizedLinear,
    RotaryOptions,
    Routing,
    SamplingTable,
    Scan,
    are_gated,
    num_query_heads,
)
from ..low_rank import LowRankBatch
from ..memory import CPU, Activations, Arena
from ..paged_kv import CacheGroup, gather_blocks, scatter_blocks
from .graph import CpuGraph
from .native import (
    ACTIVATION_CODES,
    DTYPE_CODES,
    PagedBatchStruct,
    address,
    describe_batch,
    describe_heads,
    load_library,
)
from .packing import PanelPacker, describe_matrix, stack_matrices


class CpuKernels:
    """Activations are float32, and so is every sum. No result depends on the batch."""

    device = CPU
    kv_layout = KV_LAYOUT_PACKED
    stack = staticmethod(stack_matrices)
    gather_blocks = staticmethod(gather_blocks)
    scatter_blocks = staticmethod(scatter_blocks)

    def __init__(self, instruction_set: str, num_threads: int | None) -> None:
        """With no `num_threads`, the library's thread pool stays as it is."""
        self.name = f"cpu-{instruction_set}"
        self._library = load_library(instruction_set)
        if num_threads:
            self._library.set_num_threads(num_threads)
        self._num_threads = num_threads or 1
        self._packer = packer = PanelPacker(self._library)
        self.pack, self.pack_quantized = packer.pack, packer.pack_quantized
        self.blank_int4, self.panel_layout = packer.blank_int4, packer.layout
        self._others_busy_s: Callable[[], float] = float
        self.yield_core: Callable[[], None] = self._library.yield_core
        # During a capture, `_native` is the graph and `_empty` allocates from `_graph_memory`.
        self._native: ctypes.CDLL | CpuGraph = self._library
        self._empty: Callable[[int, int], Tensor] = Activations().empty
        self._graph_memory = Activations()  # apart, since a replay overwrites all that is spare
        self._structs = WeakKeyDictionary[PagedBatch, PagedBatchStruct]()

    def for_another_thread(self) -> "CpuKernels":
        """A second backend on the same thread pool, which a call uses if it is free."""
        return CpuKernels(self.name.removeprefix("cpu-"), None)

    def free_activations(self) -> None:
        self._empty = Activations().empty

    def pin_threads(self, cores: Sequence[int]) -> None:
        """Keep each thread on a core of its own. The first is the thread that calls this."""
        for index, core in enumerate(cores):
            self._library.pin_thread(index, core)

    def borrow_cores(
        self,
        num_own: int,
        users: Mapping[int, ctypes.c_int64],
        worker: int,
        others_busy_s: Callable[[], float] = float,
    ) -> None:
        """Add a thread on each of these cores, which works only while its user is `worker`."""
        self._num_threads, self._others_busy_s = num_own + len(users), others_busy_s
        self._library.set_num_threads(self._num_threads)
        self._users = users  # the threads read their memory
        for index, (core, user) in enumerate(users.items(), start=num_own):
            self._library.pin_thread(index, core)
            self._library.borrow_core(index, ctypes.addressof(user), worker)

    def others_busy_s(self) -> float:
        """See `CoreLender`. It is 0 unless it borrows cores."""
        return self._others_busy_s()

    def core_share(self) -> float:
        """The part of its threads that have a core now."""
        return self._library.count_working_threads() / self._num_threads

    @contextlib.contextmanager
    def packing_into(self, arena: Arena) -> Iterator[None]:
        own, self._packer.arena = self._packer.arena, arena
        try:
            yield
        finally:
            self._packer.arena = own

    def check_model(self, dtype: torch.dtype, head_size: int) -> None:
        pass

    def check_cache(self, group: CacheGroup) -> None:
        if group.spec.kv_factor == 1 and (group.spec.is_quantized or group.window.size):
            raise SetupError("Latent attention works with neither eight-bit KV nor a window.")
        if group.spec.dtype not in DTYPE_CODES:
            raise SetupError("kv_cache_config.dtype: fp8 needs a GPU. On a CPU, use int8.")

    def panels(self, layer: Linear) -> Tensor:
        return layer.weight.transpose(1, 2)

    def pack_norm(self, weight: Tensor) -> Tensor:
        return weight.to(torch.float32, copy=True)

    def embed(self, token_ids: Tensor, table: Linear) -> Tensor:
        out = self._empty(len(token_ids), table.in_features)
        if isinstance(table, QuantizedLinear):
            coding = ctypes.addressof(table.description)
            pointers = address(token_ids), address(table.weight), coding, address(out)
            self._native.embed_codes(*pointers, *out.shape)
        else:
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
        shape = x.shape[0], layer.out_features
        start = (out := self._empty(*shape)).data_ptr()
        for part in layer.parts if isinstance(layer, JoinedLinear) else (layer,):
            self._native.linear(x.data_ptr(), start, *shape, *describe_matrix(part))
            start += part.out_features * out.itemsize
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

    def mean_squares(self, qkv: Tensor, norm: HeadNorm, num_parts: int) -> Tensor:
        out = self._empty(len(qkv), 2)
        self._native.mean_squares(*map(address, (qkv, out)), *qkv.shape, *norm.sizes, num_parts)
        return out

    def norm_across_heads(self, qkv: Tensor, means: Tensor, norm: HeadNorm) -> None:
        self._native.norm_across_heads(
            *(qkv.data_ptr(), means.data_ptr(), *qkv.shape, *norm.sizes),
            *(norm.query_weight.data_ptr(), norm.key_weight.data_ptr(), norm.eps, norm.offset),
        )

    def rotary_cache_write(
        self,
        qkv: Tensor,
        angles: Tensor,
        norm: HeadNorm | None,
        batch: PagedBatch,
        layer: int,
        options: RotaryOptions = PLAIN_ROTARY,
    ) -> None:
        norm_arguments = (None, None, 0.0, 0.0, False)
        if norm is not None:
            weights = norm.query_weight.data_ptr(), norm.key_weight.data_ptr()
            norm_arguments = (*weights, norm.eps, norm.offset, norm.norms_values)
        self._native.rotary_cache_write(
            qkv.data_ptr(),
            angles.data_ptr(),
            angles.shape[1],
            *norm_arguments,
            self._describe(batch),
            layer,
            num_query_heads(qkv, batch),
            *(options.is_interleaved, address(options.query_scales), options.stores),
        )

    def attention(
        self,
        qkv: Tensor,
        batch: PagedBatch,
        layer: int,
        scale: float,
        soft_cap: float = 0.0,
        sink_logits: Tensor | None = None,
    ) -> Tensor:
        num_heads = num_query_heads(qkv, batch)
        out = self._empty(qkv.shape[0], num_heads * batch.kv.spec.head_size)
        self._native.paged_attention(
            *(qkv.data_ptr(), out.data_ptr(), self._describe(batch), layer, num_heads),
            *(scale, soft_cap, address(sink_logits)),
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

    def concatenate(self, *parts: Tensor) -> Tensor:
        widths = [part.shape[1] * part.shape[2] for part in parts]
        out = self._empty(len(parts[0]), sum(widths))
        for columns, part in zip(out.split(widths, dim=1), parts, strict=True):
            to = columns.data_ptr(), out.shape[1]
            self._native.gate_heads(*describe_heads(part), *(0,) * 5, *to, *part.shape)
        return out

    def gate(self, x: Tensor, gates: Tensor, activation: Activation) -> Tensor:
        out = self._empty(len(x), x.shape[1] * x.shape[2])
        gating = *describe_heads(gates), gates.shape[2] > 1, ACTIVATION_CODES[activation]
        self._native.gate_heads(*describe_heads(x), *gating, out.data_ptr(), out.shape[1], *x.shape)
        return out

    def gated_norm(self, x: Tensor, gates: Tensor, norm: GatedNorm) -> Tensor:
        out = self._empty(*x.shape)
        self._native.gated_norm(
            *(x.data_ptr(), *describe_heads(gates), out.data_ptr(), *gates.shape),
            *(norm.weight.data_ptr(), len(norm.weight), norm.group_size, norm.eps),
            *(ACTIVATION_CODES[norm.activation], norm.gates_first),
        )
        return out

    def causal_conv(self, x: Tensor, conv: Conv, batch: PagedBatch, layer: int) -> Tensor:
        out = self._empty(len(x), len(conv.weight))
        self._native.causal_conv(
            *(*describe_heads(x), x.shape[2], *map(address, (out, conv.weight, conv.bias))),
            *(conv.weight.shape[1], ACTIVATION_CODES[conv.activation], conv.offset),
            *self._describe_states(batch, layer),
        )
        return out

    def scan(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        steps: Tensor,
        betas: Tensor | None,
        rule: Scan,
        batch: PagedBatch,
        layer: int,
    ) -> Tensor:
        (num_tokens, num_heads, _), num_values = steps.shape, len(rule.log_rates)
        decays, strengths = (self._empty(num_tokens, n) for n in (len(rule.step_bias), num_values))
        self._native.scan_factors(
            *(*describe_heads(steps), *describe_heads(betas)),
            *map(address, (rule.log_rates, rule.step_bias, decays, strengths)),
            *(*steps.shape, num_values // num_heads),
        )
        if betas is not None:
            queries = self._normalized(queries, rule.key_size, rule.key_size**-0.5)
            keys = self._normalized(keys, rule.key_size, 1.0)
        out = self._empty(*values.shape)
        self._native.scan(
            *map(address, (queries, keys, values, decays, strengths, rule.skips, out)),
            *(rule.key_size, rule.value_size, num_values // num_heads),
            *(len(rule.step_bias) // num_values, *self._describe_states(batch, layer)),
        )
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
            address(routing.expert_scales),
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
        activation: Activation | ClampedSwiglu = "silu",
        weighs_inputs: bool = False,
    ) -> Tensor:
        out = self._empty(*x.shape)
        pointers = map(address, (x, expert_ids, weights, gate_up.table, down.table, out))
        sizes = *x.shape, down.members[0].in_features, expert_ids.shape[1]
        name, *clamp = (activation, 0, 0) if isinstance(activation, str) else ("silu", *activation)
        kind = ACTIVATION_CODES[name], are_gated(gate_up, down), *clamp, weighs_inputs
        self._native.mix_experts(*pointers, *sizes, first_expert, len(down.members), *kind)
        return out

    def capture(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        graph = CpuGraph(self._library, inputs=function)
        own_empty, self._native, self._empty = self._empty, graph, self._graph_memory.empty
        try:
            out = function()
        finally:
            self._native, self._empty = self._library, own_empty

        def replay() -> Tensor:
            graph.replay()
            return out

        return replay

    def sample(
        self,
        logits: Tensor,
        table: SamplingTable,
        rows: Tensor,
        positions: Tensor,
        margins: Tensor | None = None,
    ) -> Tensor:
        """`margins` get how far each token's logit could have fallen before another won."""
        token_ids = torch.empty_like(rows)
        settings = (table.temperature, table.top_k, table.top_p, table.min_p, table.noise_key)
        pointers = map(address, (rows, positions, *settings, margins))
        self._native.sample(logits.data_ptr(), token_ids.data_ptr(), *logits.shape, *pointers)
        return token_ids

    # The other ops on logits are never captured, so they call `_library`.
    def log_probs(self, logits: Tensor, token_ids: Tensor) -> Tensor:
        out = logits.new_empty(token_ids.shape)
        pointers = map(address, (logits, token_ids, out))
        self._library.log_probs(*pointers, *logits.shape, token_ids.shape[1:].numel())
        return out

    def rank(self, logits: Tensor, token_ids: Tensor, num_top: int) -> tuple[Tensor, Tensor]:
        ranks, top_ids = torch.empty_like(token_ids), token_ids.new_empty(len(logits), num_top)
        pointers = map(address, (logits, token_ids, ranks, top_ids))
        self._library.rank_tokens(*pointers, *logits.shape, num_top)
        return ranks, top_ids

    def mask(self, logits: Tensor, lines: Tensor, masks: Tensor) -> None:
        pointers = map(address, (logits, lines, masks))
        self._library.mask_logits(*pointers, len(lines), logits.shape[1])

    def _normalized(self, x: Tensor, size: int, length: float) -> Tensor:
        out, shape = self._empty(*x.shape), (x.numel() // size, size)
        self._native.normalize_rows(x.data_ptr(), out.data_ptr(), *shape, length, L2_NORM_EPS)
        return out

    def _describe_states(self, batch: PagedBatch, layer: int) -> tuple[int, ...]:
        assert batch.states is not None
        blocks = batch.states.sources, batch.states.destinations
        return self._describe(batch), layer, *map(address, blocks)

    def _describe(self, batch: PagedBatch) -> int:
        """The address of the batch as a C struct, which lasts as long as the batch does."""
        if batch not in self._structs:
            self._structs[batch] = describe_batch(batch)
            if isinstance(self._native, CpuGraph):  # the batch may not outlive the capture
                self._native.inputs.append(batch)
        return ctypes.addressof(self._structs[batch])
