"""What this machine can do at most, right now, on one core or on all."""

import ctypes
import math
import mmap
import os
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np

from splitserve.models.config.checkpoint import Checkpoint

_READ_BYTES = 15e9
_ROUNDS = 20_000_000


@dataclass(frozen=True)
class ModelCosts:
    """The least that a model of Llama's shape must read and multiply, in bfloat16."""

    weight_bytes: int  # read for each decoded token
    kv_bytes: int  # and this for each token before it
    linear_flop: int  # for each token of a prompt
    attention_flop: int  # and this for each token before it

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self:
        config = checkpoint.read_json("config.json")
        width, num_layers = config["hidden_size"], config["num_hidden_layers"]
        head_size = config.get("head_dim") or width // config["num_attention_heads"]
        queries, keys = (config[f"num_{x}_heads"] * head_size for x in ("attention", "key_value"))
        weights = num_layers * width * (2 * queries + 2 * keys + 3 * config["intermediate_size"])
        head = width * config["vocab_size"]
        return cls(
            2 * (weights + head), 4 * num_layers * keys, 2 * weights, 4 * num_layers * queries
        )

    def prefill_flop(self, length: int) -> float:
        return length * (self.linear_flop + self.attention_flop * (length + 1) / 2)


class MachineLimits:
    def __init__(self, size_bytes: int) -> None:
        """Reads go round a buffer of this size, so that caches help them as they help a model."""
        with tempfile.TemporaryDirectory() as folder:
            source, library = Path(__file__).with_suffix(".cpp"), Path(folder, "limits.so")
            flags = ["-std=c++17", "-O3", "-march=native", "-ffp-contract=fast", "-shared", "-fPIC"]
            subprocess.run(["c++", *flags, source, "-o", library], check=True)
            self._loops = ctypes.CDLL(str(library))
        self._loops.read_memory.argtypes = [ctypes.c_void_p, ctypes.c_int64]
        self._loops.multiply.argtypes = [ctypes.c_int64, ctypes.c_float]
        self._loops.multiply.restype = ctypes.c_double
        region = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        region.madvise(mmap.MADV_HUGEPAGE)
        self._memory = np.frombuffer(region, np.uint8)
        self._memory.fill(1)

    def read_bytes_per_s(self, cores: list[int]) -> float:
        share = len(self._memory) // len(cores) // 64 * 64
        num_passes = math.ceil(_READ_BYTES / len(self._memory))

        def read(index: int) -> float:
            for _ in range(num_passes):
                self._loops.read_memory(self._memory.ctypes.data + index * share, share)
            return num_passes * share

        return _rate(cores, read)

    def flop_per_s(self, cores: list[int]) -> float:
        return _rate(cores, lambda index: self._loops.multiply(_ROUNDS, 0.5))


def _rate(cores: list[int], work: Callable[[int], float]) -> float:
    def on_core(index: int) -> float:
        os.sched_setaffinity(0, [cores[index]])  # this thread's
        return work(index)

    with ThreadPoolExecutor(len(cores)) as pool:
        start_s = time.perf_counter()
        return sum(pool.map(on_core, range(len(cores)))) / (time.perf_counter() - start_s)
