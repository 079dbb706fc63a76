"""The ops on a recurrent state: a causal convolution, and a scan in token order.

A program takes some channels of one sequence through all of its tokens, with their state in
registers. So it has read its source before it writes, and no result depends on the batch.
"""

import triton.language as tl
from torch import Tensor

from ..interface import L2_NORM_EPS, Conv, PagedBatch, Scan
from .common.elementwise import activated, sigmoid
from .common.launch import Value, ceil_div, jit, launch, padded

_CONV_TILE = 128
_SCAN_TILE = 4096  # elements of a state, which are 32 registers in each thread
_L2_NORM_EPS = tl.constexpr(L2_NORM_EPS)
_INDICES = ["query_starts", "sources", "destinations"]


@jit(do_not_specialize_on_alignment=[*_INDICES, "weight", "bias"])
def _causal_conv(
    x: Value,
    token_stride: Value,
    head_stride: Value,
    out: Value,
    weight: Value,
    bias: Value,
    states: Value,
    query_starts: Value,
    sources: Value,
    destinations: Value,
    num_channels: Value,
    size: Value,
    HEAD_STRIDE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    WIDTH: tl.constexpr,
    KIND: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """`back_n` is the input of n tokens ago, and `tap_n` its weight. Both are 0 past the width."""
    sequence, channels = tl.program_id(0), tl.program_id(1) * TILE + tl.arange(0, TILE)
    inside, head, within = channels < num_channels, channels // size, channels % size
    x += head * head_stride + within
    newest = states + head * HEAD_STRIDE + (WIDTH - 2) * size + within
    source = tl.load(sources + sequence).to(tl.int64)
    window, is_stored = newest + source * BLOCK_STRIDE, inside & (source >= 0)
    taps = weight + channels * WIDTH + WIDTH - 1
    tap_0, tap_1 = tl.load(taps, inside, 0), tl.load(taps - 1, inside, 0)
    back_1 = tl.load(window, is_stored, 0)
    zeros = tl.zeros([TILE], tl.float32)
    tap_2, back_2, tap_3, back_3, offset = zeros, zeros, zeros, zeros, zeros
    if WIDTH > 2:
        tap_2, back_2 = tl.load(taps - 2, inside, 0), tl.load(window - size, is_stored, 0)
    if WIDTH > 3:
        tap_3, back_3 = tl.load(taps - 3, inside, 0), tl.load(window - 2 * size, is_stored, 0)
    if bias is not None:
        offset = tl.load(bias + channels, inside, 0)
    for index in range(tl.load(query_starts + sequence), tl.load(query_starts + sequence + 1)):
        token = tl.cast(index, tl.int64)
        now = tl.load(x + token * token_stride, inside, 0).to(tl.float32)
        total = tl.fma(back_2, tap_2, tl.fma(back_3, tap_3, offset))
        total = tl.fma(now, tap_0, tl.fma(back_1, tap_1, total))
        tl.store(out + token * num_channels + channels, activated(total, KIND), inside)
        back_1, back_2, back_3 = now, back_1, back_2
        destination = tl.load(destinations + token).to(tl.int64)
        if destination >= 0:
            kept = newest + destination * BLOCK_STRIDE
            tl.store(kept, back_1, inside)
            if WIDTH > 2:
                tl.store(kept - size, back_2, inside)
            if WIDTH > 3:
                tl.store(kept - 2 * size, back_3, inside)


def causal_conv(x: Tensor, conv: Conv, batch: PagedBatch, layer: int) -> Tensor:
    num_channels, width = conv.weight.shape
    out, states = x.new_empty(len(x), num_channels), batch.kv.states(layer)[..., conv.offset :]
    launch(
        _causal_conv,
        (len(batch.query_starts) - 1, ceil_div(num_channels, _CONV_TILE)),
        *(x, *x.stride()[:2], out, conv.weight, conv.bias, states, *_indices(batch)),
        *(num_channels, x.shape[2], *_strides(batch), width, conv.activation, _CONV_TILE),
    )
    return out


@jit
def _softplus(x: Value) -> Value:
    """Through the series of 2 atanh(s), since log(1 + small) would lose a short step's digits."""
    small = tl.exp(-tl.abs(x))
    s = small / (2 + small)
    series = tl.zeros_like(s)
    for n in tl.static_range(15, 0, -2):
        series = series * s * s + 1 / n
    return tl.maximum(x, 0) + 2 * s * series


@jit
def _normalized(x: Value) -> Value:
    return x * tl.rsqrt(tl.sum(x * x) + _L2_NORM_EPS)


@jit(do_not_specialize_on_alignment=_INDICES)
def _scan(
    queries: Value,
    keys: Value,
    values: Value,
    out: Value,
    steps: Value,
    step_token_stride: Value,
    step_head_stride: Value,
    betas: Value,
    beta_token_stride: Value,
    beta_head_stride: Value,
    log_rates: Value,
    step_bias: Value,
    skips: Value,
    states: Value,
    query_starts: Value,
    sources: Value,
    destinations: Value,
    HEAD_STRIDE: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    VALUES_PER_HEAD: tl.constexpr,
    NUM_STEPS: tl.constexpr,  # of a value head: 1, or one for each row
    KEY_TILE: tl.constexpr,
    VALUE_TILE: tl.constexpr,
) -> None:
    sequence, value_head, num_values = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    head, member = value_head // VALUES_PER_HEAD, value_head % VALUES_PER_HEAD
    rows, columns = tl.arange(0, KEY_TILE), tl.program_id(2) * VALUE_TILE + tl.arange(0, VALUE_TILE)
    has_row, has_column = rows < KEY_SIZE, columns < VALUE_SIZE
    inside = has_row[:, None] & has_column[None, :]
    states += head * HEAD_STRIDE + member * KEY_SIZE * VALUE_SIZE
    places = rows[:, None] * VALUE_SIZE + columns[None, :]
    source = tl.load(sources + sequence).to(tl.int64)
    state = tl.load(states + source * BLOCK_STRIDE + places, inside & (source >= 0), 0)
    tl.debug_barrier()  # in a small tile, several warps read the same element
    own = 0 if NUM_STEPS == 1 else rows % NUM_STEPS
    steps += head * step_head_stride + member * NUM_STEPS
    bias = tl.load(step_bias + value_head * NUM_STEPS + own)
    rate = tl.exp(tl.load(log_rates + value_head))
    for index in range(tl.load(query_starts + sequence), tl.load(query_starts + sequence + 1)):
        token = tl.cast(index, tl.int64)
        at_key = (token * (num_values // VALUES_PER_HEAD) + head) * KEY_SIZE + rows
        at_value = (token * num_values + value_head) * VALUE_SIZE + columns
        query = tl.load(queries + at_key, has_row, 0).to(tl.float32)
        key = tl.load(keys + at_key, has_row, 0).to(tl.float32)
        value = tl.load(values + at_value, has_column, 0).to(tl.float32)
        step = _softplus(tl.load(steps + token * step_token_stride + own).to(tl.float32) + bias)
        decay = tl.exp(-rate * step)
        state *= decay if NUM_STEPS == 1 else decay[:, None]
        if betas is None:
            update, output = value * step, value * tl.load(skips + value_head)
        else:
            query, key = _normalized(query) * KEY_SIZE**-0.5, _normalized(key)
            beta = tl.load(betas + token * beta_token_stride + head * beta_head_stride + member)
            update = (value - tl.sum(state * key[:, None], 0)) * sigmoid(beta.to(tl.float32))
            output = tl.zeros_like(value)
        state += key[:, None] * update[None, :]
        tl.store(out + at_value, output + tl.sum(state * query[:, None], 0), has_column)
        destination = tl.load(destinations + token).to(tl.int64)
        if destination >= 0:
            tl.store(states + destination * BLOCK_STRIDE + places, state, inside)


def scan(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    steps: Tensor,
    betas: Tensor | None,
    rule: Scan,
    batch: PagedBatch,
    layer: int,
) -> Tensor:
    out, num_values, key_tile = (
        values.new_empty(values.shape),
        len(rule.log_rates),
        padded(rule.key_size),
    )
    value_tile = min(padded(rule.value_size), max(1, _SCAN_TILE // key_tile))
    launch(
        _scan,
        (len(batch.query_starts) - 1, num_values, ceil_div(rule.value_size, value_tile)),
        *(queries, keys, values, out, steps, *steps.stride()[:2]),
        *(betas, *((0, 0) if betas is None else betas.stride()[:2])),
        *(rule.log_rates, rule.step_bias, rule.skips, batch.kv.states(layer)),
        *(*_indices(batch), *_strides(batch), rule.key_size, rule.value_size),
        *(num_values // steps.shape[1], len(rule.step_bias) // num_values, key_tile, value_tile),
    )
    return out


def _indices(batch: PagedBatch) -> tuple[Tensor, Tensor, Tensor]:
    assert batch.states is not None
    return batch.query_starts, batch.states.sources, batch.states.destinations


def _strides(batch: PagedBatch) -> tuple[int, int]:
    """From one head's state to the next's, and from one block's."""
    head_stride = batch.kv.group.num_layers * batch.kv.spec.head_size
    return head_stride, batch.kv.spec.num_kv_heads * head_stride
