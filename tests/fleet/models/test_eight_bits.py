"""int8 weights and KV, through real processes."""

import pytest
from engines import load, make_engine, new_request, run_requests
from fleets import TRANSPORT, Router, concurrently, context_only, generation_only, make_request
from grpc import RpcError
from tiny import random_prompt


@pytest.fixture(scope="module")
def fleet(tiny_model):
    flags = ["--quantization", "int8", "--set", "kv_cache_config.dtype=int8"]
    with Router("up", tiny_model, *flags) as fleet:
        yield fleet.ready()


def test_kv_is_pulled_as_stored_and_changes_no_bit(fleet, tiny_model):
    prompts = [random_prompt(length, seed=length) for length in (1, 31, 32, 33, 64, 300)]
    engine = make_engine(load(tiny_model, quantization="int8"), "kv_cache_config.dtype=int8")
    expected = run_requests(
        engine, [new_request(prompt, 20, wants_log_probs=True) for prompt in prompts]
    )
    results = concurrently(fleet.generate, [make_request(prompt, 20) for prompt in prompts])
    assert [(list(r.output_token_ids), list(r.log_probs)) for r in results] == expected
    for prompt, result in zip(prompts, results, strict=True):
        assert result.perf_metrics.transport == TRANSPORT
        num_vectors = -(-len(prompt) // 32) * 32 * 2 * 2 * 2  # layers, heads, keys and values
        assert result.perf_metrics.kv_cache_size == num_vectors * (16 + 2)
    fleet.wait_until_clean()


def test_an_unquantized_worker_refuses_such_kv_by_name(fleet, oracle):
    request = make_request(random_prompt(40, seed=0), 5)
    params = fleet.generate(context_only(request)).context_phase_params
    with pytest.raises(RpcError, match=r"different dtypes \(int8 and bfloat16\)"):
        oracle.generate(generation_only(request, params))
    assert len(fleet.generate(generation_only(request, params)).output_token_ids) == 5
