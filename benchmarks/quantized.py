"""FP8 and four-bit checkpoints against unquantized ones. Exits with 1 if a target is missed.

Each model has four layers of Llama-3.2-1B's shape, with random weights, and computes in bfloat16.
"""

import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from random_engine import SHORT_LLAMA, Stopwatch, medians, start
from report import Targets
from shapes import RandomWeights
from torch import Tensor

from splitserve.kernels.interface import Kernels
from splitserve.models.config.packing import Packing
from splitserve.models.loader.load import build_decoder
from splitserve.models.weights.reader import STORED_DTYPES, Stored

PREFILL_TOKENS = 512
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
    return min(1, targets.num_missed)


if __name__ == "__main__":
    sys.exit(main())
