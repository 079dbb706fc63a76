"""Each drafter, through 1P1D in real processes, against a worker that has none."""

import contextlib
import urllib.request

import adapters
import pytest
import tiny
import torch
from fleets import (
    TRANSPORT,
    Router,
    Worker,
    answer,
    concurrently,
    context_only,
    generation_only,
    make_request,
    run_command,
    wait_until,
)

from splitserve.client import RequestError
from splitserve.core.protocol.results import join_results
from splitserve.v1 import inference_pb2 as pb
from splitserve.v1.admin_pb2 import UpdateWeightsFromDiskRequest
from splitserve.v1.admin_pb2_grpc import AdminStub

FIXED = "speculative_config.adaptive_draft_len=false"
SMALL_POOL = "kv_cache_config.max_tokens=768"
FEW_TOKENS = dict.fromkeys(range(70, 73), 100.0)  # so that lookup finds something


def drafting_with(folder):
    kind = "NGram" if folder is None else f"DraftTarget, speculative_model: {folder}"
    return f"speculative_config={{decoding_type: {kind}, max_draft_len: 4}}"


@pytest.fixture(scope="module")
def near_copy(tiny_model, tmp_path_factory):
    return adapters.write_near_copy(tiny_model, tmp_path_factory.mktemp("draft"))


@pytest.fixture(scope="module", params=["ngram", "model"])
def fleet(request, tiny_model, near_copy):
    sets = [drafting_with(near_copy if request.param == "model" else None), FIXED, SMALL_POOL]
    with contextlib.ExitStack() as stack:
        context = stack.enter_context(Worker("context", tiny_model, *sets))
        sets.append("kv_cache_config.tokens_per_block=16")
        decoders = [stack.enter_context(Worker("generation", tiny_model, *sets)) for _ in range(2)]
        flags = [f"--{role}={w.ready().address}" for role, w in [("context", context)]]
        flags += [f"--generation={worker.ready().address}" for worker in decoders]
        router = stack.enter_context(Router("router", *flags)).ready()
        router.context, router.decoders, router.kind = context, decoders, request.param
        yield router


def varied(count, max_tokens, first_seed=0):
    sampling = [{}, {"temperature": 0.8, "seed": 1}, {"repetition_penalty": 1.1}]
    return [
        make_request(
            tiny.random_prompt(30 + 7 * i, first_seed + i) + [70, 71, 72] * 2,
            max_tokens,
            sampling_config=sampling[i % 3],
            logit_bias=FEW_TOKENS if i % 2 == 0 else None,
        )
        for i in range(count)
    ]


def test_answers_are_the_same_and_acceptance_shows_everywhere(fleet, oracle):
    requests = varied(6, 40)
    results = concurrently(fleet.generate, requests)
    assert list(map(answer, results)) == [answer(oracle.generate(r)) for r in requests]
    metrics = [result.perf_metrics for result in results]
    assert {(m.transport, m.num_recomputed_prompt_tokens) for m in metrics} == {(TRANSPORT, 0)}
    num_drafted = sum(m.total_draft_tokens for m in metrics)
    num_accepted = sum(m.total_accepted_draft_tokens for m in metrics)
    assert 20 < num_accepted < num_drafted
    for result in results:
        assert result.decoding_iter == 40 - result.perf_metrics.total_accepted_draft_tokens
        assert result.avg_decoded_tokens_per_iter == pytest.approx(40 / result.decoding_iter)

    fleet.wait_until_clean()
    steps = fleet.client.iteration_stats(num_latest=1024, once=True)
    stats = [each for step in steps if (each := step["spec_decoding_stats"])]
    assert sum(each["num_draft_tokens"] for each in stats) == num_drafted
    assert sum(each["num_accepted_tokens"] for each in stats) == num_accepted
    with urllib.request.urlopen(f"{fleet.url}/metrics") as page:
        assert f"splitserve_accepted_draft_tokens_total {num_accepted}" in page.read().decode()


def test_the_context_server_drafts_and_the_first_step_checks_that(fleet, oracle):
    (request,) = varied(1, 200, first_seed=50)
    params = fleet.context.generate(context_only(request)).context_phase_params
    assert len(params.draft_tokens) == 4
    del params.draft_tokens[3]  # to tell it from a draft of the generation server's own
    request.streaming = True
    results = fleet.decoders[0].results(generation_only(request, params))
    assert answer(join_results(results)) == answer(join_results(oracle.results(request)))
    counts = [result.num_draft_tokens for result in results]  # each may be of several steps
    assert counts[0] % 4 == 3 < sum(counts)
    # A draft model of the same shape has as much KV again.
    num_blocks = -(-len(request.input_token_ids) // 16)
    size_bytes = num_blocks * 16 * 256 * (2 if fleet.kind == "model" else 1)
    assert results[-1].perf_metrics.kv_cache_size == size_bytes

    body = {"prompt": "abcabcabc", "max_tokens": 9, "logit_bias": {64: 100}}
    first = fleet.complete(**body, disaggregated_params={"request_type": "context_only"})
    params = first["choices"][0]["disaggregated_params"] | {"request_type": "generation_only"}
    assert len(params["draft_tokens"]) == 4
    assert fleet.complete(**body, disaggregated_params=params)["choices"][0]["text"] == "a" * 9


def test_stop_strings_and_grammars_hold(fleet, tiny_fleet):
    bodies = [
        {"prompt": "abab", "logit_bias": {64: 100, 65: 100}, "stop": ["bbb"], "logprobs": 2},
        {"prompt": "ab ab ab ", "response_format": {"type": "regex", "regex": "(ab ){9}[0-9]"}},
    ]
    for body in bodies:
        body |= {"max_tokens": 200, "temperature": 1, "seed": 3, "return_perf_metrics": True}
        reply = fleet.complete(**body)
        assert reply["choices"] == tiny_fleet.complete(**body)["choices"]
        assert reply["choices"][0]["finish_reason"] == "stop"
        assert reply["perf_metrics"]["total_draft_tokens"] > 0


def test_preemption_and_a_killed_worker_change_nothing(fleet, oracle):
    requests = varied(6, 400, first_seed=100)
    expected = [answer(oracle.generate(request)) for request in requests]
    results = concurrently(fleet.generate, requests)
    assert list(map(answer, results)) == expected
    assert sum(result.perf_metrics.num_preemptions for result in results)

    requests[0].streaming, requests[0].max_tokens = True, 700
    stream = fleet.inference.Generate(requests[0])
    results = [next(stream).result for _ in range(3)]
    (busy,) = (worker for worker in fleet.decoders if worker.load.num_running)
    busy.process.kill()
    result = join_results(results + [response.result for response in stream])
    assert answer(result) == answer(join_results(oracle.results(requests[0])))
    assert result.perf_metrics.migrations == 1


def test_a_fleet_drafts_for_itself_through_loras_updates_and_released_memory(
    tiny_model, oracle, tmp_path
):
    lora = adapters.write_lora(tiny_model, tmp_path / "lora")
    other = tiny.write_tokenizer(tiny.write_model(tmp_path / "other", seed=1, dtype=torch.bfloat16))
    sets = ["speculative_config.decoding_type=SelfDraft", FIXED, f"lora_config.lora_dir=[a={lora}]"]
    requests = varied(6, 40)[1::2]  # in which lookup finds little

    def drafts_well(**fields):
        result = fleet.client.generate([5, 6, 7], max_tokens=60, **fields).result()
        return result.outputs[0].perf_metrics.total_accepted_draft_tokens > 30

    with Router("up", tiny_model, *(f"--set={each}" for each in sets)) as fleet:
        results, expected = (
            concurrently(fleet.ready().generate, requests),
            map(oracle.generate, requests),
        )
        assert list(map(answer, results)) == list(map(answer, expected))
        assert {result.perf_metrics.transport for result in results} == {TRANSPORT}
        options = {"temperature": 1, "seed": 1, "ignore_eos": True, "return_perf_metrics": True}
        assert drafts_well(**options)
        assert drafts_well(adapter="a", **options)
        for call in ("release_memory", "resume_memory"):
            assert fleet.http(f"/admin/{call}", {})[0] == 200
        assert answer(fleet.generate(requests[0])) == answer(results[0])
        assert fleet.http("/admin/update_weights_from_disk", {"model_path": str(other)})[0] == 200
        wait_until(lambda: drafts_well(**options))
        assert answer(fleet.generate(requests[0])) != answer(results[0])


def test_a_workers_own_update_reaches_the_copy_that_it_drafts_from(tiny_model, tmp_path):
    other = tiny.write_tokenizer(tiny.write_model(tmp_path / "other", seed=1, dtype=torch.bfloat16))
    request = make_request([5, 6, 7], 60, sampling_config={"temperature": 1, "seed": 1})
    sets = ["speculative_config.decoding_type=SelfDraft", FIXED]
    with Worker("mixed", tiny_model, *sets) as worker:
        update = UpdateWeightsFromDiskRequest(model_path=str(other))
        AdminStub(worker.ready().channel).UpdateWeightsFromDisk(update, timeout=60)
        wait_until(lambda: worker.generate(request).perf_metrics.total_accepted_draft_tokens > 30)


def test_a_callers_draft_crosses_the_hand_off_with_no_setting(tiny_fleet, oracle):
    request = make_request(
        tiny.random_prompt(40, 7), 12, sampling_config={"temperature": 1, "seed": 2}
    )
    expected = oracle.generate(request)
    request.external_draft_tokens_config.tokens.extend(expected.output_token_ids[:9])
    result = tiny_fleet.generate(request)
    assert answer(result) == answer(expected)
    assert (result.perf_metrics.total_accepted_draft_tokens, result.decoding_iter) == (8, 4)

    config = {"tokens": [9, 8, 7], "acceptance_threshold": 1e-30}
    reply = tiny_fleet.complete(prompt="Hello", max_tokens=5, external_draft_tokens_config=config)
    assert reply["choices"][0]["token_ids"][:3] == [9, 8, 7]


@pytest.mark.parametrize(
    ("config", "options", "words"),
    [
        ({"tokens": [300]}, {}, "tokens has token id 300"),
        ({"tokens": [1] * 65}, {}, "the limit is 64"),
        ({"tokens": [1], "acceptance_threshold": 0}, {}, "acceptance_threshold must be above 0"),
        ({"tokens": [1], "logits": [[0.0] * 7]}, {}, r"has shape \[1, 7\], and must be \[1, 300\]"),
        ({"tokens": [1], "logits": [[float("nan")] * 300]}, {}, "logits cannot have NaN"),
        ({"tokens": [1]}, {"beam_width": 2}, "cannot be used with beam search"),
    ],
)
def test_a_bad_draft_is_refused_by_name(tiny_fleet, config, options, words):
    with pytest.raises(RequestError, match=words):
        tiny_fleet.client.generate("Hi", external_draft_tokens_config=config, **options).result()


def test_pulled_draft_kv_is_right_under_tensor_parallelism_and_generation_first(tiny_model, oracle):
    """The model drafts for itself, so it is wrong only if its KV is."""
    sets = [drafting_with(tiny_model), FIXED, SMALL_POOL, "dtype=float32", "max_num_tokens=40"]
    with (
        Worker("context", tiny_model, *sets) as context,
        Worker("generation", tiny_model, *sets, "tensor_parallel_size=2") as decoder,
    ):
        request = make_request(tiny.random_prompt(150, 0), 30)
        rendezvous = pb.ContextPhaseParams(
            disagg_id=5, disagg_info_endpoint=context.ready().address
        )
        first = context_only(request)
        first.context_phase_params.disagg_id = 5
        calls = [(decoder.ready(), generation_only(request, rendezvous)), (context, first)]
        result, _ = concurrently(lambda call: call[0].generate(call[1]), calls)
        metrics = result.perf_metrics
        assert (metrics.transport, metrics.num_recomputed_prompt_tokens) == (TRANSPORT, 0)
        assert metrics.total_accepted_draft_tokens == metrics.total_draft_tokens == 23

        params = context.generate(context_only(request)).context_phase_params
        with pytest.raises(RequestError, match="different"):
            oracle.client.generate(request.input_token_ids, disaggregated_params=params).result()


def test_a_draft_model_with_another_vocabulary_is_refused(tiny_model, tmp_path):
    wider = tiny.write_model(tmp_path / "wider", vocab_size=301)
    done = run_command("up", tiny_model, "--set", drafting_with(wider))
    assert done.returncode == 1
    assert "has another vocabulary" in done.stderr
    assert "301 tokens, and not 300" in done.stderr

    respelt = tiny.write_tokenizer(tiny.write_model(tmp_path / "respelt"))
    file = respelt / "tokenizer.json"
    file.write_text(file.read_text().replace('"a": ', '"zz": '))
    done = run_command("mixed", tiny_model, "--set", drafting_with(respelt))
    assert "its token 64 is 'zz', and not 'a'" in done.stderr
