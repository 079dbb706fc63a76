"""Checks of the ops on a KV pool. Each makes a few blocks, whose strides are the real pool's."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from splitserve.v1.kv_transfer_pb2 import KV_LAYOUT_PACKED

from ...kernels.interface import (
    PADDING,
    PLAIN_ROTARY,
    HeadNorm,
    Kernels,
    KeySpans,
    LatentRotary,
    PagedBatch,
    RotaryOptions,
    num_query_heads,
)
from ...kernels.memory import allocate_staging
from ...kernels.paged_kv import LAYOUTS, CacheGroup, PagedKv
from .checker import REFERENCE, TOLERANCES, Checker, compare, compare_exactly, ints

_POOL_TOKENS = 256  # a longer sequence has some blocks twice
_DECODE_POSITION = 600  # its keys take several splits, even on a small chip
_CHUNK_POSITION = 70  # after a whole tile of keys, which needs no mask
_CHUNK_ROWS = 136  # of (token, head) pairs: more than any tile has
_IMAGE_TOKENS = 48  # that see each other, in a model where they may
_LONGEST_WINDOW = 4096  # to go past a longer one, the reference would need too much time
_SCORE_DEVIATION = 2.5  # few keys get most of the weight, so no output is a mere average
_PADDING_RUN = range(PADDING, 0)
_NAN_BYTE = 0xFF  # in every float type, and so in eight-bit KV's scales
_LARGE_BLOCK_BYTES = 32 << 20


def rotary_cache_write(
    check: Checker,
    qkv: Tensor,
    angles: Tensor,
    norm: HeadNorm | None,
    batch: PagedBatch,
    layer: int,
    options: RotaryOptions = PLAIN_ROTARY,
) -> None:
    angles, norm = _few(angles), norm and _random_norm(check, norm)
    if options.query_scales is not None:
        options = replace(options, query_scales=1 + check.randn(len(angles)).sigmoid())
    with check.of("rotating and storing KV", without_eight_bits(batch.kv.group)):
        others = [angles, norm]
        _check_write(check, "rotary_cache_write", [qkv], others, len(angles), batch, options)


def mean_squares(check: Checker, qkv: Tensor, norm: HeadNorm, num_parts: int) -> Tensor:
    qkv = check.randn(3, qkv.shape[1]).to(qkv.dtype)
    with check.of("squares across heads"):
        out = check.kernels.mean_squares(check.upload(qkv), norm, num_parts)
        compare(out, REFERENCE.mean_squares(qkv.float(), norm, num_parts), TOLERANCES[out.dtype])
    return out


def norm_across_heads(check: Checker, qkv: Tensor, means: Tensor, norm: HeadNorm) -> None:
    qkv, means = check.randn(3, qkv.shape[1]).to(qkv.dtype), check.randn(3, 2).exp()
    ours, expected, norm = check.upload(qkv), qkv.float(), _random_norm(check, norm)
    with check.of("norms across heads"):
        check.kernels.norm_across_heads(ours, check.upload(means), check.upload(norm))
        REFERENCE.norm_across_heads(expected, means, norm)
        compare(ours, expected, TOLERANCES[ours.dtype])


def latent_cache_write(
    check: Checker,
    queries: Tensor,
    latents: Tensor,
    rotary: LatentRotary,
    batch: PagedBatch,
    layer: int,
) -> None:
    weight = _norm_weight(check, rotary.norm_weight)
    own = replace(rotary, angles=_few(rotary.angles), norm_weight=weight)
    with check.of("rotating and storing latents"):
        _check_write(check, "latent_cache_write", [queries, latents], [own], len(own.angles), batch)


def attention(
    check: Checker,
    qkv: Tensor,
    batch: PagedBatch,
    layer: int,
    scale: float,
    soft_cap: float = 0.0,
    sink_logits: Tensor | None = None,
) -> Tensor:
    group = batch.kv.group
    scale, soft_cap = _scale_for(group), soft_cap and 2 * _SCORE_DEVIATION
    if sink_logits is not None:  # about as high as the best keys' scores
        sink_logits = 2 * _SCORE_DEVIATION + check.randn(len(sink_logits))

    def attend(kernels: Kernels, batch: PagedBatch, layer: int, qkv: Tensor) -> Tensor:
        own = sink_logits if kernels is REFERENCE else check.upload(sink_logits)
        return kernels.attention(qkv, batch, layer, scale, soft_cap, own)

    heads_per_key = num_query_heads(qkv, batch) // group.spec.num_kv_heads
    return _check_causal(check, "attention", attend, [qkv], batch, heads_per_key)


def latent_attention(
    check: Checker,
    absorbed: Tensor,
    queries: Tensor,
    num_heads: int,
    batch: PagedBatch,
    layer: int,
    scale: float,
) -> Tensor:
    scale = _scale_for(batch.kv.group)

    def attend(kernels: Kernels, batch: PagedBatch, layer: int, a: Tensor, q: Tensor) -> Tensor:
        return kernels.latent_attention(a, q, num_heads, batch, layer, scale)

    return _check_causal(check, "latent attention", attend, [absorbed, queries], batch, num_heads)


def span_attention(
    check: Checker, queries: Tensor, spans: KeySpans, batch: PagedBatch, layer: int, scale: float
) -> Tensor:
    """Over an empty span, a short one and a long one."""
    group, bias = batch.kv.group, spans.bias
    with check.of("attention over spans", without_eight_bits(group)):
        theirs = _batch(check, batch, _random_pool(check, group), [_before(batch, 140, 1)] * 3)
        spans = KeySpans(ints(3, 2, 0), ints(2, 5, int(theirs.positions[0])))
        if bias is not None:
            lasts = spans.lasts.clamp(max=bias.shape[1] - 2)
            spans = KeySpans(spans.firsts, lasts, check.randn(*bias.shape), ints(0, 4, 1))
        queries, scale = _random_rows(check, theirs, queries), _scale_for(group)
        ours = check.upload(replace(theirs, kv=_as_last_layer(check, group, theirs.kv)))
        inputs = check.upload(queries), check.upload(spans), ours, group.num_layers - 1
        out = check.kernels.span_attention(*inputs, scale)
        expected = REFERENCE.span_attention(queries.float(), spans, theirs, 0, scale)
        compare(out, expected, TOLERANCES[out.dtype])
    return out


def _check_write(
    check: Checker,
    op: str,
    activations: Sequence[Tensor],
    others: Sequence[object],
    num_angles: int,
    like: PagedBatch,
    *options: object,
) -> None:
    """The reference stores float32, so a tie that eight bits round the other way is no error."""
    group, spec, device = like.kv.group, like.kv.spec, check.kernels.device
    exact = _one_layer(group.with_spec(dtype=torch.float32))
    theirs = _batch(check, like, exact, [range(4, 5), _before(like, 66, 4), _PADDING_RUN])
    theirs = replace(theirs, position_ids=check.randint(num_angles or 1, len(theirs.positions)))
    inputs = [_random_rows(check, theirs, x) for x in activations]
    pool = PagedKv.allocate(group, len(exact.blocks), device)
    queries = check.upload(inputs[0])
    rest = map(check.upload, (*inputs[1:], *others, replace(theirs, kv=pool)))
    getattr(check.kernels, op)(queries, *rest, group.num_layers - 1, *map(check.upload, options))
    inputs = [x.float() for x in inputs]
    getattr(REFERENCE, op)(*inputs, *others, theirs, 0, *options)

    # Keys that follow the queries need not be rotated in place, nor padding at all.
    width = queries.shape[1] - (0 if inputs[1:] else 2 * spec.num_kv_heads * spec.head_size)
    if width:
        compare(queries[:-1, :width], inputs[0][:-1, :width], TOLERANCES[queries.dtype])
    stored, blocks = _one_layer(group), torch.arange(len(exact.blocks))
    _bytes(stored).copy_(_bytes(pool))
    for a, b in zip(stored.read(0, blocks), exact.read(0, blocks), strict=True):
        compare(a.flatten(0, 1), b.flatten(0, 1), TOLERANCES[spec.dtype])
    _bytes(pool).zero_()
    compare_exactly(pool.blocks.amax(1), torch.zeros_like(blocks).byte(), "blocks' other layers")


def _check_causal(
    check: Checker,
    kernel: str,
    attend: Callable[..., Tensor],
    activations: Sequence[Tensor],
    like: PagedBatch,
    heads_per_key: int,
) -> Tensor:
    group, settings = like.kv.group, check.settings
    passed = group.window.size if group.window.size <= _LONGEST_WINDOW else 0
    decodes = [range(4, 5), _PADDING_RUN, _before(like, passed + _DECODE_POSITION, 1)]
    length = max(3, _CHUNK_ROWS // heads_per_key)
    chunks = [_PADDING_RUN, _before(like, passed + _CHUNK_POSITION + length, length), range(3)]
    hint = without_eight_bits(group)
    unsplit = hint if settings.deterministic or check.is_transformers else {"deterministic": True}
    kv, pool, out = _random_pool(check, group), None, activations[0]
    for phase, runs, own_hint in (("decode", decodes, unsplit), ("prefill", chunks, hint)):
        with check.of(f"{phase} {kernel}", own_hint):
            theirs, pool = _batch(check, like, kv, runs), pool or _as_last_layer(check, group, kv)
            inputs = [_random_rows(check, theirs, x) for x in activations]
            ours = check.upload(replace(theirs, kv=pool))
            out = attend(check.kernels, ours, group.num_layers - 1, *map(check.upload, inputs))
            expected = attend(REFERENCE, theirs, 0, *(x.float() for x in inputs))
            compare(out, expected, TOLERANCES[out.dtype])
    return out


def _batch(check: Checker, like: PagedBatch, kv: PagedKv, runs: Sequence[range]) -> PagedBatch:
    """A sequence for each run of positions. Where it must see no key, its table has block 0."""
    length, window = kv.group.tokens_per_block, kv.group.window
    tables = 1 + check.randint(len(kv.blocks) - 1, len(runs), like.block_tables.shape[1])
    rows = range(len(runs))[::-1]
    for row, run in zip(rows, runs, strict=True):
        hidden = window.hidden_blocks(run.start, length)
        tables[row, hidden.start : hidden.stop] = tables[row, run[-1] // length + 1 :] = 0
    last_keys = (
        min(key - key % _IMAGE_TOKENS + _IMAGE_TOKENS - 1, run[-1]) for run in runs for key in run
    )
    return PagedBatch(
        kv,
        tables,
        positions=ints(*itertools.chain(*runs)),
        token_rows=ints(*(row for row, run in zip(rows, runs, strict=True) for _ in run)),
        query_starts=ints(*itertools.accumulate(map(len, runs), initial=0)),
        num_decodes=len(list(itertools.takewhile(lambda run: len(run) == 1, runs))),
        last_keys=None if like.last_keys is None else ints(*last_keys),
    )


def _before(like: PagedBatch, end: int, length: int) -> range:
    """The positions just before `end`, or the last that the batch's block tables can hold."""
    end = min(end, like.block_tables.shape[1] * like.kv.group.tokens_per_block)
    return range(max(0, end - length), end)


def _one_layer(group: CacheGroup) -> PagedKv:
    """An empty pool on the host."""
    num_blocks = 1 + max(2, _POOL_TOKENS // group.tokens_per_block)
    return PagedKv.allocate(CacheGroup(group.spec), num_blocks)


def _random_pool(check: Checker, group: CacheGroup) -> PagedKv:
    kv, length = _one_layer(group), group.tokens_per_block
    slots = torch.arange(length, len(kv.blocks) * length)
    keys, values = check.randn(2, len(slots), group.spec.num_kv_heads, group.spec.head_size)
    kv.write(0, slots // length, slots % length, keys, values)
    kv.blocks[0] = _NAN_BYTE
    return kv


def _as_last_layer(check: Checker, group: CacheGroup, kv: PagedKv) -> PagedKv:
    """A pool on the device, whose other layers hold NaN."""
    pool = PagedKv.allocate(group, len(kv.blocks), check.kernels.device)
    pool.blocks.fill_(_NAN_BYTE)
    _bytes(pool).copy_(_bytes(kv))
    return pool


def _bytes(kv: PagedKv) -> Tensor:
    return kv.layers[-1].view(torch.uint8)


def _random_rows(check: Checker, batch: PagedBatch, like: Tensor) -> Tensor:
    return check.randn(len(batch.positions), like.shape[1]).to(like.dtype)


def _few(angles: Tensor) -> Tensor:
    """On the host, some lines from all over the table."""
    return angles[:: 1 + len(angles) // 16].cpu().contiguous()


def _random_norm(check: Checker, norm: HeadNorm) -> HeadNorm:
    """A real one's outliers would leave eight-bit keys few bits to compare."""
    query, key = _norm_weight(check, norm.query_weight), _norm_weight(check, norm.key_weight)
    return replace(norm, query_weight=query, key_weight=key)


def _norm_weight(check: Checker, like: Tensor) -> Tensor:
    return (1 + 0.3 * check.randn(len(like))).to(like.dtype)


def _scale_for(group: CacheGroup) -> float:
    return _SCORE_DEVIATION / group.spec.head_size**0.5


def without_eight_bits(group: CacheGroup) -> dict[str, object]:
    return {"kv_cache_config.dtype": "auto"} if group.spec.is_quantized else {}


def move_blocks(check: Checker, group: CacheGroup) -> None:
    """Two blocks, or one large one, go to staging and come back to other places in each layout."""
    kernels, size, hint = check.kernels, group.block_size_bytes, without_eight_bits(group)
    count = 2 if size < _LARGE_BLOCK_BYTES else 1
    sources, destinations = ints(count, 0)[:count], ints(0, 1)[:count]
    pattern = check.randint(120, 65521).byte()  # a prime number of bytes, which spell no NaN
    blocks = pattern.repeat((count + 1) * size // len(pattern) + 1)[: (count + 1) * size]
    theirs = PagedKv(group, blocks.view(-1, size))
    with check.of("moving blocks to staging", hint):
        ours = PagedKv(group, check.upload(theirs.blocks))
        staging = allocate_staging(count * size, kernels.device).view(count, size).zero_()
        kernels.gather_blocks(ours, check.upload(sources), staging)
        compare_exactly(ours.blocks, theirs.blocks, "bytes")  # which also waits for the kernel
        compare_exactly(staging, theirs.blocks[sources], "bytes")
    for layout in LAYOUTS if group.spec.kv_factor == 2 else [group.spec.layout]:
        name = "packed" if layout == KV_LAYOUT_PACKED else "token-major"
        with check.of(f"moving {name} blocks from staging", hint):
            kernels.scatter_blocks(ours, check.upload(destinations), staging, layout)
            REFERENCE.scatter_blocks(theirs, destinations, staging, layout)
            compare_exactly(ours.blocks, theirs.blocks, "bytes")
