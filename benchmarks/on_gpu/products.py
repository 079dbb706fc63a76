"""Experts and FP8 products, against the card's bandwidth and against torch's products."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from report import Targets, describe_error
from torch import Tensor

from splitserve.kernels.interface import Linear, LinearStack
from splitserve.kernels.quantization import QuantizedMatrix, quantize

from .card import Card, Limits, compare

FP8 = torch.float8_e4m3fn
GROUP = 128  # DeepSeek's weights have a scale for each square of this side
_FP8_ERROR = 0.08  # rounding the activations to e4m3 costs about 3 % in each product


class ExpertShape(NamedTuple):
    num_experts: int
    top_k: int
    hidden_size: int
    intermediate_size: int
    is_fp8: bool


def random_fp8(card: Card, rows: int, columns: int) -> QuantizedMatrix:
    squares = torch.rand(-(-rows // GROUP), -(-columns // GROUP), device=card.device)
    scales = ((0.5 + squares) / (50 * columns**0.5)).repeat_interleave(GROUP, 0)[:rows]
    return QuantizedMatrix((50 * card.random(rows, columns)).to(FP8), scales, GROUP)


def scaled_mm_arguments(x: Tensor, matrix: QuantizedMatrix) -> tuple:
    """torch wants both sets of scales column-major, and a multiple of four groups in a row."""
    values, scales = quantize(x.unflatten(1, (-1, GROUP)), FP8, torch.float32)
    return (
        values.flatten(1),
        matrix.values.T,
        scales.T.contiguous().T,
        F.ScalingType.BlockWise1x128,
        matrix.scales[::GROUP].contiguous().T,
        F.ScalingType.BlockWise128x128,
    )


def measure_fp8_product(
    card: Card, targets: Targets, name: str, num_tokens: int, rows: int, columns: int
) -> None:
    """Ours is timed with the rounding of its activations, and torch's without."""
    matrix, x = random_fp8(card, rows, columns), card.random(num_tokens, columns)
    layer: Linear = card.kernels.pack_quantized(matrix, card.dtype)
    expected = x @ matrix.dequantize().to(card.dtype).T
    compare(targets, name, card.kernels.linear(x, layer), expected, _FP8_ERROR)
    time_s = card.seconds(lambda: card.kernels.linear(x, layer))
    targets.note(f"{name}: rate", 2 * num_tokens * rows * columns / time_s / 1e12, "TFLOP/s")
    arguments, name = scaled_mm_arguments(x, matrix), f"{name}, against scaled_mm"
    try:
        peer_s = card.seconds(lambda: F.scaled_mm(*arguments))
    except (RuntimeError, ValueError) as error:  # only Hopper takes these scales
        targets.skip(name, describe_error(error))
    else:
        targets.at_least(name, 100 * peer_s / time_s, 90, "% of its speed")


class Experts:
    """One layer's, with every expert as likely to be chosen as any other."""

    def __init__(self, card: Card, shape: ExpertShape) -> None:
        self._card, self._shape = card, shape
        width, inner = shape.hidden_size, shape.intermediate_size
        self._gate_up, self._dense_gate_up = self._stack(2 * inner, width)
        self._down, self._dense_down = self._stack(width, inner)

    def measure_decode(self, targets: Targets, name: str, num_tokens: int, limits: Limits) -> None:
        # Several batches in turn, or the weights of a small one would stay in the L2 cache.
        batches = [self._batch(num_tokens) for _ in range(1 if self._card.is_toy else 16)]
        recorded = self._card.kernels.capture(lambda: [self._mix(*each) for each in batches][-1])
        num_read = sum(len(ids.unique()) for _, ids, _ in batches)
        expert_bytes = sum(stack.members[0].weight.nbytes for stack in (self._gate_up, self._down))
        share = num_read * expert_bytes / self._card.seconds(recorded) / limits.bytes_per_s
        targets.at_least(name, 100 * share, 70, "% of the copy's bandwidth")

    def measure_prefill(self, targets: Targets, name: str, num_tokens: int) -> None:
        """Ours is timed with its sorting and summing. torch's gets sorted rows, in 16 bits."""
        card, (x, ids, weights) = self._card, self._batch(num_tokens)
        time_s = card.seconds(lambda: self._mix(x, ids, weights))
        targets.note(f"{name}: time", 1e3 * time_s, "ms")

        order = ids.flatten().argsort()
        counts = ids.flatten().bincount(minlength=self._shape.num_experts)
        ends = counts.cumsum(0, dtype=torch.int32)
        rows = F.pad(x[order // self._shape.top_k], (0, 0, 0, 1))  # it wants a row to spare

        def multiply() -> Tensor:
            gate, up = F.grouped_mm(rows, self._dense_gate_up.mT, offs=ends).chunk(2, dim=1)
            return F.grouped_mm(F.silu(gate) * up, self._dense_down.mT, offs=ends)

        outputs = multiply()[order.argsort()].view(num_tokens, self._shape.top_k, -1)
        expected = (weights.to(card.dtype)[:, None] @ outputs)[:, 0]
        limit = _FP8_ERROR if self._shape.is_fp8 else 0.03
        compare(targets, name, self._mix(x, ids, weights), expected, limit)
        share = card.seconds(multiply) / time_s
        targets.at_least(f"{name}, against grouped_mm", 100 * share, 90, "% of its speed")

    def _stack(self, rows: int, columns: int) -> tuple[LinearStack, Tensor]:
        """Ours, and the same weights in 16 bits."""
        card, kernels = self._card, self._card.kernels
        dense = card.random(self._shape.num_experts, rows, columns).mul_(columns**-0.5)
        if not self._shape.is_fp8:
            return kernels.stack([kernels.pack(each) for each in dense]), dense
        members = []
        for each in dense:
            each.copy_((matrix := random_fp8(card, rows, columns)).dequantize())
            members.append(kernels.pack_quantized(matrix, card.dtype))
        return kernels.stack(members), dense

    def _batch(self, num_tokens: int) -> tuple[Tensor, Tensor, Tensor]:
        scores = torch.rand(num_tokens, self._shape.num_experts, device=self._card.device)
        best, ids = scores.topk(self._shape.top_k)
        return self._card.random(num_tokens, self._shape.hidden_size), ids.int(), best.softmax(1)

    def _mix(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return self._card.kernels.mix_experts(x, ids, weights, self._gate_up, self._down, 0)
