"""What reuse, the tiers and generation-first save, through a router in front of 1P1D.

Exits with 1 if a target is missed.
"""

import argparse
import contextlib
import os
import random
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import grpc
from report import Targets, describe_machine

from splitserve.core.config.settings import DEFAULT_MODEL
from splitserve.loadtest.fleet import start_fleet
from splitserve.v1.inference_pb2 import OutputConfig, PerfMetrics, Request
from splitserve.v1.inference_pb2_grpc import InferenceStub

_LENGTH, _BLOCK_LENGTH = 2048, 32


class Run(NamedTuple):
    first_token_s: float  # as the client sees it
    token_ids: list[int]
    metrics: PerfMetrics


class Fleet:
    def __init__(self, stub: InferenceStub) -> None:
        self._stub = stub
        # A pair's first pull also probes the path and connects.
        self.block_bytes = self.run(_prompt(_BLOCK_LENGTH)).metrics.kv_cache_size

    def run(self, prompt: list[int]) -> Run:
        config = OutputConfig(return_perf_metrics=True)
        options = {"max_tokens": 4, "ignore_eos": True, "streaming": True}
        request = Request(input_token_ids=prompt, output_config=config, **options)
        time.sleep(0.1)  # until the fleet has freed its blocks
        start_s = time.perf_counter()
        results = [(time.perf_counter(), each.result) for each in self._stub.Generate(request)]
        token_ids = [token_id for _, result in results for token_id in result.output_token_ids]
        return Run(results[0][0] - start_s, token_ids, results[-1][1].perf_metrics)


@contextlib.contextmanager
def _fleet(model: str, *sets: str) -> Iterator[Fleet]:
    with (
        start_fleet("1P1D", model, sets) as fleet,
        grpc.insecure_channel(fleet.grpc_address) as channel,
    ):
        yield Fleet(InferenceStub(channel))


def _prompt(length: int) -> list[int]:
    return random.choices(range(1000), k=length)


def _median_ms(runs: list[Run]) -> float:
    return 1e3 * statistics.median(run.first_token_s for run in runs)


def repeat_prompts(model: str, num_rounds: int, targets: Targets) -> None:
    with _fleet(model) as fleet:
        prompts = [_prompt(_LENGTH) for _ in range(num_rounds)]
        cold, warm = zip(*((fleet.run(p), fleet.run(p)) for p in prompts), strict=True)
    assert [run.token_ids for run in cold] == [run.token_ids for run in warm]
    cold_ms, warm_ms = _median_ms(list(cold)), _median_ms(list(warm))
    print(f"{_LENGTH} tokens: the first token takes {cold_ms:.0f} ms, and {warm_ms:.1f} ms again.")
    targets.at_most(
        "A repeated prompt's first token, against cold", 100 * warm_ms / cold_ms, 5, "%"
    )
    num_blocks = max(run.metrics.kv_cache_size for run in warm) / fleet.block_bytes
    targets.at_most("What it pulls", num_blocks, 1, "blocks")


def hit_tiers(model: str, num_rounds: int, folder: Path, targets: Targets) -> None:
    """The context server's pool takes one prompt. The disk's hits come after a restart."""
    cache = "context_servers.kv_cache_config"
    sets = (f"{cache}.max_tokens={_LENGTH + 2 * _BLOCK_LENGTH}", f"{cache}.disk_cache_dir={folder}")
    prompts = [_prompt(_LENGTH) for _ in range(num_rounds + 1)]
    with _fleet(model, *sets, f"{cache}.host_cache_size=1GiB") as fleet:
        cold = [fleet.run(prompt) for prompt in prompts]
        host = [fleet.run(prompt) for prompt in prompts]
    disk = []
    with _fleet(model, *sets) as fleet:
        for prompt in prompts:
            _drop_from_page_cache(folder)
            disk.append(fleet.run(prompt))
    for runs, field in ((host, "num_blocks_from_host"), (disk, "num_blocks_from_disk")):
        assert [run.token_ids for run in runs] == [run.token_ids for run in cold]
        assert all(getattr(run.metrics, field) >= _LENGTH // _BLOCK_LENGTH - 2 for run in runs)
    cold_ms, host_ms, disk_ms = map(_median_ms, (cold, host, disk))
    print(f"Computed: {cold_ms:.0f} ms. From host: {host_ms:.0f} ms. From disk: {disk_ms:.0f} ms.")
    targets.at_least("A disk hit's speed, against recomputing", cold_ms / disk_ms, 10, "x")


def _drop_from_page_cache(folder: Path) -> None:
    for path in folder.glob("*/*.kv") if hasattr(os, "posix_fadvise") else ():
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def overlap_pulls(
    model: str, num_rounds: int, backend: str, lengths: list[int], targets: Targets
) -> None:
    """The time from the first token, which follows the last chunk, to the pull's confirmation."""
    left_ms = {}
    # Context-first is timed from the pull's own start, which is the stricter base.
    starts = {"context_first": "kv_cache_transfer_start", "generation_first": "first_token_time"}
    for style, start in starts.items():
        sets = (f"schedule_style={style}", f"cache_transceiver_config.backend={backend}")
        with _fleet(model, *sets) as fleet:
            for length in lengths:
                each = [fleet.run(_prompt(length)).metrics for _ in range(num_rounds)]
                assert {metrics.transport for metrics in each} == {backend.lower()}
                left_s = [m.kv_cache_transfer_end - getattr(m, start) for m in each]
                left_ms[style, length] = 1e3 * statistics.median(left_s)
    for length in lengths:
        whole_ms, rest_ms = left_ms["context_first", length], left_ms["generation_first", length]
        print(f"{backend}, {length} tokens: of {whole_ms:.1f} ms, {rest_ms:.1f} ms are left.")
        name = f"Left after the last chunk of {length}, over {backend}"
        targets.at_most(name, 100 * rest_ms / whole_ms, 20, "%")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=DEFAULT_MODEL)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--backend", default="NIXL", choices=["NIXL", "UCXX", "GRPC"])
    parser.add_argument("--lengths", type=int, nargs="+", default=[_LENGTH, 2 * _LENGTH])
    parser.add_argument("--parts", default="repeat,tiers,overlap")
    parser.add_argument("--disk", default=".", help="A folder on the disk to try.")
    arguments, targets = parser.parse_args(), Targets()
    model, num_rounds, parts = arguments.model, arguments.rounds, arguments.parts.split(",")
    print(f"{model} on {describe_machine()}")
    if "repeat" in parts:
        repeat_prompts(model, num_rounds, targets)
    if "tiers" in parts:
        with tempfile.TemporaryDirectory(dir=arguments.disk) as folder:
            hit_tiers(model, num_rounds, Path(folder).resolve(), targets)
    if "overlap" in parts:
        overlap_pulls(model, num_rounds, arguments.backend, arguments.lengths, targets)
    return min(1, targets.num_missed)


if __name__ == "__main__":
    sys.exit(main())
