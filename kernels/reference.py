"""Every op in plain torch: the oracle for the other backends, and the last resort."""

import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from splitserve.v1.kv_transfer_pb2 import KV_LAYOUT_PACKED

from .interface import (
    L2_NORM_EPS,
    NO_STATE,
    PADDING,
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
from .low_rank import NO_SLOT, LowRankBatch
from .memory import CPU
from .paged_kv import CacheGroup, PagedKv, gather_blocks, scatter_blocks
from .quantization import QuantizedMatrix, dequantize, pack_codes, unpack_codes

_WORD = 0xFFFFFFFF
_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "gelu": F.gelu,
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "sigmoid": F.sigmoid,
    "identity": lambda x: x,
}


class ReferenceKernels:
    """Activations are float32. Matrix products run in the weights' dtype, int8 ones in float32."""

    name = "reference"
    kv_layout = KV_LAYOUT_PACKED
    gather_blocks = staticmethod(gather_blocks)
    scatter_blocks = staticmethod(scatter_blocks)

    def __init__(self, device: torch.device = CPU) -> None:
        self.device = device

    def check_model(self, dtype: torch.dtype, head_size: int) -> None:
        pass

    def check_cache(self, group: CacheGroup) -> None:
        pass

    def pack(
        self, weight: Tensor, bias: Tensor | None = None, scales: Tensor | None = None
    ) -> Linear:
        bias, scales = (None if x is None else self.pack_norm(x) for x in (bias, scales))
        out_features, in_features = weight.shape
        return Linear(weight.to(self.device, copy=True), bias, out_features, in_features, scales)

    def pack_quantized(
        self, matrix: QuantizedMatrix, dtype: torch.dtype, bias: Tensor | None = None
    ) -> QuantizedLinear:
        def own(tensor: Tensor) -> Tensor:
            return tensor.to(self.device, copy=True).contiguous()

        weight = own(matrix.values if matrix.is_fp8 else pack_codes(matrix.values, matrix.coding))
        bias = None if bias is None else self.pack_norm(bias)
        order = None if matrix.input_order is None else own(matrix.input_order)
        return QuantizedLinear.of(matrix, dtype, weight, bias, order, own)

    def stack(self, layers: Sequence[Linear]) -> LinearStack:
        return LinearStack(layers)

    def panels(self, layer: Linear) -> Tensor:
        return layer.weight[:, None, None, :]

    def pack_norm(self, weight: Tensor) -> Tensor:
        return weight.to(self.device, torch.float32, copy=True)

    def embed(self, token_ids: Tensor, table: Linear) -> Tensor:
        if isinstance(table, QuantizedLinear):
            return _dequantize_rows(table, token_ids)
        scales = None if table.scales is None else table.scales[token_ids]
        return dequantize(table.weight[token_ids], scales)

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return x[rows]

    def put_rows(self, x: Tensor, rows: Tensor, values: Tensor) -> None:
        x[rows] = values

    def add_low_rank(self, out: Tensor, x: Tensor, batch: LowRankBatch, site: int) -> None:
        for slot in set(batch.token_slots.tolist()) - {NO_SLOT}:
            own = batch.token_slots == slot
            for down, up, scale, first in batch.slots.read(site, slot, x.shape[1]):
                update = scale * (x[own].float() @ down.float().T) @ up.float()
                out[own, first : first + up.shape[1]] += update

    def linear(self, x: Tensor, layer: Linear) -> Tensor:
        if isinstance(layer, JoinedLinear):
            return torch.cat([self.linear(x, part) for part in layer.parts], dim=1)
        weight = _plain_weight(layer)
        bias = None if layer.bias is None else layer.bias.to(weight.dtype)
        return F.linear(x.to(weight.dtype), weight, bias).float()

    def add_norm(
        self,
        x: Tensor | None,
        residual: Tensor,
        weight: Tensor,
        eps: float,
        offset: float = 0.0,
        bias: Tensor | None = None,
    ) -> Tensor:
        if x is not None:
            residual += x
        weight = weight.float() + offset
        if bias is not None:
            return F.layer_norm(residual, weight.shape, weight, bias, eps)
        return F.rms_norm(residual, weight.shape, weight, eps)

    def add(self, total: Tensor, x: Tensor) -> None:
        total += x

    def rescale(self, x: Tensor, factor: float = 1.0, soft_cap: float = 0.0) -> None:
        x *= factor
        if soft_cap:
            x.div_(soft_cap).tanh_().mul_(soft_cap)

    def mean_squares(self, qkv: Tensor, norm: HeadNorm, num_parts: int) -> Tensor:
        parts = qkv[:, : sum(norm.sizes)].split(norm.sizes, dim=1)
        return torch.stack([x.square().mean(dim=1) for x in parts], dim=1) / num_parts

    def norm_across_heads(self, qkv: Tensor, means: Tensor, norm: HeadNorm) -> None:
        queries, keys = qkv[:, : sum(norm.sizes)].split(norm.sizes, dim=1)
        scales = (means + norm.eps).rsqrt()
        queries *= scales[:, :1] * (norm.query_weight + norm.offset)
        keys *= scales[:, 1:] * (norm.key_weight + norm.offset)

    def rotary_cache_write(
        self,
        qkv: Tensor,
        angles: Tensor,
        norm: HeadNorm | None,
        batch: PagedBatch,
        layer: int,
        options: RotaryOptions = PLAIN_ROTARY,
    ) -> None:
        queries, keys, values = _split_heads(qkv, batch)
        if norm is not None:
            for heads, weight in ((queries, norm.query_weight), (keys, norm.key_weight)):
                heads.copy_(self.add_norm(None, heads, weight, norm.eps, norm.offset))
            if norm.norms_values:
                values = F.rms_norm(values, values.shape[2:], eps=norm.eps)
        for heads in (queries, keys) if angles.shape[1] else ():
            _rotate(heads[..., : angles.shape[1]], angles[batch.rotations], options.is_interleaved)
        if options.query_scales is not None:
            queries *= options.query_scales[batch.rotations, None, None]
        if options.stores:
            _store(batch, layer, keys, values)

    def attention(
        self,
        qkv: Tensor,
        batch: PagedBatch,
        layer: int,
        scale: float,
        soft_cap: float = 0.0,
        sink_logits: Tensor | None = None,
    ) -> Tensor:
        queries = _split_heads(qkv, batch)[0]
        return _attend(queries, batch, layer, scale, soft_cap, sink_logits).flatten(1)

    def span_attention(
        self, queries: Tensor, spans: KeySpans, batch: PagedBatch, layer: int, scale: float
    ) -> Tensor:
        spec = batch.kv.spec
        heads = queries.unflatten(1, (-1, spec.head_size))[:, : spec.num_kv_heads]
        out = queries.new_zeros(heads.shape)
        for token, (first, last) in enumerate(torch.stack([spans.firsts, spans.lasts], 1).tolist()):
            if last < first:
                continue
            table = batch.block_tables[batch.token_rows[token], : last // spec.tokens_per_block + 1]
            keys, values = (x[:, first : last + 1] for x in batch.kv.read(layer, table))
            scores = heads[token, :, None] @ keys.mT * scale
            if spans.bias is not None and spans.bias_starts is not None:
                scores += spans.bias[:, None, spans.bias_starts[token] :][..., first : last + 1]
            out[token] = (scores.softmax(dim=-1) @ values)[:, 0]
        return out.flatten(1)

    def latent_cache_write(
        self, queries: Tensor, latents: Tensor, rotary: LatentRotary, batch: PagedBatch, layer: int
    ) -> None:
        angles, size = rotary.angles[batch.rotations], rotary.angles.shape[1]
        normed = self.add_norm(None, latents[:, :-size], rotary.norm_weight, rotary.eps)
        stored = torch.cat([normed, latents[:, -size:]], dim=1)[:, None]
        for heads in (queries.unflatten(1, (rotary.num_heads, -1)), stored):
            _rotate(heads[..., -size:], angles, rotary.is_interleaved)
        _store(batch, layer, stored, stored)

    def latent_attention(
        self,
        absorbed: Tensor,
        queries: Tensor,
        num_heads: int,
        batch: PagedBatch,
        layer: int,
        scale: float,
    ) -> Tensor:
        absorbed, queries = (x.unflatten(1, (num_heads, -1)) for x in (absorbed, queries))
        rank = absorbed.shape[2]
        whole = torch.cat([absorbed, queries[..., rank - batch.kv.spec.head_size :]], dim=2)
        return _attend(whole, batch, layer, scale)[..., :rank].flatten(1)

    def linear_by_head(self, x: Tensor, stack: LinearStack) -> Tensor:
        heads = zip(x.chunk(len(stack.members), dim=1), stack.members, strict=True)
        return torch.cat([self.linear(h[:, : each.in_features], each) for h, each in heads], dim=1)

    def activate(self, x: Tensor, activation: Activation, is_gated: bool) -> Tensor:
        gate, up = x.chunk(2, dim=-1) if is_gated else (x, 1)
        return _ACTIVATIONS[activation](gate) * up

    def concatenate(self, *parts: Tensor) -> Tensor:
        return torch.cat([part.flatten(1) for part in parts], dim=1)

    def gate(self, x: Tensor, gates: Tensor, activation: Activation) -> Tensor:
        return (x * _ACTIVATIONS[activation](gates)).flatten(1)

    def gated_norm(self, x: Tensor, gates: Tensor, norm: GatedNorm) -> Tensor:
        factors = _ACTIVATIONS[norm.activation](gates).flatten(1)
        groups = (x * factors if norm.gates_first else x).unflatten(1, (-1, norm.group_size))
        normed = F.rms_norm(groups, (norm.group_size,), eps=norm.eps).flatten(1)
        normed = normed * norm.weight.repeat(x.shape[1] // len(norm.weight))
        return normed if norm.gates_first else normed * factors

    def causal_conv(self, x: Tensor, conv: Conv, batch: PagedBatch, layer: int) -> Tensor:
        (_, num_heads, size), num_kept = x.shape, conv.weight.shape[1] - 1
        windows = batch.kv.states(layer)[..., conv.offset : conv.offset + num_kept * size]
        windows = windows.unflatten(2, (num_kept, size)).transpose(1, 2)
        out = x.new_zeros(len(x), num_heads * size)
        for tokens, window, destinations in _sequences(batch, windows):
            inputs = torch.cat([window, x[tokens]])
            for tap, weight in enumerate(conv.weight.T):
                out[tokens] += inputs[tap : tap + len(destinations)].flatten(1) * weight
            for count, block in enumerate(destinations, start=1):
                if block != NO_STATE:
                    windows[block] = inputs[count : count + num_kept]
        return _ACTIVATIONS[conv.activation](out if conv.bias is None else out + conv.bias)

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
        shape = steps.shape[1], len(rule.log_rates) // steps.shape[1]  # [head, its value head]
        q, k = (x.unflatten(1, (-1, 1, rule.key_size, 1)) for x in (queries, keys))
        v = values.unflatten(1, (*shape, 1, -1))
        steps = F.softplus(steps.flatten(1) + rule.step_bias).unflatten(1, (*shape, -1, 1))
        decays, strengths = (-rule.log_rates.exp().view(*shape, 1, 1) * steps).exp(), steps
        if betas is not None:
            q, k = (x * (x.square().sum(-2, keepdim=True) + L2_NORM_EPS).rsqrt() for x in (q, k))
            q, strengths = q * rule.key_size**-0.5, betas.sigmoid()[..., None, None]
        matrices = batch.kv.states(layer)[..., : shape[1] * rule.key_size * rule.value_size]
        matrices = matrices.unflatten(2, (-1, rule.key_size, rule.value_size))
        out = torch.zeros_like(v) if rule.skips is None else v * rule.skips.view(*shape, 1, 1)
        for tokens, state, destinations in _sequences(batch, matrices):
            for t, block in enumerate(destinations, start=tokens.start):
                state = state * decays[t]
                recalled = 0 if betas is None else (k[t] * state).sum(-2, keepdim=True)
                state += k[t] * (strengths[t] * (v[t] - recalled))
                out[t] += (q[t] * state).sum(-2, keepdim=True)
                if block != NO_STATE:
                    matrices[block] = state
        return out.flatten(1)

    def route(
        self, logits: Tensor, routing: Routing, load: Tensor, positions: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        logits = logits.float()
        scores = logits.softmax(dim=-1) if routing.scoring == "softmax" else logits.sigmoid()
        choice = scores if routing.bias is None else scores + routing.bias
        if routing.top_groups < routing.num_groups:
            groups = choice.unflatten(1, (routing.num_groups, -1))
            best = groups.topk(routing.experts_per_group_score).values.sum(dim=-1)
            is_left_out = torch.ones_like(best, dtype=torch.bool)
            is_left_out.scatter_(1, _best_first(best)[:, : routing.top_groups], False)
            choice = groups.masked_fill(is_left_out[..., None], -torch.inf).flatten(1)
        ids = _best_first(choice)[:, : routing.top_k]
        weights = scores.gather(1, ids)
        if routing.normalizes:
            weights = weights / (weights.sum(dim=-1, keepdim=True) + 1e-20)
        if routing.expert_scales is not None:
            weights = weights * routing.expert_scales[ids]
        counted = ids if positions is None else ids[positions != PADDING]
        load += counted.flatten().bincount(minlength=len(load))
        return ids.int().contiguous(), weights * routing.scale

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
        outputs = x.new_zeros(*expert_ids.shape, x.shape[1])
        for index in (expert_ids.unique() - first_expert).tolist():
            if 0 <= index < len(down.members):
                tokens, slots = (expert_ids == first_expert + index).nonzero(as_tuple=True)
                inputs = x[tokens] * weights[tokens, slots, None] if weighs_inputs else x[tokens]
                inner = self.linear(inputs, gate_up.members[index])
                if isinstance(activation, ClampedSwiglu):
                    inner = _clamped_swiglu(inner, *activation)
                else:
                    inner = self.activate(inner, activation, are_gated(gate_up, down))
                outputs[tokens, slots] = self.linear(inner, down.members[index])
        return (outputs if weighs_inputs else outputs * weights[..., None]).sum(dim=1)

    def capture(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        return function

    def sample(
        self, logits: Tensor, table: SamplingTable, rows: Tensor, positions: Tensor
    ) -> Tensor:
        greedy = logits.argmax(dim=-1).int()
        temperature = table.temperature[rows, None]
        if not temperature.any():
            return greedy
        ordered, ids = logits.double().sort(dim=-1, descending=True, stable=True)
        weights = ((ordered - ordered[:, :1]) / temperature).exp()
        top_k, top_p = table.top_k[rows, None], table.top_p[rows, None]
        token_ids = torch.arange(logits.shape[1], device=logits.device)
        weights[(top_k > 0) & (token_ids >= top_k)] = 0
        mass_before = weights.cumsum(dim=-1) - weights
        weights[(top_p < 1) & (mass_before >= top_p * weights.sum(dim=-1, keepdim=True))] = 0
        weights[weights < table.min_p[rows, None]] = 0
        weights = torch.empty_like(weights).scatter_(1, ids, weights)
        noise = _exponential_noise(table.noise_key[rows, None], positions[:, None], token_ids)
        # The exponential race (Gumbel-max) picks each token with exactly its probability.
        return torch.where(temperature[:, 0] == 0, greedy, (weights / noise).argmax(dim=-1).int())

    def log_probs(self, logits: Tensor, token_ids: Tensor) -> Tensor:
        columns = token_ids[:, None] if token_ids.dim() == 1 else token_ids
        return logits.log_softmax(dim=-1).gather(1, columns.long()).view(token_ids.shape)

    def rank(self, logits: Tensor, token_ids: Tensor, num_top: int) -> tuple[Tensor, Tensor]:
        # `topk` breaks ties as it likes, so it gets integers that order by logit and then by id.
        bits = (logits.float() + 0.0).view(torch.int32)  # the sum has no -0
        keys = (bits ^ (bits >> 31 & 0x7FFFFFFF)).long() << 32
        keys -= torch.arange(logits.shape[1], device=logits.device)
        ranks = (keys >= keys.gather(1, token_ids[:, None].long())).sum(dim=-1)
        return ranks.int(), keys.topk(num_top).indices.int()

    def mask(self, logits: Tensor, lines: Tensor, masks: Tensor) -> None:
        shifts = torch.arange(32, dtype=torch.int32, device=logits.device)
        bits = (masks[:, :, None] >> shifts & 1).flatten(1)[:, : logits.shape[1]]
        logits[lines] = logits[lines].masked_fill(bits == 0, -torch.inf)


def _plain_weight(layer: Linear) -> Tensor:
    if not isinstance(layer, QuantizedLinear):
        return layer.weight if layer.scales is None else dequantize(layer.weight, layer.scales)
    return _dequantize_rows(layer, slice(None))


def _dequantize_rows(layer: QuantizedLinear, rows: slice | Tensor) -> Tensor:
    values = layer.weight[rows]
    if layer.coding is not None:
        values = unpack_codes(values, layer.coding, layer.in_features)
    return layer.matrix(values, lambda x: x[rows]).dequantize()


def _sequences(batch: PagedBatch, states: Tensor) -> Iterator[tuple[slice, Tensor, list[int]]]:
    """Each sequence's tokens, the state that it starts from, and its tokens' destinations."""
    assert batch.states is not None
    runs, destinations = itertools.pairwise(batch.query_starts.tolist()), batch.states.destinations
    for (start, end), source in zip(runs, batch.states.sources.tolist(), strict=False):
        state = torch.zeros_like(states[0]) if source == NO_STATE else states[source]
        yield slice(start, end), state, destinations[start:end].tolist()


def _clamped_swiglu(x: Tensor, alpha: float, limit: float) -> Tensor:
    gate, up = x.clamp(max=limit).chunk(2, dim=-1)
    return gate * (alpha * gate).sigmoid() * (up.clamp(min=-limit) + 1)


def _best_first(scores: Tensor) -> Tensor:
    return scores.sort(dim=-1, descending=True, stable=True).indices


def _rotate(heads: Tensor, angles: Tensor, is_interleaved: bool = False) -> None:
    """In place. `heads` is `[token, head, size]`, and `angles` is `[token, size]`."""
    cos, sin = angles[:, None].tensor_split(2, dim=-1)
    a, b = (heads[..., ::2], heads[..., 1::2]) if is_interleaved else heads.tensor_split(2, dim=-1)
    a[:], b[:] = a * cos - b * sin, b * cos + a * sin


def _store(batch: PagedBatch, layer: int, keys: Tensor, values: Tensor) -> None:
    length, is_real = batch.kv.spec.tokens_per_block, batch.positions != PADDING
    rows, positions = batch.token_rows[is_real], batch.positions[is_real]
    blocks = batch.block_tables[rows, positions // length]
    batch.kv.write(layer, blocks, positions % length, keys[is_real], values[is_real])


def _attend(
    queries: Tensor,
    batch: PagedBatch,
    layer: int,
    scale: float,
    soft_cap: float = 0.0,
    sink_logits: Tensor | None = None,
) -> Tensor:
    """The queries and the result are `[token, head, head_size]`."""
    window, out = batch.kv.spec.window, queries.new_zeros(queries.shape)
    for start, end in itertools.pairwise(batch.query_starts.tolist()):
        positions = batch.positions[start:end]
        if (num_keys := int(positions[-1]) + 1) == 0:
            continue
        table = batch.block_tables[batch.token_rows[start]]
        seen, keys, values = _read_seen(batch.kv, layer, table, int(positions[0]), num_keys)
        ages = positions[:, None] - seen
        lasts = positions if batch.last_keys is None else batch.last_keys[start:end]
        visible = seen <= lasts[:, None]
        if window.is_chunked:
            visible &= seen // window.size == positions[:, None] // window.size
        elif window.size:
            visible &= (seen < window.num_sinks) | (ages < window.size - window.num_sinks)
        own = queries[None, start:end].transpose(1, 2)
        if soft_cap or sink_logits is not None:
            keys, values = (
                x.repeat_interleave(own.shape[1] // x.shape[1], 1) for x in (keys, values)
            )
            scores = own @ keys.mT * scale
            scores = (scores / soft_cap).tanh() * soft_cap if soft_cap else scores
            scores = scores.masked_fill(~visible, -torch.inf)
            if sink_logits is not None:
                sinks = sink_logits[:, None, None].expand(*scores.shape[:-1], 1)
                scores = torch.cat([scores, sinks], dim=-1)
            output = scores.softmax(dim=-1)[..., : len(seen)] @ values
        else:
            output = F.scaled_dot_product_attention(
                own, keys, values, visible, scale=scale, enable_gqa=True
            )
        out[start:end] = output[0].transpose(0, 1)
    return out


def _split_heads(qkv: Tensor, batch: PagedBatch) -> tuple[Tensor, ...]:
    spec = batch.kv.spec
    counts = [num_query_heads(qkv, batch), spec.num_kv_heads, spec.num_kv_heads]
    return qkv.unflatten(1, (-1, spec.head_size)).split(counts, dim=1)


def _read_seen(
    kv: PagedKv, layer: int, table: Tensor, first_position: int, num_keys: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The positions that some query of a chunk sees, and their keys and values.

    The others are left out rather than masked, since a weight of 0 does not cancel a NaN.
    """
    length, hidden = kv.spec.tokens_per_block, kv.spec.window.hidden(first_position)
    runs = [(0, min(hidden.start, num_keys)), (min(hidden.stop, num_keys), num_keys)]
    seen = torch.cat([torch.arange(*run, device=table.device) for run in runs])
    entries, indices = (seen // length).unique_consecutive(return_inverse=True)
    slots = indices * length + seen % length if hidden else slice(num_keys)
    keys, values = (x[None, :, slots] for x in kv.read(layer, table[entries]))
    return seen, keys, values


def _exponential_noise(key: Tensor, position: Tensor, token_ids: Tensor) -> Tensor:
    inner = _scramble(key + position)
    outer = _scramble((key >> 32) ^ inner)
    bits = _scramble(_scramble(token_ids ^ inner) + outer)
    return -torch.log1p(-(bits.double() + 0.5) / 2**32)


def _scramble(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finalizer, on the low word of int64 values."""
    x = x & _WORD
    x = (x ^ x >> 16) * 0x85EBCA6B & _WORD
    x = (x ^ x >> 13) * 0xC2B2AE35 & _WORD
    return x ^ x >> 16
