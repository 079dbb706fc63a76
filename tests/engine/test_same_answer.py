"""A real model gives the same bits however the engine runs it."""

import engines
import pytest
import tiny
from engines import NATIVE_KERNELS, load, make_engine, new_request, run_requests

from splitserve.core.utils.errors import SetupError
from splitserve.engine.types.scheduler_output import SamplingParams

LENGTHS = [1, 31, 32, 33, 64, 255, 300, 520]


def make_requests():
    return [
        new_request(
            tiny.random_prompt(length, seed=0),  # each is a prefix of the next
            max_tokens=40,
            sampling=SamplingParams(0.9, 50, 0.95, seed=length) if index % 2 else SamplingParams(),
            wants_log_probs=True,
        )
        for index, length in enumerate(LENGTHS)
    ]


@pytest.mark.parametrize("kernels", NATIVE_KERNELS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "int8"])
def test_batch_chunks_threads_blocks_cache_overlap_and_preemption_change_no_bit(
    tiny_model, kernels, dtype
):
    def make_engine(model, *sets):
        return engines.make_engine(model, f"kv_cache_config.dtype={quantization or 'auto'}", *sets)

    dtype, quantization = ("auto", "int8") if dtype == "int8" else (dtype, None)
    model = load(tiny_model, kernels, dtype, quantization=quantization)
    alone = [run_requests(make_engine(model), [state])[0] for state in make_requests()]

    model = load(tiny_model, kernels, dtype, num_threads=3, quantization=quantization)
    for sets in (
        ["max_num_tokens=4096", "enable_chunked_prefill=false"],
        ["max_num_tokens=37", "kv_cache_config.tokens_per_block=16"],
        ["scheduler_config.context_chunking_policy=EQUAL_PROGRESS", "disable_overlap_scheduler=no"],
    ):
        engine, warm = make_engine(model, *sets), make_requests()
        assert run_requests(engine, make_requests()) == alone
        assert run_requests(engine, warm) == alone
        assert warm[-1].stats.num_cached_tokens == len(warm[-1].request.prompt) - 1

    cramped = ["kv_cache_config.max_tokens=576", "kv_cache_config.enable_block_reuse=false"]
    states = make_requests()
    assert (
        run_requests(make_engine(model, *cramped, "disable_overlap_scheduler=no"), states) == alone
    )
    assert any(state.stats.num_preemptions for state in states)


def test_seeds_give_different_answers(tiny_model):
    states = [
        new_request([1, 2, 3], 20, SamplingParams(temperature=1.0, seed=seed))
        for seed in (0, 1, 2**64 - 1)
    ]
    assert len({tuple(ids) for ids, _ in run_requests(make_engine(load(tiny_model)), states)}) == 3


def test_greedy_siblings_continue_as_one_sequence_does(tiny_model):
    engine = make_engine(load(tiny_model))
    state = new_request(tiny.random_prompt(45, seed=1), 30, wants_log_probs=True, num_sequences=2)
    (expected,) = run_requests(
        engine, [new_request(state.request.prompt, 30, wants_log_probs=True)]
    )
    run_requests(engine, [state])
    assert [(s.token_ids[45:], s.log_probs) for s in state.sequences] == [expected, expected]


def test_a_pool_larger_than_memory_is_refused(tiny_model):
    with pytest.raises(SetupError, match=r"kv_cache_config.max_tokens is 10+, which takes"):
        make_engine(load(tiny_model), f"kv_cache_config.max_tokens={10**12}")
