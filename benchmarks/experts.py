"""Decode time against the number of active and of all experts. Exits with 1 if a target is missed.

Each model has four layers of random bfloat16 weights, and experts of 3 MiB. Even four active ones
in each layer are more than most processors' caches keep.
"""

import sys
from dataclasses import replace

import torch
from random_engine import SHORT_LLAMA, Stopwatch, medians, start
from report import Targets
from shapes import random_model

from splitserve.models.config.decoder_config import DecoderConfig, Experts

COUNTS = [(8, 8), (8, 64), (4, 64), (16, 64), (64, 64)]  # active, and all


def mixture(num_active: int, num_experts: int) -> DecoderConfig:
    experts = Experts(tuple(range(SHORT_LLAMA.num_layers)), num_experts, 512, num_active)
    return replace(SHORT_LLAMA, hidden_size=1024, num_heads=8, num_kv_heads=2, experts=experts)


def main() -> int:
    kernels, num_rounds = start(__doc__)
    models = {c: Stopwatch(random_model(mixture(*c), kernels, torch.bfloat16)) for c in COUNTS}
    step_s = medians(models, Stopwatch.decode_s, num_rounds)

    print(f"{f'Medians of {num_rounds} rounds':<24}{'decode step':>14}{'against 8 of 64':>18}")
    for (num_active, num_experts), time_s in step_s.items():
        name = f"{num_active} of {num_experts} experts"
        print(f"{name:<24}{time_s * 1e3:>11.2f} ms{time_s / step_s[8, 64]:>18.2f}")
    targets = Targets()
    targets.at_most("Time with 8 of 64, against 8 of 8", step_s[8, 64] / step_s[8, 8], 1.2, "times")
    share = step_s[8, 64] / step_s[64, 64]
    targets.at_most("Time with 8 of 64, against 64 of 64", share, 0.25, "times")
    return min(1, targets.num_missed)


if __name__ == "__main__":
    sys.exit(main())
