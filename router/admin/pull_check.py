"""A measured pull between each pair of workers, made of the two ordinary requests of a hand-off."""

import asyncio
import functools
import random
from dataclasses import dataclass, field

from splitserve.v1.inference_pb2 import (
    OutputConfig,
    PerfMetrics,
    Request,
    Result,
)
from splitserve.v1.kv_transfer_pb2 import KvPath, Obstacle
from splitserve.v1.metrics_pb2 import Origin

from ...core.protocol.requests import new_request_id
from ...core.serving.output_queue import OutputBacklog, OutputQueue
from ...core.utils.errors import RequestError
from ..dispatch.derive import context_request, generation_request
from ..registry.remote_worker import Interruption, RemoteWorker, Submit
from ..registry.worker_registry import WorkerRegistry

_MAX_TOKENS = 1024
_MAX_POOL_SHARE = 1 / 8  # so that a serving worker loses little of its cache
_TIMEOUT_S = 120  # longer than a pull's own default limit, whose failure says more


@dataclass(frozen=True)
class PullCheck:
    source: RemoteWorker
    destination: RemoteWorker
    transport: str = ""
    reason: str = ""  # why reads are not one-sided
    size_bytes: int = 0
    duration_s: float = 0.0
    problem: str = ""
    host_staging: Obstacle = field(default_factory=Obstacle)


class _Failed(Exception):
    """Why a pair could not be measured."""


class PullChecker:
    def __init__(self, registry: WorkerRegistry) -> None:
        self._registry = registry
        self._lock = asyncio.Lock()  # pulls that overlapped would slow each other

    async def check_all(self) -> list[PullCheck]:
        """Draining and paused workers are left out, since they are to be sent nothing new."""
        async with self._lock:
            workers = [w for w in self._registry.workers if w.state in ("ready", "down")]
            workers = [worker for worker in workers if worker.role != "encoder"]
            checks = []
            for source in (worker for worker in workers if worker.role != "generation"):
                # One prompt for all destinations: it is computed once, and none of them has it.
                seed = random.SystemRandom().getrandbits(64)
                for other in workers:
                    if other.role != "context" and other.address != source.address:
                        checks.append(await _check(source, other, seed))
            return checks


async def _check(source: RemoteWorker, destination: RemoteWorker, seed: int) -> PullCheck:
    result = functools.partial(PullCheck, source, destination)
    try:
        async with asyncio.timeout(_TIMEOUT_S):
            metrics = await _hand_off(source, destination, seed)
    except TimeoutError:
        return result(problem=f"it took over {_TIMEOUT_S} s")
    except _Failed as failure:
        return result(problem=str(failure))
    path = next((p for p in destination.load.kv_paths if p.owner == source.info.id), KvPath())
    if metrics.transport == "recompute":
        return result(problem=path.last_failure or "the prompt was recomputed")
    duration_s = metrics.kv_cache_transfer_end - metrics.kv_cache_transfer_start
    pulled = metrics.transport, path.reason, metrics.kv_cache_size, duration_s
    return result(*pulled, host_staging=path.host_staging)


async def _hand_off(source: RemoteWorker, destination: RemoteWorker, seed: int) -> PerfMetrics:
    _require_up(source)
    _require_up(destination)
    token_ids, length = range(source.info.model.vocab_size), _prompt_length(source, destination)
    request = Request(
        input_token_ids=random.Random(seed).choices(token_ids, k=length),
        max_tokens=2,
        ignore_eos=True,
        output_config=OutputConfig(return_perf_metrics=True),
    )
    request_id = new_request_id()
    try:
        first = await _last_result(source, request_id, context_request(request))
        request = generation_request(request, first.context_phase_params)
        return (await _last_result(destination, request_id, request)).perf_metrics
    finally:
        destination.release(request_id, abort=True)
        source.release(request_id, abort=True)


def _prompt_length(source: RemoteWorker, destination: RemoteWorker) -> int:
    pair = source, destination
    num_blocks = min(
        w.load.blocks.total // (w.info.cache_state.attention_dp_size or 1) for w in pair
    )
    pool_tokens = num_blocks * min(g.tokens_per_block for g in source.info.cache_state.groups)
    longest = min(source.info.max_prompt_len, *(w.info.max_decode_len for w in pair))
    return max(1, min(_MAX_TOKENS, int(pool_tokens * _MAX_POOL_SHARE), longest - 2))


async def _last_result(worker: RemoteWorker, request_id: int, request: Request) -> Result:
    output_queue = OutputQueue(OutputBacklog())
    try:
        worker.submit(Submit(request_id, request, False, Origin(is_probe=True)), output_queue)
        return [result async for result in output_queue.results()][-1]
    except RequestError as error:
        raise _Failed(f"{worker.info.id} refused: {error.message.removesuffix('.')}") from None
    except Interruption:
        _require_up(worker)
        raise _Failed(f"{worker.address} was lost for a moment") from None


def _require_up(worker: RemoteWorker) -> None:
    if worker.state == "down":
        raise _Failed(f"{worker.address} is down: {worker.problem}")
