"""What handing a long prompt from a context server to a generation server costs, on one host.

Exits with 1 if a target is missed.
"""

import argparse
import ctypes
import itertools
import random
import statistics
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass

import grpc
from report import Targets, describe_machine

from splitserve.core.config.settings import DEFAULT_MODEL
from splitserve.kernels.memory import allocate
from splitserve.loadtest.fleet import start_fleet
from splitserve.v1.inference_pb2 import (
    REQUEST_TYPE_CONTEXT_ONLY,
    REQUEST_TYPE_GENERATION_ONLY,
    OutputConfig,
    PerfMetrics,
    Request,
)
from splitserve.v1.inference_pb2_grpc import InferenceStub

PROMPT_LENGTH = 2048
_BLOCK_LENGTH = 32
_RING_BYTES = 256 << 20

# Two prompts take turns. The context server keeps both, so it computes each only once. The
# generation server has room for one, so it pulls all of it every time.
_POOLS = (
    f"context_servers.kv_cache_config.max_tokens={4 * PROMPT_LENGTH}",
    f"generation_servers.kv_cache_config.max_tokens={PROMPT_LENGTH + _BLOCK_LENGTH}",
)


@dataclass(frozen=True)
class HandOff:
    size_bytes: int
    prefill_s: float  # the faster of two. The others are medians.
    hand_off_s: float  # from the context reply in the router, until the sequence is in a step
    pull_s: float  # until the source has confirmed it
    memmove_s: float

    @property
    def percent_of_prefill(self) -> float:
        return 100 * self.hand_off_s / self.prefill_s

    @property
    def percent_of_memmove(self) -> float:
        """The pull's speed."""
        return 100 * self.memmove_s / self.pull_s


def measure_hand_off(
    model: str = DEFAULT_MODEL, num_hand_offs: int = 16, split: str = "1P1D"
) -> HandOff:
    prompts = [random.choices(range(1000), k=PROMPT_LENGTH) for _ in range(2)]
    prefills_s, hand_offs_s, pulls_s, memmoves_s = [], [], [], []
    with (
        start_fleet(split, model, [*_POOLS, "device=cpu"]) as fleet,
        grpc.insecure_channel(fleet.grpc_address) as channel,
    ):
        stub = InferenceStub(channel)
        # A pair's first pull also probes the path and connects.
        _, warm_up = run_phases(stub, [0] * _BLOCK_LENGTH)
        size_bytes = warm_up.kv_cache_size * PROMPT_LENGTH // _BLOCK_LENGTH
        memmoves = _time_memmoves(size_bytes)
        for index in range(num_hand_offs):
            context, generation = run_phases(stub, prompts[index % 2])
            assert generation.kv_cache_size == size_bytes, "the prompt was not pulled whole"
            if context.num_reused_blocks == 0:
                prefills_s.append(context.first_token_time - context.first_scheduled_time)
            hand_offs_s.append(generation.first_scheduled_time - context.first_token_time)
            pulls_s.append(generation.kv_cache_transfer_end - generation.kv_cache_transfer_start)
            memmoves_s.append(next(memmoves))
    medians = map(statistics.median, (hand_offs_s, pulls_s, memmoves_s))
    return HandOff(size_bytes, min(prefills_s), *medians)


def run_phases(stub: InferenceStub, prompt: list[int]) -> tuple[PerfMetrics, PerfMetrics]:
    """One request for each, since a whole one does not say when it joined the second batch.

    So the hand-off includes a trip to this client and back, which a whole request is spared.
    """
    request = Request(
        input_token_ids=prompt,
        max_tokens=2,
        ignore_eos=True,
        request_type=REQUEST_TYPE_CONTEXT_ONLY,
        output_config=OutputConfig(return_perf_metrics=True),
    )
    (first,) = stub.Generate(request)
    request.request_type = REQUEST_TYPE_GENERATION_ONLY
    request.context_phase_params.CopyFrom(first.result.context_phase_params)
    (rest,) = stub.Generate(request)
    return first.result.perf_metrics, rest.result.perf_metrics


def _time_memmoves(size_bytes: int) -> Iterator[float]:
    """Between huge pages that are mapped, and cold: each copy takes the next part of a ring."""
    num_parts = -(-_RING_BYTES // size_bytes)
    sources, destinations = (allocate(num_parts * size_bytes).fill_(1) for _ in range(2))
    for offset in itertools.cycle(range(0, len(sources), size_bytes)):
        time.sleep(0.05)  # until the fleet has freed its blocks, and left the cores to this
        start_s = time.perf_counter()
        ctypes.memmove(destinations.data_ptr() + offset, sources.data_ptr() + offset, size_bytes)
        yield time.perf_counter() - start_s


def run(model: str, targets: Targets) -> None:
    figures = measure_hand_off(model)
    print(
        f"{PROMPT_LENGTH} tokens, {figures.size_bytes / 1e6:.0f} MB: "
        f"prefill {figures.prefill_s:.2f} s, hand-off {1e3 * figures.hand_off_s:.1f} ms, "
        f"pull {1e3 * figures.pull_s:.1f} ms on two threads, "
        f"memmove {1e3 * figures.memmove_s:.1f} ms on one."
    )
    targets.at_most("Hand-off, as a share of the prefill", figures.percent_of_prefill, 2, "%")
    targets.at_least("The pull's speed, against memmove's", figures.percent_of_memmove, 70, "%")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    model, targets = parser.parse_args().model, Targets()
    print(f"{model} on {describe_machine()}")
    run(model, targets)
    return min(1, targets.num_missed)


if __name__ == "__main__":
    sys.exit(main())
