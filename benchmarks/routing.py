"""How well and how fast `kv_cache_aware` chooses. Exits with 1 if a target is missed."""

import argparse
import asyncio
import random
import statistics
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import grpc
from report import Targets, describe_machine

from splitserve.core.config.loading import load_settings
from splitserve.core.serving.request_context import RequestContext
from splitserve.core.utils.hashing import short_hashes
from splitserve.loadtest.chaos.tiny_model import write_tiny_model
from splitserve.loadtest.fleet import start_fleet
from splitserve.loadtest.inputs.traces import read_trace
from splitserve.loadtest.load.workload import RequestSpec, Workload, fit_to_context
from splitserve.router.dispatch.dispatcher import Dispatcher
from splitserve.router.dispatch.routed_request import RoutedRequest
from splitserve.router.registry.cache_index import HashScheme
from splitserve.router.registry.worker_registry import WorkerRegistry
from splitserve.v1.cache_pb2 import BlocksStored, CacheEvent
from splitserve.v1.inference_pb2 import OutputConfig, Request, Result
from splitserve.v1.inference_pb2_grpc import InferenceStub
from splitserve.v1.worker_pb2 import ExchangeResponse, Load, WorkerInfo

_MAX_POSITIONS = 8192
_NUM_WORKERS, _NUM_BLOCKS, _PROMPT_LENGTH = 256, 1 << 20, 4096
_SCHEME = HashScheme(b"root", 32)


@dataclass(frozen=True)
class Replay:
    num_cached_tokens: int
    requests: Counter[str]  # by context server
    computed: Counter[str]  # tokens, likewise


def replay(workload: Workload, model: Path, num_contexts: int, policy: str) -> Replay:
    """On real processes, with pools that never evict."""
    num_tokens = sum(spec.prompt.num_tokens or 0 for spec in workload.requests)
    sets = [
        f"context_servers.router.type={policy}",
        f"context_servers.kv_cache_config.max_tokens={num_tokens // min(num_contexts, 2)}",
        "max_num_tokens=2048",
    ]
    with start_fleet(f"{num_contexts}P1D", model, sets) as fleet:
        results = asyncio.run(_send_all(fleet.grpc_address, workload))
    requests, computed = Counter[str](), Counter[str]()
    for result in results:
        server = result.perf_metrics.context_server
        requests[server] += 1
        computed[server] += result.usage.prompt_tokens - result.cached_tokens
    return Replay(sum(result.cached_tokens for result in results), requests, computed)


async def _send_all(address: str, workload: Workload) -> list[Result]:
    async def send(spec: RequestSpec) -> Result:
        await asyncio.sleep(spec.time_s)
        request = Request(
            input_token_ids=spec.prompt.render(workload.content_seed, as_text=False),
            max_tokens=spec.max_tokens,
            ignore_eos=True,
            output_config=OutputConfig(return_perf_metrics=True),
        )
        return (await InferenceStub(channel).Generate(request).read()).result

    async with grpc.aio.insecure_channel(address) as channel:
        return await asyncio.gather(*map(send, workload.requests))


def compare_policies(workload: Workload, targets: Targets) -> None:
    num_tokens = sum(spec.prompt.num_tokens or 0 for spec in workload.requests)
    with tempfile.TemporaryDirectory() as folder:
        model = write_tiny_model(Path(folder), _MAX_POSITIONS)
        shared = replay(workload, model, 1, "round_robin").num_cached_tokens
        print(f"{len(workload)} requests. One cache has {shared:,} of {num_tokens:,} tokens.")
        for policy in ("round_robin", "kv_cache_aware"):
            run = replay(workload, model, 4, policy)
            percent = 100 * run.num_cached_tokens / shared
            loads = [4 * max(c.values()) / c.total() for c in (run.requests, run.computed)]
            print(
                f"{policy}: {percent:.1f} % of those hits. The busiest of 4 has {loads[0]:.2f} x "
                f"the mean requests, and {loads[1]:.2f} x the mean computed tokens."
            )
    targets.at_least("kv_cache_aware's hits, against one cache's", percent, 90, "%")
    targets.at_most("Its busiest worker, against the mean", max(loads), 1.5, "x")


def time_choices(targets: Targets) -> None:
    """The router's own code, with made-up workers. All have the prompts' first 16 blocks."""
    urls = [f"127.0.0.1:{port + 1}" for port in range(_NUM_WORKERS)]
    settings = load_settings(flags={"mixed_servers.urls": urls})
    registry = WorkerRegistry(settings, None)
    queue = Dispatcher(registry, settings).decode_queue.placement
    rng, routed_requests = random.Random(0), []
    start = rng.choices(range(50_000), k=16 * _SCHEME.tokens_per_block)
    while len(registry.cache_index.holders) < _NUM_BLOCKS:
        for worker in registry.workers:
            worker.info = WorkerInfo(cache_root_hash=_SCHEME.root_hash, max_decode_len=1 << 20)
            worker.info.cache_state.groups.add(tokens_per_block=_SCHEME.tokens_per_block)
            worker.cache.set_info(worker.info)
            prompt = start + rng.choices(range(50_000), k=_PROMPT_LENGTH - len(start))
            hashes = short_hashes(_SCHEME.root_hash, prompt, _SCHEME.tokens_per_block)
            load = Load(num_running=rng.randint(20, 22), num_spare_sequences=9)
            load.num_spare_blocks = 9999
            events = [CacheEvent(stored=BlocksStored(block_hashes=hashes))]
            worker.apply_update(ExchangeResponse(load=load, cache_events=events))
            if rng.random() < 0.2:
                request = Request(input_token_ids=prompt, max_tokens=100)
                routed_requests.append(
                    (worker, RoutedRequest(RequestContext(len(routed_requests)), request))
                )
    rng.shuffle(routed_requests)
    hashing_s, choosing_s = [], []
    for holder, routed in routed_requests:
        times = [time.perf_counter()]
        routed.prompt.hashes(_SCHEME)
        times.append(time.perf_counter())
        chosen = queue.choose(routed)
        times.append(time.perf_counter())
        assert chosen is holder
        holder.release(routed.attempt_id, abort=False)
        hashing_s.append(times[1] - times[0])
        choosing_s.append(times[2] - times[1])
    print(
        f"{len(routed_requests)} choices among {_NUM_WORKERS} workers, with "
        f"{len(registry.cache_index.holders):,} blocks indexed: "
        f"p99 {1e6 * statistics.quantiles(choosing_s, n=100)[-1]:.0f} us, "
        f"and hashing takes {1e6 * statistics.median(hashing_s):.0f} us more."
    )
    targets.at_most("Choosing a worker", 1e6 * statistics.median(choosing_s), 200, "us")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trace", type=Path, help="Mooncake's. Without it, only speed is tried.")
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--length-scale", type=float, default=1 / 16)
    parser.add_argument("--time-scale", type=float, default=0.1)
    arguments, targets = parser.parse_args(), Targets()
    print(describe_machine())
    time_choices(targets)
    if arguments.trace:
        workload = read_trace(arguments.trace, arguments.requests, arguments.length_scale).workload
        workload, _ = fit_to_context(workload, _MAX_POSITIONS, "clip")
        compare_policies(workload.with_time_scale(arguments.time_scale), targets)
    return min(1, targets.num_missed)


if __name__ == "__main__":
    sys.exit(main())
