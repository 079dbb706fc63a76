"""Which parallel layouts divide a model, and where an MLP is split."""

import math
from collections.abc import Iterable
from dataclasses import replace

from ...core.config.parallel import ParallelConfig, Split
from ...core.utils.errors import SetupError
from .decoder_config import DecoderConfig
from .packing import GROUP_UNIT

_LARGEST_LISTED = 64
_MAX_IMBALANCE = 1.1  # the largest part sets the pace, and the size of every rank's pool


def intermediate_range(config: DecoderConfig, size: int, split: Split) -> range:
    """A rank's part of an MLP's intermediate size, in the largest units that divide evenly enough.

    A split inside a quantization group costs memory, since each part needs finer scales.
    """
    group_size = config.packing.group_size if config.packing else 0
    units = [group_size, 2 * GROUP_UNIT, GROUP_UNIT] if group_size else [GROUP_UNIT, 1]
    even = size / split.num_parts
    fitting = (u for u in units if u <= even and math.ceil(even / u) * u <= _MAX_IMBALANCE * even)
    unit = next(fitting, units[-1])
    run = split.of(-(-size // unit))
    return range(run.start * unit, min(run.stop * unit, size))


def check_sharding(config: DecoderConfig, layout: ParallelConfig) -> None:
    _check_borrowers(config, layout.stages(config.num_layers))
    if config.cross and layout.num_ranks > 1:
        kind, size = "tensor", layout.tensor_size
        kind, size = (kind, size) if size > 1 else ("pipeline", layout.pipeline_size)
        raise SetupError(
            f"{kind}_parallel_size is {size}, but an encoder-decoder runs on one rank."
        )
    _check_expert_size(config, layout)
    if config.packing:
        config.packing.check_settings(tensor_size=layout.tensor_size)
    if not (problem := _why_not(config, layout)):
        return
    size = layout.tensor_size
    candidates = range(layout.expert_size, max(size, _LARGEST_LISTED) + 1, layout.expert_size)
    sizes = [n for n in candidates if not _why_not(config, replace(layout, tensor_size=n))]
    hint = f"{_would_do(sizes)}." if sizes else "Set it, and moe_expert_parallel_size, to 1."
    if not _why_not(config, replace(layout, has_attention_dp=True)):
        hint += f" So would {size} with enable_attention_dp."
    raise SetupError(f"tensor_parallel_size is {size}, but {problem}. {hint}")


def _check_borrowers(config: DecoderConfig, stages: list[range]) -> None:
    """A layer reads borrowed KV from its own rank's pool, so it shares a stage with its lender."""
    if config.kv_lenders and (first := min(config.kv_lenders)) < stages[-1].start:
        num_last = config.num_layers - first
        hint = f"Set pp_partition so that it does, as [{first}, {num_last}] does for two stages."
        raise SetupError(
            f"pipeline_parallel_size is {len(stages)}, but the model's last {num_last} layers "
            f"share KV, and one stage must have them all. {hint if first else 'Only 1 would do.'}"
        )


def _check_expert_size(config: DecoderConfig, layout: ParallelConfig) -> None:
    given = f"moe_expert_parallel_size is {layout.expert_size}"
    if config.experts is None:
        if layout.expert_size > 1:
            raise SetupError(f"{given}, but the model has no experts. Only 1 would do.")
        return
    count, size = config.experts.num_experts, layout.tensor_size
    sizes = [n for n in range(1, size + 1) if count % n == size % n == 0]
    if layout.expert_size not in sizes:
        raise SetupError(
            f"{given}, but must divide both the model's {count} experts and "
            f"tensor_parallel_size, which is {size}. {_would_do(sizes)}."
        )


def _why_not(config: DecoderConfig, layout: ParallelConfig) -> str:
    c, size = config, layout.tensor_size
    if size == 1:
        return ""
    unit = GROUP_UNIT if c.packing and c.packing.group_size else 1
    if not layout.has_attention_dp:
        if c.num_heads % size:
            return f"must divide the model's {c.num_heads} attention heads"
        for num_kv_heads, head_size, _ in c.all_heads:
            if num_kv_heads % size and size % num_kv_heads:
                return f"must divide the model's {num_kv_heads} KV heads, or be a multiple of that"
            width = c.num_heads // size * (c.latent.value_size if c.latent else head_size)
            if width % unit:
                return f"a rank's heads have {width} elements, and quantized ones come in {unit}s"
        if r := c.recurrent:
            if r.num_heads % size and size % r.num_heads:
                heads = f"the {r.num_heads} heads of the model's recurrent state"
                return f"must divide {heads}, or be a multiple of that"
            if (width := r.num_heads * r.values_size) % (size * unit):
                return f"a recurrent layer's {width} elements do not make {size} equal parts"
    slices = []
    if c.dense_layers:
        slices.append(("an MLP", c.intermediate_size, size))
    if c.experts is not None:
        slices.append(("an expert", c.experts.intermediate_size, size // layout.expert_size))
        slices.append(("the shared experts", c.experts.shared_size, size))
    for what, width, num_parts in slices:
        if 0 < -(-width // unit) < num_parts:
            return f"the {width} inner elements of {what} do not make {num_parts} parts"
    return f"the vocabulary has only {c.vocab_size} tokens" if c.vocab_size < size else ""


def _would_do(sizes: Iterable[int]) -> str:
    *others, last = sizes
    listed = ", ".join(map(str, others))
    return f"{listed} or {last} would do" if others else f"Only {last} would do"
