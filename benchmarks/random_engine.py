"""Timing models with random weights through the engine, on one core."""

import argparse
import os
import random
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TypeVar

from report import describe_machine
from shapes import SHAPES

from splitserve.core.config.settings import WorkerSettings
from splitserve.engine.build import allocate_kv, build_engine
from splitserve.engine.types.request import EngineRequest
from splitserve.engine.types.sequence import RequestState
from splitserve.kernels.interface import Kernels
from splitserve.kernels.selection import select_kernels
from splitserve.models.layers.model import Model

Key = TypeVar("Key")

# A few layers and a small vocabulary, so that the time is that of the layers' matrices.
SHORT_LLAMA = replace(SHAPES["Llama-3-8B"], vocab_size=1024, num_layers=4)
_DECODE_STEPS = 8


def start(description: str | None) -> tuple[Kernels, int]:
    """The kernels and the number of rounds that the command line asks for."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--kernels", default="auto")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    kernels = select_kernels(arguments.kernels, num_threads=1)
    print(f"{kernels.name} on one core of {describe_machine()}")
    return kernels, arguments.rounds


class Stopwatch:
    def __init__(self, model: Model, max_tokens: int = 2048) -> None:
        settings = WorkerSettings.model_validate(
            {"kv_cache_config": {"enable_block_reuse": False, "max_tokens": max_tokens}}
        )
        self.model = model
        self._engine = build_engine(model, allocate_kv(model, settings), settings)
        self._random = random.Random(0)

    def decode_s(self, batch_size: int = 1) -> float:
        """For one step."""
        return statistics.median(self._step_times_s(batch_size, 1, _DECODE_STEPS))

    def prefill_s(self, num_tokens: int) -> float:
        return sum(self._step_times_s(1, num_tokens, 1))

    def _step_times_s(self, batch_size: int, prompt_length: int, num_tokens: int) -> list[float]:
        vocabulary, times_s = range(self.model.dimensions.vocab_size), []
        for _ in range(batch_size):
            prompt = self._random.choices(vocabulary, k=prompt_length)
            self._engine.add_request(RequestState(EngineRequest(prompt, num_tokens)))
        while True:
            start_s = time.perf_counter()
            if not self._engine.step():
                return times_s
            times_s.append(time.perf_counter() - start_s)
            self._engine.scheduler.take_outputs()


def medians(
    contenders: Mapping[Key, Stopwatch], measure: Callable[[Stopwatch], float], num_rounds: int
) -> dict[Key, float]:
    """The contenders take turns within each round, so that a noisy machine slows them alike."""
    _warm_up, *rounds = (
        {key: measure(each) for key, each in contenders.items()} for _ in range(1 + num_rounds)
    )
    return {key: statistics.median(each[key] for each in rounds) for key in contenders}
