"""T5's positions: each head adds to a score a number that goes by how far back the key is."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.interface import BIAS_SLACK


def distance_table(by_bucket: Tensor, max_distance: int, length: int) -> Tensor:
    """From `[bucket, head]`, a `KeySpans.bias` whose column `length - 1` is for distance 0.

    Half of the buckets have one distance each. The rest widen, by equal factors.
    """
    num_buckets, distances = len(by_bucket), torch.arange(length - 1, -1, -1)
    num_exact = num_buckets // 2
    share = (distances.clamp(num_exact) / num_exact).log() / math.log(max_distance / num_exact)
    wide = (num_exact + (share * (num_buckets - num_exact)).long()).clamp(max=num_buckets - 1)
    buckets = torch.where(distances < num_exact, distances, wide)
    return F.pad(by_bucket.float()[buckets].T, (0, BIAS_SLACK)).contiguous()
