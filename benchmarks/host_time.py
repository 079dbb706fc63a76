"""The host's time in a GPU's step at batch 256, measured with no GPU.

The engine runs as on a GPU, with Llama-3-8B's 32 layers but toy widths, and with Triton's launches
and graphs' replays stubbed. A real launcher adds its own time to each launch of an eager step.
"""

import gc
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from unittest import mock

import torch
import triton
from report import describe_machine
from shapes import SHAPES, random_model
from torch import Tensor

from splitserve.core.config.settings import WorkerSettings
from splitserve.engine.build import allocate_kv, build_engine, with_defaults_for
from splitserve.engine.engine import Engine
from splitserve.engine.types.request import EngineRequest
from splitserve.engine.types.scheduler_output import SamplingParams
from splitserve.engine.types.sequence import RequestState
from splitserve.kernels.cuda.backend import TritonKernels
from splitserve.kernels.interface import SamplingTable
from splitserve.kernels.memory import CPU

NUM_STREAMS, NUM_STEPS, PROMPT_LENGTH = 256, 200, 64
TOY_WIDTHS = {"vocab_size": 16, "hidden_size": 4, "intermediate_size": 4, "head_size": 4}


class Stubbed(TritonKernels):
    def capture(self, function: Callable[[], Tensor]) -> Callable[[], Tensor]:
        out = function()
        return lambda: out

    def sample(
        self, logits: Tensor, table: SamplingTable, rows: Tensor, positions: Tensor
    ) -> Tensor:
        return super().sample(logits, table, rows, positions).zero_()


def step_ms(engine: Engine, has_prompts: bool) -> float:
    """The median, of all that a worker's engine thread does for a step."""
    times_s = []
    for index in range(NUM_STEPS):
        if has_prompts:
            request = EngineRequest([1] * PROMPT_LENGTH, 1, cache_salt=str(index))
            engine.add_request(RequestState(request))
        start_s = time.perf_counter()
        engine.step()
        engine.scheduler.take_outputs()
        assert engine.scheduler.load().num_running >= NUM_STREAMS
        times_s.append(time.perf_counter() - start_s)
    return 1e3 * statistics.median(times_s)


def main() -> None:
    print(describe_machine())
    torch.set_num_threads(1)
    kernels = Stubbed(CPU, is_batch_invariant=False)
    model = random_model(replace(SHAPES["Llama-3-8B"], **TOY_WIDTHS), kernels, torch.float32)
    given = {"max_batch_size": NUM_STREAMS + 2, "kv_cache_config": {"max_tokens": 1 << 17}}
    settings = with_defaults_for(kernels, WorkerSettings.model_validate(given))
    engine = build_engine(model, allocate_kv(model, settings), settings)
    for seed in range(NUM_STREAMS):
        request = EngineRequest([2], 3 * NUM_STEPS, SamplingParams(0.8, 0, 0.95, seed))
        engine.add_request(RequestState(request))
    gc.freeze()  # as a worker does
    print(f"A decode step, replayed: {step_ms(engine, has_prompts=False):.2f} ms")
    print(f"With a prompt of {PROMPT_LENGTH} tokens: {step_ms(engine, has_prompts=True):.2f} ms")


if __name__ == "__main__":
    with mock.patch.object(triton.JITFunction, "run", lambda *arguments, **options: None):
        main()
