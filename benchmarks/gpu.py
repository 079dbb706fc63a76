"""The GPU path against the card's own limits, on Llama-3-8B's shapes with random weights.

It needs 40 GB of GPU memory and no download. Exits with 1 if a target is missed.
"""

import argparse
import functools
import gc
import itertools
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from unittest import mock

import torch
import torch.nn.functional as F
from report import Targets, describe_machine
from shapes import SHAPES, random_model
from torch.nn.attention import SDPBackend, sdpa_kernel

from splitserve.core.errors import SetupError
from splitserve.core.settings import WorkerSettings
from splitserve.engine import describe
from splitserve.engine.assembly import build_engine, with_defaults_for
from splitserve.engine.engine import Engine
from splitserve.engine.job import Job, Sampling
from splitserve.kernels.interface import PagedBatch
from splitserve.kernels.paged_kv import PagedKv
from splitserve.kernels.selection import select_kernels
from splitserve.models.decoder import Decoder

BLOCK = 32


@dataclass(frozen=True)
class Sizes:
    """Each pair is (sequences, tokens in each)."""

    decodes: tuple[tuple[int, int], ...] = ((256, 512), (16, 8192))
    prefills: tuple[tuple[int, int], ...] = ((8, 1024), (1, 8192))
    full_batch: tuple[int, int] = (256, 384)
    pool_tokens: int = 131072
    num_repeats: int = 50


class Bench:
    def __init__(self, model: Decoder, sizes: Sizes) -> None:
        self.model, self.sizes, self.device = model, sizes, model.kernels.device
        (group,) = model.cache_groups(BLOCK)
        self.kv = PagedKv.allocate(group, sizes.pool_tokens // BLOCK, self.device)
        self.kv.blocks.view(model.dtype).normal_()
        self.token_bytes = group.block_size_bytes // BLOCK

    def seconds(self, function: Callable[[], object]) -> float:
        """The median. Each call must be long beside a launch and a synchronization."""
        times = []
        for _ in range(2 + self.sizes.num_repeats):
            function()
            if self.device.type == "cuda":
                torch.cuda.synchronize()
            times.append(time.perf_counter())
        return statistics.median(b - a for a, b in itertools.pairwise(times[1:]))

    def bandwidth(self) -> float:
        """Bytes read and written each second, in a plain copy."""
        source, destination = self.kv.blocks.view(torch.int64).chunk(2)
        return self.kv.blocks.nbytes / self.seconds(lambda: destination.copy_(source))

    def attention_s(self, num_sequences: int, length: int, num_queries: int) -> float:
        """For all layers, over shuffled blocks."""
        config, kernels = self.model.config, self.model.kernels
        rows = torch.arange(num_sequences + 1, dtype=torch.int32, device=self.device)
        tables = torch.randperm(len(self.kv.blocks), dtype=torch.int32, device=self.device)
        positions = torch.arange(
            length - num_queries, length, dtype=torch.int32, device=self.device
        )
        batch = PagedBatch(
            self.kv,
            block_tables=tables[: num_sequences * length // BLOCK].view(num_sequences, -1),
            positions=positions.repeat(num_sequences),
            token_rows=rows[:-1].repeat_interleave(num_queries),
            query_starts=rows * num_queries,
            num_decodes=num_sequences if num_queries == 1 else 0,
        )
        width = (config.num_heads + 2 * config.num_kv_heads) * config.head_size
        qkv = self._random(num_sequences * num_queries, width)

        def attend() -> torch.Tensor:
            for layer in range(config.num_layers):
                out = kernels.attention(qkv, batch, layer, config.head_size**-0.5)
            return out

        return self.seconds(kernels.record(attend))

    def flash_s(self, num_sequences: int, length: int) -> float:
        """The same work in torch's flash attention, on contiguous keys and values."""
        config = self.model.config
        counts = (config.num_heads, config.num_kv_heads, config.num_kv_heads)
        qkv = [self._random(num_sequences, n, length, config.head_size) for n in counts]

        def attend() -> None:
            for _ in range(config.num_layers):
                F.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True)

        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            return self.seconds(attend)

    def engine(self) -> Engine:
        settings = WorkerSettings(max_batch_size=self.sizes.full_batch[0])
        return build_engine(self.model, [self.kv], with_defaults_for(self.model.kernels, settings))

    def step_s(self, engine: Engine, num_sequences: int, length: int) -> tuple[float, float]:
        """A whole decode step, and how much of that the host did not spend waiting."""
        scheduler, num_steps = engine.scheduler, self.sizes.num_repeats
        jobs = [
            Job([index] * length, num_steps + num_sequences // 4 + 5, Sampling(0.8, 0, 0.95, index))
            for index in range(num_sequences)
        ]
        for job in jobs:
            scheduler.add(job)
        while not all(job.sequences[0].num_output_tokens for job in jobs):
            engine.step()
        to_host, waited_s = describe.to_host, 0.0

        def timed(fetch: Callable[[], list[list]]) -> list[list]:
            nonlocal waited_s
            start = time.perf_counter()
            values = fetch()
            waited_s += time.perf_counter() - start
            return values

        with mock.patch.object(describe, "to_host", lambda x: functools.partial(timed, to_host(x))):
            engine.step()  # the step in flight was started without the clock
            waited_s = 0.0
            start = time.perf_counter()
            for _ in range(num_steps):  # what a worker's engine thread does
                engine.step()
                scheduler.take_outputs()
                assert scheduler.load().num_running == num_sequences
            total_s = time.perf_counter() - start
        while engine.step():
            pass
        return total_s / num_steps, (total_s - waited_s) / num_steps

    def weights_bytes(self) -> int:
        """Those that a step reads: all but the embedding."""
        layers = self.model.layers
        parts = [(x.attention.qkv, x.attention.output, x.mlp.gate_up, x.mlp.down) for x in layers]
        parts = [[projection.matrix for projection in layer] for layer in parts]
        return sum(linear.weight.nbytes for linear in (self.model.head, *itertools.chain(*parts)))

    def _random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=self.model.dtype, device=self.device)


def measure(make_model: Callable[..., Decoder], sizes: Sizes) -> Targets:
    targets = Targets()
    plain_s = measure_unquantized(Bench(make_model(), sizes), targets)
    gc.collect()  # the card need not hold both models
    torch.cuda.empty_cache()
    bench = Bench(make_model(quantization="int8"), sizes)
    step_s, _ = bench.step_s(bench.engine(), 1, sizes.full_batch[1])
    name = f"One stream with int8 weights ({1e3 * step_s:.2f} ms)"
    targets.at_least(name, 100 * plain_s / step_s, 160, "% of bfloat16's speed")
    return targets


def measure_unquantized(bench: Bench, targets: Targets) -> float:
    """Returns the seconds of a step at batch 1."""
    sizes, limit = bench.sizes, bench.bandwidth()
    print(f"A copy moves {limit / 1e9:.0f} GB/s.")
    for count, length in sizes.decodes:
        speed = count * length * bench.token_bytes / bench.attention_s(count, length, 1)
        targets.at_least(
            f"Decode attention, {count} x {length}", 100 * speed / limit, 85, "% of it"
        )
    for count, length in sizes.prefills:
        ratio = bench.flash_s(count, length) / bench.attention_s(count, length, length)
        targets.at_least(f"Prefill attention, {count} x {length}", 100 * ratio, 80, "% of flash")

    count, length = sizes.full_batch
    engine = bench.engine()
    one_stream_s, _ = bench.step_s(engine, 1, length)
    speed = (bench.weights_bytes() + length * bench.token_bytes) / one_stream_s
    name = f"Decode step at batch 1 ({1e3 * one_stream_s:.2f} ms)"
    targets.at_least(name, 100 * speed / limit, 80, "% of it")
    step_s, host_s = bench.step_s(engine, count, length)
    # The host is hidden if it has time left to wait for the device.
    name = f"Host time in a step at batch {count} ({1e3 * step_s:.2f} ms)"
    targets.at_most(name, 100 * host_s / step_s, 90, "%")
    return one_stream_s


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    help_text = (
        "run toy sizes in Triton's interpreter, to check this script. The figures mean nothing"
    )
    parser.add_argument("--dry-run", action="store_true", help=help_text)
    config = SHAPES["Llama-3-8B"]
    if parser.parse_args().dry_run:
        toy = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_layers": 1}
        config = replace(config, **toy, num_heads=2, num_kv_heads=1, head_size=16)
        make_model = partial(
            random_model, config, select_kernels("triton", 1, "cpu"), torch.float16
        )
        measure(make_model, Sizes(((2, 64),), ((1, 64),), (2, 8), 256, 1))
        return 0
    kernels = select_kernels("triton", 1, "cuda")
    print(f"{torch.cuda.get_device_name()}, with {describe_machine()}")
    make_model = partial(random_model, config, kernels, torch.bfloat16)
    return min(1, measure(make_model, Sizes()).num_missed)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except SetupError as error:
        sys.exit(f"Error: {error}")
