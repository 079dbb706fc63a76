"""Building the recurrent layers. A head's state has its matrices first, and then its windows."""

import itertools
from collections.abc import Sequence

from torch import Tensor

from ....kernels.interface import Conv, GatedNorm, Linear, Scan
from ...config.decoder_config import Recurrent
from ...layers.common import Columns, Sublayer
from ...layers.recurrent import Input, LinearAttention, ShortConv
from ...weights.slices import Slice, merged_slices, scaled, shifted
from .context import BuildContext


def recurrent(context: BuildContext, prefix: str, r: Recurrent) -> Sublayer:
    module = _Module(context, f"{prefix}.{context.config.names.recurrent}", r)
    kinds = {"conv": _short_conv, "gated_delta": _gated_delta, "kda": _kda, "mamba2": _mamba2}
    return kinds[r.kind](module, r)


class _Module:
    """Reads this rank's heads of one layer's weights. Sizes are those of one head."""

    def __init__(self, context: BuildContext, name: str, r: Recurrent) -> None:
        self.context, self.name, self._r = context, name, r
        self.heads = context.shard.heads.of(r.num_heads)
        self.projections: list[tuple[Linear, ...]] = []
        self._window_start = r.key_size * r.values_size

    def project(self, sizes: dict[str, Sequence[int]], is_by_head: bool = False) -> list[Input]:
        """Add one projection, of these matrices. Each has some inputs, one after another.

        If it `is_by_head`, a matrix has all inputs of one head before those of the next.
        """
        slices, inputs, start, count = list[Slice](), list[Input](), 0, len(self.heads)
        for name, own in sizes.items():
            for together in [own] if is_by_head else [[size] for size in own]:
                firsts = itertools.accumulate(together, initial=start)
                for first, size in zip(firsts, together, strict=False):
                    columns = Columns(first, count, size, sum(together))
                    inputs.append((len(self.projections), columns))
                start += count * sum(together)
            outputs = [self._rows(size) for size in ([sum(own)] if is_by_head else own)]
            slices += merged_slices([f"{self.name}.{name}"], outputs, self._hidden_size)
        self.projections.append((self.context.packer.linear(*slices, has_bias=self._r.has_bias),))
        return inputs

    def project_low_rank(self, down: str, up: str, size: int) -> Input:
        (num_rows, rows), linear = self._rows(size), self.context.packer.linear
        first = linear(Slice.of(f"{self.name}.{down}", size, self._hidden_size))
        second = linear(Slice.of(f"{self.name}.{up}", num_rows, size, rows=rows))
        self.projections.append((first, second))
        return len(self.projections) - 1, Columns(0, len(self.heads), size, size)

    def convs(self, name: str, *sizes: int) -> list[Conv]:
        """A stored convolution, cut into one for each input. Each gets room for a window."""
        r, read, name = self._r, self.context.float32_runs, f"{self.name}.{name}"
        *starts, total = itertools.accumulate((r.num_heads * size for size in sizes), initial=0)
        runs = [shifted(self._rows(size)[1], at) for size, at in zip(sizes, starts, strict=True)]
        taps = [scaled(run, r.conv_width) for run in runs]
        weights = read(f"{name}.weight", (total, 1, r.conv_width), *taps)
        biases = read(f"{name}.bias", (total,), *runs) if r.has_conv_bias else [None] * len(runs)
        activation, convs = r.activation or "identity", []
        for weight, bias, size in zip(weights, biases, sizes, strict=True):
            convs.append(Conv(weight.view(-1, r.conv_width), bias, activation, self._window_start))
            self._window_start += (r.conv_width - 1) * size
        return convs

    def vector(self, name: str, size: int, shape: tuple[int, ...] = ()) -> Tensor:
        total, own = self._rows(size)
        return self.context.float32_runs(f"{self.name}.{name}", shape or (total,), own)[0]

    def value_norm(self, name: str) -> Tensor:
        """The weight of a norm that all value heads share."""
        size = self._r.value_size
        return self.context.float32_runs(f"{self.name}.{name}.weight", (size,), range(size))[0]

    def output(self, name: str) -> tuple[Columns | None, Linear]:
        """Ranks that have the same head each multiply a part of its result."""
        split, (size, computed) = self.context.shard.heads, self._rows(self._r.values_size)
        own = split.of(size)
        piece = Slice.of(f"{self.name}.{name}", self._hidden_size, size, columns=own)
        options = {"has_bias": self._r.has_bias, "adds_bias": split.part == 0}
        columns = None if own == computed else Columns.run(own.start - computed.start, len(own))
        return columns, self.context.packer.linear(piece, **options)

    @property
    def _hidden_size(self) -> int:
        return self.context.config.hidden_size

    def _rows(self, size: int) -> tuple[int, range]:
        return self.context.heads(self._r.num_heads, size)


def _short_conv(m: _Module, r: Recurrent) -> ShortConv:
    m.project({"in_proj": [r.values_size] * 3})
    ((projection,),), (conv,) = m.projections, m.convs("conv", r.values_size)
    _, output = m.output("out_proj")  # it has as many heads as attention, so no ranks share one
    return ShortConv(projection, len(m.heads), conv, output)


def _gated_delta(m: _Module, r: Recurrent) -> LinearAttention:
    """Quantizers leave the two small matrices alone, so those are multiplied apart."""
    sizes, count = (r.key_size, r.key_size, r.values_size), r.values_per_head
    if r.is_stored_by_head:
        *qkv, gates = m.project({"in_proj_qkvz": [*sizes, r.values_size]}, is_by_head=True)
        betas, steps = m.project({"in_proj_ba": [count, count]}, is_by_head=True)
    else:
        *qkv, gates = m.project({"in_proj_qkv": sizes, "in_proj_z": [r.values_size]})
        betas, steps = m.project({"in_proj_b": [count], "in_proj_a": [count]})
    convs = tuple(zip(qkv, m.convs("conv1d", *sizes), strict=True))
    rule = Scan(r.key_size, r.value_size, m.vector("A_log", count), m.vector("dt_bias", count))
    norm = GatedNorm(m.value_norm("norm"), r.value_size, m.context.config.norm_eps, "silu")
    output = m.output("out_proj")
    return LinearAttention(tuple(m.projections), convs, steps, betas, rule, gates, norm, *output)


def _kda(m: _Module, r: Recurrent) -> LinearAttention:
    size = r.key_size
    qkv, (betas,) = m.project({f"{x}_proj": [size] for x in "qkv"}), m.project({"b_proj": [1]})
    steps, gates = (m.project_low_rank(f"{x}_a_proj", f"{x}_b_proj", size) for x in "fg")
    convs = tuple(zip(qkv, (m.convs(f"{x}_conv1d", size)[0] for x in "qkv"), strict=True))
    log_rates = m.vector("A_log", 1, shape=(1, 1, r.num_heads, 1))
    rule = Scan(size, size, log_rates, m.vector("dt_bias", size))
    norm = GatedNorm(m.value_norm("o_norm"), size, m.context.config.norm_eps, "sigmoid")
    output = m.output("o_proj")
    return LinearAttention(tuple(m.projections), convs, steps, betas, rule, gates, norm, *output)


def _mamba2(m: _Module, r: Recurrent) -> LinearAttention:
    sizes, count = (r.values_size, r.key_size, r.key_size), r.values_per_head
    gates, *xbc, steps = m.project({"in_proj": [r.values_size, *sizes, count]})
    convs = tuple(zip(xbc, m.convs("conv1d", *sizes), strict=True))[::-1]
    rule = Scan(r.key_size, r.value_size, *(m.vector(x, count) for x in ("A_log", "dt_bias", "D")))
    weight, eps = m.vector("norm.weight", r.values_size), m.context.config.norm_eps
    norm = GatedNorm(weight, r.values_size, eps, "silu", gates_first=True)
    output = m.output("out_proj")
    return LinearAttention(tuple(m.projections), convs, steps, None, rule, gates, norm, *output)
