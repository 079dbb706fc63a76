"""Each feature gives the same bits through 1P1D as on one mixed worker, from every client."""

import base64

import numpy as np
import pytest
from fleets import TRANSPORT, concurrently, context_only, generation_only
from tiny import VOCAB_SIZE, random_prompt

from splitserve.client.options import make_request
from splitserve.core.protocol.results import PROMPT_FIELDS, join_sequences, take_fields
from splitserve.v1 import inference_pb2 as pb

PROMPT = random_prompt(70, seed=5)
RANDOM = {"temperature": 1.5, "seed": 11}
ENDS = {"stop_token_ids": list(range(0, 300, 7))}
TENSORS = {f"return_{x}": True for x in ("context_logits", "generation_logits", "hidden_states")}
FEATURES = {
    "min_p": RANDOM | {"min_p": 0.3},
    "decay": RANDOM | {"top_p": 0.9, "top_p_decay": 0.7, "top_p_min": 0.2, "top_p_reset_ids": [4]},
    "repetition": {"repetition_penalty": 0.5, "prompt_ignore_length": 9},
    "presence": RANDOM | {"presence_penalty": -4, "frequency_penalty": 1},
    "min_tokens": {"min_tokens": 5, "logit_bias": {256: 100}},
    "ngrams": {"no_repeat_ngram_size": 2, "logit_bias": {1: 50, 2: 50, 3: 50}},
    "bad_words": {"bad_words": [[1, 1]], "logit_bias": {1: 50}},
    "stop_words": {"stop_words": [[1, 1, 1]], "logit_bias": {1: 50}},
    "embedding_bias": {"embedding_bias": np.linspace(-9, 9, VOCAB_SIZE).tolist()},
    "plugin": {"logits_post_processor_name": "even"},
    "n": RANDOM | {"n": 12} | ENDS,
    "beams": {"beam_width": 4, "n": 4, "length_penalty": 2.0, "early_stopping": 2} | ENDS,
    "widths": {"beam_width_array": [2, 5, 3], "n": 3, "beam_search_diversity_rate": 0.5},
    "named": {"logprob_token_ids": [3, 299], "prompt_logprobs": 2},
    "tensors": TENSORS,
    "n with tensors": RANDOM | {"n": 3, "prompt_logprobs": 0} | TENSORS,
    "beams with tensors": {"beam_width": 2, "n": 2, "prompt_logprobs": 0} | TENSORS,
    "positions": {"position_ids": list(range(0, 700, 10))},
    "regex": RANDOM | {"regex": "[a-f]{3}-[0-9]{4,30}", "n": 2},
    "ebnf": {"ebnf": 'root ::= "(" root ")" | [x-z]', "beam_width": 3, "n": 3},
    "json": RANDOM | {"json_object": True},
}
each_feature = pytest.mark.parametrize("name", FEATURES)


@pytest.fixture(scope="module", autouse=True)
def ends_clean(tiny_fleet, oracle):
    yield
    tiny_fleet.wait_until_clean()
    oracle.wait_until_clean()


def options_of(name):
    return {"max_tokens": 14, "logprobs": 2, "return_perf_metrics": True} | FEATURES[name]


def essence(results):
    sequences = join_sequences(results)
    for result in sequences:
        take_fields(result, ("text", "perf_metrics", "cached_tokens"))
    return sequences


@pytest.mark.parametrize("streaming", [False, True])
@each_feature
def test_grpc(tiny_fleet, oracle, name, streaming):
    request = make_request(PROMPT, options_of(name) | {"streaming": streaming})
    results = tiny_fleet.results(request)
    metrics = results[-1].perf_metrics
    assert (metrics.transport, metrics.num_recomputed_prompt_tokens) == (TRANSPORT, 0)
    assert [result.is_final for result in results].index(True) == len(results) - 1
    sequences = essence(results)
    assert len(sequences) == FEATURES[name].get("n", 1)
    assert all(len(s.log_prob_details) == len(s.output_token_ids) > 0 for s in sequences)
    assert sequences == essence(oracle.results(request))


def test_all_at_once(tiny_fleet, oracle):
    requests = [make_request(PROMPT, options_of(name)) for name in FEATURES]
    together = concurrently(tiny_fleet.results, requests)
    assert list(map(essence, together)) == [essence(oracle.results(r)) for r in requests]


@pytest.mark.parametrize("fate", ["pulled", "local", "recomputed"])
@each_feature
def test_phases_driven_by_hand(tiny_fleet, oracle, name, fate):
    server = oracle if fate == "local" else tiny_fleet
    request = make_request(PROMPT, options_of(name))
    firsts = server.results(context_only(request))
    params = firsts[-1].context_phase_params
    assert [r.output_token_ids[0] for r in firsts if r.finish_reason == pb.NOT_FINISHED]
    if fate == "recomputed":
        server.inference.Abort(pb.AbortRequest(request_id=params.req_id))
        server.wait_until_clean()
    results = server.results(generation_only(request, params))
    transport = {"pulled": TRANSPORT, "local": "local", "recomputed": "recompute"}[fate]
    assert results[-1].perf_metrics.transport == transport
    results[0].MergeFrom(take_fields(firsts[0], PROMPT_FIELDS))
    assert essence(results) == essence(oracle.results(request))


def http_body(name):
    body = {"temperature": 0} | options_of(name)
    for kind in ("regex", "ebnf", "json_object"):
        if kind in body:
            body["response_format"] = {"type": kind, kind: body.pop(kind)}
    return body | {"prompt": PROMPT}


@each_feature
def test_http_and_the_python_client(tiny_fleet, oracle, name):
    expected = essence(oracle.results(make_request(PROMPT, options_of(name))))
    choices = tiny_fleet.complete(**http_body(name))["choices"]
    chunks = [chunk["choices"][0] for chunk in tiny_fleet.complete(**http_body(name), stream=True)]
    result = tiny_fleet.client.generate(PROMPT, **options_of(name)).result()
    for index, (want, choice, output) in enumerate(
        zip(expected, choices, result.outputs, strict=True)
    ):
        own = [chunk for chunk in chunks if chunk["index"] == index]
        streamed = [token_id for chunk in own for token_id in chunk["token_ids"]]
        assert choice["token_ids"] == streamed == output.token_ids == want.output_token_ids
        assert choice["text"] == "".join(chunk["text"] for chunk in own) == output.text
        assert choice["finish_reason"] == own[-1]["finish_reason"] == output.finish_reason
        for key, column in choice["logprobs"].items():
            assert column == [entry for chunk in own for entry in chunk["logprobs"][key]]
        assert choice["logprobs"]["token_logprobs"] == want.log_probs
        assert [each.logprob for each in output.logprobs] == want.log_probs
        assert choice.get("beam_score", 0) == (output.beam_score or 0) == want.beam_score
        if want.generation_logits:
            data = b"".join(tensor.data for tensor in want.generation_logits)
            assert base64.b64decode(choice["generation_logits"]["data"]) == data
            assert output.generation_logits.tobytes() == data
            assert result.context_hidden_states.shape == (len(PROMPT), 64)
            assert choices[0]["context_logits"]["shape"] == [len(PROMPT), VOCAB_SIZE]
        if want.prompt_log_probs:
            scored = zip(choice["prompt_logprobs"][1:], PROMPT[1:], strict=True)
            assert [each[str(i)]["logprob"] for each, i in scored] == want.prompt_log_probs
            assert [each.logprob for each in output.prompt_logprobs] == want.prompt_log_probs


@pytest.mark.parametrize("name", ["n", "beams", "tensors"])
def test_phases_driven_by_hand_over_http(tiny_fleet, name):
    body = http_body(name)
    first = tiny_fleet.complete(**body, disaggregated_params={"request_type": "context_only"})
    params = first["choices"][0]["disaggregated_params"] | {"request_type": "generation_only"}
    split, whole = (
        tiny_fleet.complete(**body, disaggregated_params=params),
        tiny_fleet.complete(**body),
    )
    assert split["perf_metrics"]["transport"] == TRANSPORT
    for ours, expected in zip(split["choices"], whole["choices"], strict=True):
        assert ours == {key: value for key, value in expected.items() if "context" not in key}


@pytest.mark.parametrize("options", [RANDOM | {"n": 8}, {"beam_width": 8}], ids=str)
def test_many_sequences_compute_and_pull_their_prompt_once(tiny_fleet, options):
    def computed():
        tiny_fleet.wait_until_clean()
        return [worker["num_computed_prompt_tokens"] for worker in tiny_fleet.workers()]

    sizes = []
    for seed, each in enumerate(({}, options), start=100 * len(options)):
        before = computed()
        reply = tiny_fleet.complete(
            prompt=random_prompt(200, seed), return_perf_metrics=True, **each
        )
        assert np.subtract(computed(), before).tolist() == [200, 0]
        sizes.append(reply["perf_metrics"]["kv_cache_size"])
    assert sizes[0] == sizes[1] > 0


def test_best_of_returns_the_likeliest_and_counts_them_all(tiny_fleet):
    body = RANDOM | ENDS | {"prompt": PROMPT, "max_tokens": 8}
    six = tiny_fleet.complete(**body, n=6, logprobs=0)
    ranked = sorted(six["choices"], key=lambda c: -np.mean(c["logprobs"]["token_logprobs"]))
    best = tiny_fleet.complete(**body, n=2, best_of=6)
    assert [c["token_ids"] for c in best["choices"]] == [c["token_ids"] for c in ranked[:2]]
    assert [(c["index"], c["logprobs"]) for c in best["choices"]] == [(0, None), (1, None)]
    assert best["usage"]["completion_tokens"] == six["usage"]["completion_tokens"]


@pytest.mark.parametrize("stream", [False, True])
def test_a_list_of_prompts_is_each_of_them_alone(tiny_fleet, stream):
    prompts, body = ["one", [5, 6, 7], "three"], RANDOM | {"n": 2, "max_tokens": 5}
    alone = [tiny_fleet.complete(prompt=prompt, **body) for prompt in prompts]
    reply = tiny_fleet.complete(
        prompt=prompts, stream=stream, stream_options={"include_usage": True}, **body
    )
    chunks, texts = reply if stream else [reply], [""] * 6
    for choice in (choice for chunk in chunks for choice in chunk["choices"]):
        texts[choice["index"]] += choice["text"]
    assert texts == [choice["text"] for each in alone for choice in each["choices"]]
    assert chunks[-1]["usage"]["total_tokens"] == sum(e["usage"]["total_tokens"] for e in alone)


def test_a_stop_string_ends_one_sequence_and_the_others_go_on(tiny_fleet):
    body = RANDOM | {"prompt": "a", "n": 16, "logit_bias": {"64": 100, "65": 100}}
    free = [choice["text"] for choice in tiny_fleet.complete(**body)["choices"]]
    for stop in ("a", "ab"):
        reply = tiny_fleet.complete(**body, stop=stop)
        assert [choice["text"] for choice in reply["choices"]] == [t.split(stop)[0] for t in free]
        lengths = [len(choice["token_ids"]) for choice in reply["choices"]]
        assert reply["usage"]["completion_tokens"] == sum(lengths) > 16 * min(lengths)
        tiny_fleet.wait_until_clean()


@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({"stop_words": [[65, 66, 67]]}, "abcx", [65, 66, 67]),
        ({"stop_words": [[64, 65]]}, "", [64, 65]),  # it spans the hand-off
        ({"stop_words": [[68, 69]]}, "abcxbcde", None),
        ({"stop_words": [[65, 66]], "include_stop_str_in_output": True}, "abc", [65, 66]),
        ({"stop_words": [[65, 66]], "min_tokens": 3}, "abcx", [65, 66]),
        ({"stop": "bc", "min_tokens": 3}, "abcx", "bc"),
    ],
)
def test_no_part_of_a_stop_word_is_streamed(tiny_fleet, options, text, reason):
    body = {"prompt": "^abcxbcde$", "logits_post_processor_name": "recite", "stream": True}
    chunks = [chunk["choices"][0] for chunk in tiny_fleet.complete(**body, **options)]
    assert ("".join(chunk["text"] for chunk in chunks), chunks[-1]["stop_reason"]) == (text, reason)


def test_bad_words_as_text_are_banned(tiny_fleet):
    body = {"prompt": "a", "logit_bias": {"64": 100, "65": 50}, "max_tokens": 7}
    assert tiny_fleet.complete(**body, bad_words=["aaa"])["choices"][0]["text"] == "abaabaa"


@pytest.mark.parametrize("server", ["tiny_fleet", "oracle"])
def test_padding_input_in_output_and_all_generated_tokens(request, server):
    server = request.getfixturevalue(server)
    options = {"max_tokens": 30, "return_log_probs": True, "logits_post_processor_name": "slow"}
    whole = server.generate(make_request(PROMPT, options))
    padded = server.generate(make_request([299] * 5 + PROMPT, options | {"pad_id": 299}))
    assert essence([padded]) == essence([whole])

    streaming = options | {"streaming": True}
    results = server.results(
        make_request(PROMPT, streaming | {"return_all_generated_tokens": True})
    )
    assert len(results) > 2
    for result in results:
        assert result.log_probs == whole.log_probs[: len(result.output_token_ids)]
    assert essence(results[-1:]) == essence([whole])

    so_far = []
    for result in server.results(make_request(PROMPT, streaming | {"echo": True})):
        assert result.output_offset == len(so_far)
        so_far += result.output_token_ids
    assert so_far == [*PROMPT, *whole.output_token_ids]


def test_logits_of_any_size_reach_a_client_with_the_default_message_limit(tiny_fleet):
    options = {"max_tokens": 2, "return_context_logits": True, "prompt_logprobs": 1}
    results = tiny_fleet.results(make_request(random_prompt(4000, seed=2), options))
    assert len(results) > 2
    (result,) = join_sequences(results)
    assert (len(result.context_logits), len(result.prompt_log_probs)) == (4000, 3999)


@pytest.mark.parametrize("options", [{}, {"n": 3}, {"beam_width": 3}], ids=str)
def test_a_processor_that_raises_fails_only_its_request(tiny_fleet, options):
    slow = {"max_tokens": 20, "ignore_eos": True, "logits_post_processor_name": "slow"}
    good = tiny_fleet.client.generate(PROMPT, **slow)
    body = {"prompt": PROMPT, "logits_post_processor_name": "broken", "ignore_eos": True}
    body |= options
    status, reply = tiny_fleet.http("/v1/completions", body)
    assert status == 500
    assert "The logits processor broken failed" in reply["error"]["message"]
    assert good.result().outputs[0].finish_reason == "length"
