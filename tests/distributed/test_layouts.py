"""Hand-offs between workers of different shapes, each rank a real process."""

import itertools

import adapters
import pytest
import tiny
import torch
import variants
from fleets import TRANSPORT, answer, concurrently, context_only, generation_only, make_request
from rank_groups import assert_greedy, hand_off, workers_of

from splitserve.client.options import make_request as client_request
from splitserve.v1 import inference_pb2 as pb

NUM_LAYERS, NUM_KV_HEADS, HEAD_SIZE = 5, 3, 16
TOKEN_BYTES = NUM_LAYERS * NUM_KV_HEADS * 2 * HEAD_SIZE * 4
seeds = itertools.count()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    shape = {"num_attention_heads": 6, "num_key_value_heads": NUM_KV_HEADS, "hidden_size": 96}
    model = tmp_path_factory.mktemp("three")
    variants.write(model, "llama", num_hidden_layers=NUM_LAYERS, vocab_size=301, **shape)
    return tiny.write_tokenizer(model)


@pytest.fixture(scope="module")
def workers(folder):
    with workers_of(
        folder,
        one=[],
        tp3=["tensor_parallel_size=3", "disable_overlap_scheduler=false"],
        pp2=["pipeline_parallel_size=2", "pp_partition=[1, 4]"],
        pp3=["pipeline_parallel_size=3", "kv_cache_config.tokens_per_block=16"],
    ) as started:
        yield started


@pytest.mark.parametrize("pair", ["tp3 one", "one tp3", "pp2 pp3", "pp3 tp3", "tp3 pp2"])
def test_a_pull_reshapes_the_kv(workers, folder, pair):
    context, generation = map(workers.get, pair.split())
    prompt = tiny.random_prompt(128, next(seeds))
    result = hand_off(context, generation, make_request(prompt, 12))
    assert_greedy(folder, prompt, result)
    metrics = result.perf_metrics
    assert (metrics.transport, metrics.kv_cache_size) == (TRANSPORT, 128 * TOKEN_BYTES)
    context.wait_until_clean()
    generation.wait_until_clean()


def test_every_layout_has_the_same_digest(workers):
    assert len({worker.info.cache_state.weights_digest for worker in workers.values()}) == 1
    assert [len(worker.info.rank_pids) for worker in workers.values()] == [1, 3, 2, 3]
    assert workers["pp3"].info.cache_state.layers_per_stage == [2, 2, 1]


def varied_requests():
    configs = [{}, {"temperature": 0.8, "seed": 1}, {"repetition_penalty": 1.3, "min_tokens": 4}]
    configs += [{"beam_width": 3}, {"temperature": 1, "seed": 2, "num_return_sequences": 3}]
    requests = [
        make_request(tiny.random_prompt(20 + 23 * i, next(seeds)), 16, sampling_config=config)
        for i, config in enumerate(configs * 2)
    ]
    for request in requests:  # so that none reuses KV that was pulled from another layout
        request.cache_salt = "computed here"
    requests[0].output_config.prompt_top_log_probs = 2
    requests[1].position_ids.extend(range(7, 7 + len(requests[1].input_token_ids)))
    return requests


def answers(worker, request):
    results = sorted(worker.results(request), key=lambda result: result.sequence_index)
    return [(*answer(result), result.prompt_log_probs[:]) for result in results]


@pytest.mark.parametrize("name", ["pp2", "pp3"])
def test_stages_change_no_bit_with_several_batches_in_flight(workers, name):
    requests = varied_requests()
    together = concurrently(lambda request: answers(workers[name], request), requests)
    assert together == [answers(workers["one"], request) for request in requests]
    workers[name].wait_until_clean()


def test_tensor_ranks_give_the_same_bits_alone_and_in_a_batch(workers):
    worker, requests = workers["tp3"], varied_requests()
    together = concurrently(lambda request: answers(worker, request), requests)
    for request, batched in zip(requests, together, strict=True):
        request.cache_salt = "computed again"
        assert answers(worker, request) == batched
        for ours, theirs in zip(batched, answers(workers["one"], request), strict=True):
            assert ours[0] == theirs[0]
            assert ours[3] == pytest.approx(theirs[3], abs=1e-4)


def test_ranks_pull_while_the_prompt_is_computed(workers, folder):
    context, generation = workers["pp2"], workers["tp3"]
    request = make_request(prompt := tiny.random_prompt(300, next(seeds)), 6)
    params = pb.ContextPhaseParams(disagg_id=5, disagg_info_endpoint=context.address)
    first = context_only(request)
    first.context_phase_params.CopyFrom(params)
    phases = [(generation, generation_only(request, params)), (context, first)]
    result, _ = concurrently(lambda phase: phase[0].generate(phase[1]), phases)
    assert result.perf_metrics.transport == TRANSPORT
    assert_greedy(folder, prompt, result)


def test_adapters_and_embeddings_match_peft_in_every_layout(workers, folder, tmp_path):
    lora, prompt = (
        adapters.write_lora(folder, tmp_path, **adapters.EVERYWHERE),
        tiny.random_prompt(70, next(seeds)),
    )
    inline, rows = adapters.as_inline(tmp_path, 1), torch.randn(70, 96).numpy()
    for pair in ("tp3 pp2", "pp3 tp3"):
        context, generation = map(workers.get, pair.split())
        for adapter, start, options in (
            (lora, prompt, {"input_token_ids": prompt, "lora_config": inline}),
            (None, rows, {"input_embeds": rows}),
        ):
            request = make_request([], 6)
            request.MergeFrom(client_request([], options | {"cache_salt": pair}))
            result = hand_off(context, generation, request)
            assert result.perf_metrics.transport == TRANSPORT
            adapters.assert_as_peft(folder, adapter, start, *answer(result)[:2])


def test_a_draft_is_checked_in_every_layout(workers):
    for worker in workers.values():
        request = make_request(tiny.random_prompt(30, next(seeds)), 12)
        expected = worker.generate(request)
        request.external_draft_tokens_config.tokens.extend(expected.output_token_ids[:7])
        result = worker.generate(request)
        assert (answer(result), result.decoding_iter) == (answer(expected), 6)
