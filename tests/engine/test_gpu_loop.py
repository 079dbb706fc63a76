"""The GPU's loop on the CPU: padded steps replayed from fixed buffers, two of them in flight.

The native kernels' graphs hold addresses just as CUDA graphs do, and any batch gives the same bits.
"""

import pytest
import tiny
from engines import load, make_engine, new_request, run_requests

from splitserve.core.config.engine import CudaGraphConfig
from splitserve.core.utils.stop_words import StopWords
from splitserve.engine import build as assembly
from splitserve.engine.runner.graphs import GraphSizes
from splitserve.engine.types.scheduler_output import SamplingParams


def make_requests(stop_ids=()):
    return [
        new_request(
            tiny.random_prompt(10 + 9 * index, seed=index),
            max_tokens=20 + 5 * index,
            sampling=SamplingParams(0.9, 50, 0.95, seed=index) if index % 2 else SamplingParams(),
            stop_words=StopWords([token_id] for token_id in stop_ids),
            wants_log_probs=True,
        )
        for index in range(11)
    ]


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("pool_tokens", [4096, 384], ids=["roomy", "preempting"])
def test_padding_replay_and_overlap_change_no_bit(tiny_model, monkeypatch, dtype, pool_tokens):
    model = load(tiny_model, dtype=dtype, num_threads=2)
    monkeypatch.setattr(assembly, "CPU_SIZES", GraphSizes())
    stop_ids = [ids[12] for ids, _ in run_requests(make_engine(model), make_requests())[2:4]]
    expected = [run_requests(make_engine(model), [state])[0] for state in make_requests(stop_ids)]
    assert expected[3][0][-1] in stop_ids

    played, record = [], model.kernels.capture

    def record_and_count(function):
        play = record(function)
        return lambda: played.append(len(out := play())) or out

    monkeypatch.setattr(model.kernels, "capture", record_and_count)
    monkeypatch.setattr(assembly, "CPU_SIZES", GraphSizes((4, 16), pads=True))
    sets = [f"kv_cache_config.max_tokens={pool_tokens}", "kv_cache_config.tokens_per_block=16"]
    engine, states = (
        make_engine(model, "disable_overlap_scheduler=no", *sets),
        make_requests(stop_ids),
    )
    for state in states:
        engine.add_request(state)
    for _ in range(5):
        engine.step()
    aborted = states[0].sequences[0]
    assert aborted.num_in_flight
    engine.remove_request(states[0])
    run_requests(engine, [])

    answers = [
        (s.token_ids[s.prompt_len :], s.log_probs) for each in states for s in each.sequences
    ]
    assert answers[1:] == expected[1:]
    assert answers[0] == tuple(part[:4] for part in expected[0])
    assert set(played) == {4, 16}
    assert any(state.stats.num_preemptions for state in states) == (pool_tokens == 384)
    assert engine.scheduler.load().blocks.in_use == 0


@pytest.mark.parametrize(
    ("config", "largest_batch", "served"),
    [
        ({}, 256, {1: 1, 3: 4, 9: 16, 65: 80, 256: 256}),
        ({}, 2000, {512: 512, 513: None}),
        ({}, 6, {5: 6}),
        ({"max_batch_size": 20}, 256, {17: 20, 21: None}),
        ({"enable_padding": False}, 256, {3: None, 4: 4}),
        ({"batch_sizes": [32, 2, 999]}, 100, {1: 2, 3: 32, 33: 100}),
        (None, 256, {1: None}),
    ],
)
def test_cuda_graph_config_chooses_the_sizes(config, largest_batch, served):
    sizes = GraphSizes.of(None if config is None else CudaGraphConfig(**config), largest_batch)
    assert {count: sizes.size_for(count) for count in served} == served
