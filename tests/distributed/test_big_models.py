"""Windows, replicated heads, experts and latents, between workers of different shapes."""

import itertools

import adapters
import grpc
import pytest
import tiny
import variants
from fleets import (
    TRANSPORT,
    Router,
    answer,
    concurrently,
    context_only,
    generation_only,
    make_request,
)
from rank_groups import SMALL, assert_greedy, hand_off, workers_of

from splitserve.v1 import admin_pb2
from splitserve.v1.admin_pb2_grpc import AdminStub

LATENT_BYTES = 3 * (32 + 16) * 4  # for each token
seeds = itertools.count()


@pytest.mark.release
def test_two_stages_of_two_hand_off_to_four_ranks_with_two_kv_heads():
    """Gemma 3 mixes windows, so its first stage has no layer of one cache group."""
    folder = variants.folder_of("gemma3_text")
    sets = (
        *SMALL,
        "context_servers.tensor_parallel_size=2",
        "context_servers.pipeline_parallel_size=2",
        "generation_servers.tensor_parallel_size=4",
    )
    prompts = [tiny.random_prompt(length, next(seeds)) for length in (1, 33, 150)]
    with Router("up", folder, *(f"--set={pair}" for pair in sets)) as fleet:
        results = concurrently(fleet.ready().generate, [make_request(p, 10) for p in prompts])
        for prompt, result in zip(prompts, results, strict=True):
            assert result.perf_metrics.transport == TRANSPORT
            assert_greedy(folder, prompt, result)
        fleet.wait_until_clean()
        assert [len(worker["rank_pids"]) for worker in fleet.workers()] == [4, 4]
        assert fleet.workers("context")[0]["layout"]["pp_partition"] == [2, 2]
        _, reply = fleet.http("/admin/expert_distribution", {})
        assert [worker["error"] for worker in reply["workers"]] == ["The model has no experts."] * 2


@pytest.fixture(scope="module")
def deepseek():
    by_request = ["enable_attention_dp=true", "moe_expert_parallel_size=2"]
    over_grpc = ["cache_transceiver_config.backend=GRPC", "kv_cache_config.tokens_per_block=16"]
    with workers_of(
        variants.folder_of("deepseek_v3"),
        dp2=["tensor_parallel_size=2", *by_request, "disable_overlap_scheduler=false"],
        tp2=["tensor_parallel_size=2"],
        pp2=["pipeline_parallel_size=2", *over_grpc],
    ) as started:
        yield started


@pytest.mark.parametrize(
    ("pair", "transport", "num_copies"),
    [
        ("dp2 tp2", TRANSPORT, 2),
        ("tp2 dp2", TRANSPORT, 1),
        ("dp2 pp2", "grpc", 1),
        ("dp2 dp2", "local", 0),
    ],
)
def test_only_latents_cross_the_hand_off(deepseek, pair, transport, num_copies):
    context, generation = map(deepseek.get, pair.split())
    requests = [make_request(tiny.random_prompt(96, next(seeds)), 24) for _ in range(6)]
    params = concurrently(
        lambda r: context.generate(context_only(r)).context_phase_params, requests
    )
    if context is deepseek["dp2"]:
        assert {each.ctx_dp_rank for each in params} == {0, 1}
    results = concurrently(generation.generate, list(map(generation_only, requests, params)))
    for request, result in zip(requests, results, strict=True):
        metrics = result.perf_metrics
        assert metrics.transport == transport
        assert metrics.kv_cache_size == num_copies * 96 * LATENT_BYTES
        assert_greedy(variants.folder_of("deepseek_v3"), request.input_token_ids, result)
    context.wait_until_clean()
    generation.wait_until_clean()


def test_an_answer_is_the_same_on_either_attention_rank(deepseek):
    worker, config = deepseek["dp2"], {"temperature": 1, "seed": 3, "num_return_sequences": 2}
    prompt = tiny.random_prompt(70, next(seeds))
    requests = [make_request(prompt, 30, sampling_config=config, cache_salt=s) for s in "abcd"]
    answers = [sorted(map(answer, each)) for each in concurrently(worker.results, requests)]
    assert answers == [answers[0]] * 4
    assert [worker.results(request)[-1].cached_tokens for request in requests] == [64] * 4


def test_a_changed_ctx_dp_rank_is_refused(deepseek):
    request = make_request(tiny.random_prompt(5, next(seeds)), 1)
    params = deepseek["dp2"].generate(context_only(request)).context_phase_params
    params.ctx_dp_rank ^= 1
    with pytest.raises(grpc.RpcError, match=r"ctx_dp_rank is \d, but the context phase ran on"):
        deepseek["tp2"].generate(generation_only(request, params))


def test_the_load_on_experts_is_recorded_alike_under_every_layout(deepseek):
    def record(worker, action):
        request = admin_pb2.ExpertDistributionRequest(action=f"EXPERT_RECORDING_{action}")
        (outcome,) = AdminStub(worker.channel).ExpertDistribution(request).workers
        return {each.layer: each.num_tokens[:] for each in outcome.expert_loads}

    counted, uncounted = (
        make_request(tiny.random_prompt(50, next(seeds)), 1, cache_salt="cold") for _ in range(2)
    )
    loads = []
    for worker in deepseek.values():
        assert record(worker, "START") == {1: [0] * 16, 2: [0] * 16}
        worker.generate(counted)
        loads.append(record(worker, "STOP"))
        worker.generate(uncounted)
        assert record(worker, "DUMP") == loads[-1]
    assert loads == [loads[0]] * 3
    assert [sum(load) for load in loads[0].values()] == [50 * 3] * 2


def test_weights_and_memory_are_refused_by_name(deepseek):
    admin, request = AdminStub(deepseek["tp2"].channel), make_request([1, 2, 3], 2)
    for call, message in (
        (admin.ReleaseMemory, admin_pb2.ReleaseMemoryRequest()),
        (admin.UpdateWeightsFromDisk, admin_pb2.UpdateWeightsFromDiskRequest(model_path=".")),
        (admin.GetWeightsByName, admin_pb2.GetWeightsByNameRequest(name="lm_head.weight")),
    ):
        with pytest.raises(grpc.RpcError, match="divided among several ranks"):
            call(message)
    assert len(hand_off(deepseek["tp2"], deepseek["dp2"], request).output_token_ids) == 2


def test_attention_dp_takes_loras_and_drafts(tmp_path):
    folder, prompt = tiny.write_model(tmp_path / "base"), tiny.random_prompt(30, 0) * 2
    kinds = {1: {}, 2: adapters.EVERYWHERE}
    loras = [adapters.write_lora(folder, tmp_path / str(i), i, r=i, **kinds[i]) for i in kinds]
    sets = [
        "tensor_parallel_size=2",
        "enable_attention_dp=true",
        f"lora_config.lora_dir={list(map(str, loras))}",
    ]
    with workers_of(
        folder, dp2=[*sets, "speculative_config={decoding_type: NGram, adaptive_draft_len: no}"]
    ) as workers:
        configs = [{"name": "1"}, {"name": "2"}, None, {"name": "1"}]
        results = concurrently(
            workers["dp2"].generate, [make_request(prompt, 60, lora_config=c) for c in configs]
        )
    for lora, result in zip([*loras, None, loras[0]], results, strict=True):
        adapters.assert_as_peft(folder, lora, prompt, *answer(result)[:2])
    assert sum(result.perf_metrics.total_draft_tokens for result in results)
