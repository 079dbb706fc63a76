"""Disaggregated equals mixed, bit for bit, on the real model in real processes."""

import pytest
from fleets import TRANSPORT, Router, answer, concurrently, in_whole_blocks, make_request
from prompts import LICENSE

from splitserve.v1.inference_pb2 import SamplingConfig

LENGTHS = [33, 40, 47, 63, 64, 65, 70, 96, 97, 100, 128, 129, 160, 200, 257, 600]


@pytest.fixture(scope="module")
def mixed_fleet():
    """It also differs in threads, chunks, block size and overlap."""
    settings = ["max_num_tokens=100", "kv_cache_config.tokens_per_block=16", "num_threads=2"]
    settings += ["disable_overlap_scheduler=false", "kv_cache_config.enable_block_reuse=false"]
    with Router("up", "--mixed", 1, *(f"--set={pair}" for pair in settings)) as fleet:
        yield fleet.ready()


@pytest.mark.parametrize("order", [("alone", "batch"), ("batch", "alone")], ids="-then-".join)
def test_disaggregated_equals_mixed_cold_and_warm(real_fleet, mixed_fleet, real_tokenizer, order):
    """Each batch has greedy and seeded requests, and each length is greedy in one of the orders."""
    requests = []
    for index, length in enumerate(LENGTHS):
        is_seeded = index % 2 == order.index("batch")
        text = f"{index} {is_seeded} {order[0]}. {LICENSE[300 * index :]}"
        sampling = SamplingConfig(temperature=0.9, top_k=80, top_p=0.95, seed=index)
        sampling = sampling if is_seeded else None
        requests.append(
            make_request(real_tokenizer.encode(text)[:length], 10, sampling_config=sampling)
        )
        requests[-1].cache_salt = text[:20]  # new to every cache
    expected = concurrently(mixed_fleet.generate, requests)
    assert {result.perf_metrics.transport for result in expected} == {"local"}
    (context,), (generation,) = real_fleet.workers("context"), real_fleet.workers("generation")
    assert len({context["pid"], generation["pid"], real_fleet.process.pid}) == 3

    for is_warm, how in enumerate(order):
        if how == "batch":
            results = concurrently(real_fleet.generate, requests)
        else:
            results = [real_fleet.generate(request) for request in requests]
        assert list(map(answer, results)) == list(map(answer, expected))
        for result, length in zip(results, LENGTHS, strict=True):
            metrics = result.perf_metrics
            assert metrics.transport == TRANSPORT
            assert (metrics.context_server, metrics.generation_server) == (
                context["id"],
                generation["id"],
            )
            assert metrics.num_recomputed_prompt_tokens == 0
            assert result.cached_tokens == is_warm * in_whole_blocks(length - 1)
            num_pulled_blocks = -(-length // 32) - is_warm * (length // 32)
            assert metrics.kv_cache_size == num_pulled_blocks * 737_280

    real_fleet.wait_until_clean()
    count = "num_computed_prompt_tokens"
    assert real_fleet.workers("generation")[0][count] == generation[count]
    assert real_fleet.workers("context")[0][count] - context[count] > sum(LENGTHS)
