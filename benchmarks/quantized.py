"""FP8 and four-bit checkpoints against unquantized ones. Exits with 1 if a target is missed.

Each model has four layers of Llama-3.2-1B's shape, with random weights, and computes in bfloat16.
MXFP4 experts of gpt-oss's shape are timed by themselves, against the rate at which memory is read.
"""

import os
import statistics
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from peers.limits import MachineLimits
from random_engine import SHORT_LLAMA, Stopwatch, medians, start
from report import Targets
from shapes import RandomWeights
from torch import Tensor

from splitserve.kernels.interface import Kernels, LinearStack
from splitserve.kernels.quantization import DOUBLED_E2M1, QuantizedMatrix
from splitserve.models.config.packing import Packing
from splitserve.models.loader.load import build_decoder
from splitserve.models.weights.reader import STORED_DTYPES, Stored

PREFILL_TOKENS = 512
NUM_EXPERTS, EXPERT_WIDTH = 32, 2880
_PASSES = 20
CONFIG = replace(SHORT_LLAMA, hidden_size=2048, intermediate_size=8192, head_size=64)
PACKINGS = {
    "bfloat16": None,
    "FP8": Packing("fp8", group_size=128, block_rows=128),
    "four-bit": Packing("awq", group_size=128),
}


class RandomQuantized(RandomWeights):
    """The layers' matrices are there in whichever form is asked for."""

    def __contains__(self, name: str) -> bool:
        return name.startswith("model.layers") and not name.endswith("g_idx")

    def describe(self, name: str) -> Stored:
        return Stored(torch.float8_e4m3fn if name in self else torch.bfloat16, (), Path(), range(0))

    def read(
        self,
        name: str,
        *shape: int,
        rows: range | None = None,
        columns: range | None = None,
        dtypes: Sequence[torch.dtype] = STORED_DTYPES,
    ) -> Tensor:
        if dtypes[0] == torch.int32:
            return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)
        if dtypes[0] == torch.float8_e4m3fn:
            return torch.randn(shape).mul_(64).clamp_(-448, 448).to(dtypes[0])
        if "scale" in name:
            return torch.full(shape, 3e-3 if name.endswith("scales") else 3e-4)
        return super().read(name, *shape, rows=rows, columns=columns)


def build(kernels: Kernels, packing: Packing | None) -> Stopwatch:
    weights = (RandomQuantized if packing else RandomWeights)(kernels.device, torch.bfloat16)
    config = replace(CONFIG, packing=packing)
    return Stopwatch(build_decoder(config, weights, kernels, torch.bfloat16, config.max_positions))


def random_experts(kernels: Kernels, num_outputs: int) -> LinearStack:
    values = torch.randint(16, (num_outputs, EXPERT_WIDTH), dtype=torch.uint8)
    scales = torch.full((num_outputs, EXPERT_WIDTH // 32), 2.0**-8).to(torch.float8_e8m0fnu)
    matrix = QuantizedMatrix(values, scales, 32, coding=DOUBLED_E2M1)
    return kernels.stack(
        [kernels.pack_quantized(matrix, torch.bfloat16) for _ in range(NUM_EXPERTS)]
    )


def share_of_bandwidth(kernels: Kernels, num_rounds: int) -> float:
    """One token takes each of the experts in turn, four at a time."""
    stacks = random_experts(kernels, 2 * EXPERT_WIDTH), random_experts(kernels, EXPERT_WIDTH)
    members = [each for stack in stacks for each in stack.members]
    size_bytes = sum(
        x.nbytes for each in members for x in (each.weight, each.scales) if x is not None
    )
    limits, x, shares = MachineLimits(size_bytes), torch.randn(1, EXPERT_WIDTH), []
    for _ in range(num_rounds):
        choices, start_s = torch.randperm(NUM_EXPERTS).int().view(-1, 1, 4), time.perf_counter()
        for expert_ids in [*choices] * _PASSES:
            kernels.mix_experts(x, expert_ids, torch.ones(1, 4), *stacks, 0, "silu")
        rate = _PASSES * size_bytes / (time.perf_counter() - start_s)
        shares.append(rate / limits.read_bytes_per_s([*os.sched_getaffinity(0)]))
    return statistics.median(shares)


def main() -> int:
    kernels, num_rounds = start(__doc__)
    models = {name: build(kernels, packing) for name, packing in PACKINGS.items()}
    size = {n: sum(t.nbytes for t in m.model.parameters.tensors()) for n, m in models.items()}
    single_s = medians(models, Stopwatch.decode_s, num_rounds)
    batch_s = medians(models, lambda each: each.decode_s(8), num_rounds)
    prefill_s = medians(models, lambda each: each.prefill_s(PREFILL_TOKENS), num_rounds)

    titles = "".join(f"{title:>18}" for title in ("decode", "decode of 8", "prefill"))
    print(f"{f'Medians of {num_rounds} rounds':<24}{'weights':>10}{titles}")
    for name in models:
        speeds = 1 / single_s[name], 8 / batch_s[name], PREFILL_TOKENS / prefill_s[name]
        columns = "".join(f"{speed:>9.1f} tokens/s" for speed in speeds)
        print(f"{name:<24}{size[name] / 2**20:>6.0f} MiB{columns}")
    targets = Targets()
    for name, most_size, least_speed in (("FP8", 0.55, 1.3), ("four-bit", 0.3, 1.5)):
        decode, prefill = (time_s["bfloat16"] / time_s[name] for time_s in (single_s, prefill_s))
        share = size[name] / size["bfloat16"]
        targets.at_most(f"Memory of {name}, against bfloat16", share, most_size, "times")
        targets.at_least(
            f"Decode of {name} at batch 1, against bfloat16", decode, least_speed, "times"
        )
        targets.at_least(f"Prefill of {name}, against bfloat16", prefill, 0.85, "times")
    share = 100 * share_of_bandwidth(kernels, num_rounds)
    targets.at_least("Decode of MXFP4 experts, against the bandwidth limit", share, 75, "%")
    return min(1, targets.num_missed)


if __name__ == "__main__":
    sys.exit(main())
