"""Real worker processes on the Triton backend, pulling from each other and from a CPU worker."""

import contextlib
import os
import signal

import psutil
import pytest
import torch
from fleets import (
    Router,
    Worker,
    answer,
    concurrently,
    context_only,
    generation_only,
    make_request,
    wait_until,
)
from gpu import DEVICE, ON_GPU
from tiny import random_prompt
from transformers import AutoModelForCausalLM

from splitserve.kvtransfer.backends import ucxx_socket
from splitserve.v1.inference_pb2 import SamplingConfig

TRITON = ["kernels=triton", f"device={DEVICE}", "deterministic=true"]
GRPC = "cache_transceiver_config.backend=GRPC"
# A lane of staging is one block, so that a pull takes several turns.
SMALL = [
    "kv_cache_config.max_tokens=1024",
    "kv_cache_config.tokens_per_block=16",
    "cache_transceiver_config.max_tokens_in_buffer=64",
]
NUM_TOKENS = 30 if ON_GPU else 3
TOKEN_BYTES = 2 * 2 * 2 * 16 * 2  # keys and values, layers, heads, their size, and float16's
# From a GPU to a CPU, NIXL needs RDMA.
WITHOUT_RDMA = "ucxx" if ucxx_socket.is_installed() else "grpc"


@pytest.fixture(scope="class")
def default_fleet(half_model):
    """On a GPU that means cuBLAS, split attention, graphs and overlap."""
    # The interpreter has to be asked for, and a pool must be large to show in a process's memory.
    sets = [] if ON_GPU else ["kernels=triton", "kv_cache_config.max_tokens=262144"]
    with Router("up", half_model, *(f"--set={s}" for s in (f"device={DEVICE}", *sets))) as fleet:
        assert [worker["kernels"] for worker in fleet.ready().workers()] == ["triton"] * 2
        yield fleet


def pulled(fleet, request):
    result = fleet.generate(request)
    assert result.perf_metrics.transport == "nixl"
    assert result.perf_metrics.kv_cache_size > 0
    assert result.perf_metrics.num_recomputed_prompt_tokens == 0
    return result


def pool_bytes(worker):
    return worker["blocks"]["total"] * 32 * TOKEN_BYTES


def used_bytes(fleet):
    """A GPU's are counted for the whole card: a destination can keep a dead source's alive."""
    if ON_GPU:
        cards = map(torch.cuda.mem_get_info, range(min(2, torch.cuda.device_count())))
        return sum(total - free for free, total in cards)
    return sum(psutil.Process(worker["pid"]).memory_info().rss for worker in fleet.workers())


class TestOnDefaultSettings:
    """No other process may take or free GPU memory meanwhile."""

    def test_answers_are_close_to_those_of_transformers(self, default_fleet, half_model):
        lengths = range(20, 400, 12) if ON_GPU else (15, 33)
        requests = [make_request(random_prompt(n, n), NUM_TOKENS) for n in lengths]
        results = concurrently(lambda request: pulled(default_fleet, request), requests)
        oracle = AutoModelForCausalLM.from_pretrained(half_model, dtype=torch.float32)
        for request, result in zip(requests, results, strict=True):
            token_ids = torch.tensor([*request.input_token_ids, *result.output_token_ids])
            with torch.inference_mode():
                exact = oracle(token_ids[None, :-1]).logits[0, -NUM_TOKENS:].log_softmax(-1)
            chosen = exact.gather(1, token_ids[-NUM_TOKENS:, None])[:, 0].tolist()
            # transformers' own float16 is off by up to 0.08 here, so near ties may change places.
            assert chosen == pytest.approx(exact.amax(1).tolist(), abs=0.2)
            assert list(result.log_probs) == pytest.approx(chosen, abs=0.2)
        default_fleet.wait_until_clean()

    def test_a_pull_straight_after_release_and_resume_gives_the_same_answer(
        self, default_fleet, record_property
    ):
        fleet, request = default_fleet, make_request(random_prompt(34, 1000), NUM_TOKENS)
        before, awake_bytes = pulled(fleet, request), used_bytes(fleet)
        pools_bytes = sum(map(pool_bytes, fleet.workers()))
        assert fleet.http("/admin/release_memory", {})[1]["ok"]
        freed_bytes = awake_bytes - used_bytes(fleet)
        assert fleet.http("/admin/resume_memory", {})[1]["ok"]
        after = pulled(fleet, request)
        assert (answer(after), after.cached_tokens) == (answer(before), 0)
        record_property("Share of the pools that a release freed", freed_bytes / pools_bytes)
        assert freed_bytes >= 0.9 * pools_bytes

    def test_a_killed_sources_memory_comes_back_for_its_successor(
        self, default_fleet, record_property
    ):
        fleet = default_fleet
        pulled(fleet, make_request(random_prompt(34, 1001), 2))  # now the destination has it mapped
        (owner,), first_bytes = fleet.workers("context"), used_bytes(fleet)
        fleet.num_killed_workers += 1
        os.kill(owner["pid"], signal.SIGKILL)

        def successor():
            (worker,) = fleet.workers("context")
            return worker["state"] == "ready" and worker["pid"] != owner["pid"] and worker

        assert pool_bytes(wait_until(successor, 120)) >= 0.9 * pool_bytes(owner)
        pulled(fleet, make_request(random_prompt(34, 1002), 2))
        kept = (used_bytes(fleet) - first_bytes) / pool_bytes(owner)
        record_property("Share of a killed owner's pool that stayed taken", kept)
        assert kept < 0.5


@pytest.fixture(scope="module")
def workers(half_model):
    kinds = {"triton": TRITON, "triton too": TRITON, "triton, GRPC": [*TRITON, GRPC]}
    kinds |= {"cpu": ["device=cpu"], "cpu, GRPC": ["device=cpu", GRPC]}
    with contextlib.ExitStack() as stack:
        workers = {
            name: stack.enter_context(Worker("mixed", half_model, *SMALL, *sets))
            for name, sets in kinds.items()
        }
        yield {name: worker.ready() for name, worker in workers.items()}


PAIRS = [
    ("triton", "triton too", {"nixl"}),
    ("triton", "triton, GRPC", {"grpc"}),
    ("cpu", "triton", {"nixl"}),
    ("cpu", "triton, GRPC", {"grpc"}),
    ("triton", "cpu", {"nixl", WITHOUT_RDMA} if ON_GPU else {"nixl"}),
    ("triton", "cpu, GRPC", {"grpc"}),
]


@pytest.mark.parametrize("pair", PAIRS, ids=lambda pair: f"{pair[0]} to {pair[1]}")
def test_kv_crosses_between_devices_and_layouts(workers, pair):
    (owner, reader), transports = (workers[name] for name in pair[:2]), pair[2]
    request = make_request(random_prompt(41 if ON_GPU else 34, seed=PAIRS.index(pair)), NUM_TOKENS)
    params = owner.generate(context_only(request)).context_phase_params
    result = reader.generate(generation_only(request, params))
    assert result.perf_metrics.transport in transports
    assert result.perf_metrics.num_recomputed_prompt_tokens == 0
    assert result.perf_metrics.kv_cache_size == 3 * 16 * TOKEN_BYTES

    expected = owner.generate(request)
    if owner.info.kernels == reader.info.kernels:
        assert answer(result) == answer(expected)
    else:  # the devices round differently, so in time they may part ways
        assert result.output_token_ids[:3] == expected.output_token_ids[:3]
        assert result.log_probs[:3] == pytest.approx(expected.log_probs[:3], abs=0.05)
    owner.wait_until_clean()
    reader.wait_until_clean()


def test_up_splits_requests_on_one_card_for_the_answers_of_a_mixed_worker(half_model, workers):
    requests = [
        make_request(
            random_prompt(n, n), NUM_TOKENS, sampling_config=SamplingConfig(top_k=9, seed=n)
        )
        for n in (range(20, 400, 12) if ON_GPU else (15, 16, 33))
    ]
    pool = ["kv_cache_config.max_tokens=16384"]
    with Router("up", half_model, *(f"--set={pair}" for pair in TRITON + pool)) as fleet:
        assert [worker["kernels"] for worker in fleet.ready().workers()] == ["triton"] * 2
        results = concurrently(fleet.generate, requests)
        assert fleet.workers("generation")[0]["num_computed_prompt_tokens"] == 0
        fleet.wait_until_clean()
    assert {result.perf_metrics.transport for result in results} == {"nixl"}
    expected = concurrently(workers["triton"].generate, requests)
    assert list(map(answer, results)) == list(map(answer, expected))
