"""The engine against transformers' `generate`, on one core. Exits with 1 if a target is missed.

The contenders take turns within each round, so that a noisy machine slows them alike.
"""

import argparse
import os
import random
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import transformers
from report import Targets, describe_machine

from splitserve.core.config.settings import DEFAULT_MODEL, WorkerSettings
from splitserve.engine.build import allocate_kv, build_engine
from splitserve.engine.types.request import EngineRequest
from splitserve.engine.types.sequence import RequestState
from splitserve.kernels.selection import select_kernels
from splitserve.models.config.checkpoint import Checkpoint, find_checkpoint
from splitserve.models.loader.load import load_model

PREFILL_TOKENS = 512
DECODE_PROMPT_TOKENS = 32
DECODE_TOKENS = 64

Generate = Callable[[list[int], int], list[float]]
"""Given a prompt and a number of greedy tokens: the time of the start, and of each token."""


def splitserve_engine(checkpoint: Checkpoint, kernels: str) -> tuple[str, Generate]:
    settings = WorkerSettings.model_validate(
        {"kv_cache_config": {"enable_block_reuse": False, "max_tokens": 2 * PREFILL_TOKENS}}
    )
    model = load_model(checkpoint, select_kernels(kernels, num_threads=1), "bfloat16")
    engine = build_engine(model, allocate_kv(model, settings), settings)

    def generate(prompt: list[int], num_tokens: int) -> list[float]:
        times = [time.perf_counter()]
        engine.add_request(RequestState(EngineRequest(prompt, num_tokens)))
        while engine.step():
            times += [time.perf_counter() for _ in engine.scheduler.take_outputs()]
        return times

    return f"splitserve, bfloat16, {model.kernels.name}", generate


class _Stopwatch:
    """A streamer. `generate` hands it the prompt, and then each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, token_ids: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def transformers_generate(checkpoint: Checkpoint, dtype: str) -> tuple[str, Generate]:
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(checkpoint.folder, dtype=dtype)
    model.generation_config.eos_token_id = None

    def generate(prompt: list[int], num_tokens: int) -> list[float]:
        ids, stopwatch = torch.tensor([prompt]), _Stopwatch()
        options = {"max_new_tokens": num_tokens, "do_sample": False, "streamer": stopwatch}
        with torch.inference_mode():
            model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        return stopwatch.times

    return f"transformers, {dtype}", generate


def measure(generate: Generate, prompt: list[int]) -> tuple[float, float]:
    """Seconds for each decoded token, and for the prefill."""
    _, first, *rest = generate(prompt[:DECODE_PROMPT_TOKENS], 1 + DECODE_TOKENS)
    assert len(rest) == DECODE_TOKENS
    start, end = generate(prompt, 1)
    return (rest[-1] - first) / DECODE_TOKENS, end - start


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--kernels", default="auto")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()

    checkpoint = find_checkpoint(arguments.model)
    # float32 has no target. It is there because torch's bfloat16 is slow on many processors.
    contenders = [
        splitserve_engine(checkpoint, arguments.kernels),
        transformers_generate(checkpoint, "bfloat16"),
        transformers_generate(checkpoint, "float32"),
    ]
    vocab_size = checkpoint.read_json("config.json")["vocab_size"]
    prompt = random.Random(0).choices(range(vocab_size), k=PREFILL_TOKENS)
    _warm_up, *rounds = (
        [measure(generate, prompt) for _, generate in contenders]
        for _ in range(1 + arguments.rounds)
    )

    print(f"{checkpoint.name} on one core of {describe_machine()}")
    print(f"{f'Medians of {len(rounds)} rounds':<40}{'decode':>18}{'prefill':>18}")
    for index, (name, _) in enumerate(contenders):
        decode_s, prefill_s = (statistics.median(r[index][i] for r in rounds) for i in (0, 1))
        print(f"{name:<40}{1 / decode_s:>9.1f} tokens/s{PREFILL_TOKENS / prefill_s:>9.0f} tokens/s")
    decode, prefill = (statistics.median(r[1][i] / r[0][i] for r in rounds) for i in (0, 1))
    targets = Targets()
    targets.at_least("Decode at batch 1, against bfloat16", decode, 4, "times")
    targets.at_least(f"Prefill of {PREFILL_TOKENS} tokens, against bfloat16", prefill, 1.4, "times")
    return min(1, targets.num_missed)


if __name__ == "__main__":
    sys.exit(main())
