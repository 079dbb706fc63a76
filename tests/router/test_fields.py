"""Every field of the peers' request classes works, is refused by name, or changes no answer."""

import json
from types import SimpleNamespace

import pytest
from openai.types import completion_create_params, embedding_create_params
from openai.types.chat import ChatCompletionStreamOptionsParam
from openai.types.chat import completion_create_params as chat_create_params
from peer_fields import PEERS, as_body
from pydantic import AliasChoices

from splitserve.core.config.limits import Limits
from splitserve.core.utils.errors import RequestError
from splitserve.core.validation.prompt import check_lengths
from splitserve.router.http.common.bodies import ChatBody, CompletionBody, StreamOptions
from splitserve.router.http.common.extra_fields import PROMPT_FIELDS, UNSUPPORTED
from splitserve.router.http.common.parsing import parse_body
from splitserve.router.http.openai.completions import requests_of
from splitserve.router.http.openai.embeddings import EmbeddingBody
from splitserve.router.http.openai.tokens import DetokenizeBody, TokenizeBody
from splitserve.router.http.sglang.generate_body import GenerateBody, Prompt, SamplingParams
from splitserve.v1.inference_pb2 import Request
from splitserve.v1.worker_pb2 import WorkerInfo

MODEL = SimpleNamespace(name="m", first_worker=WorkerInfo())
GENERATING = ("chat", "completion", "generate", "sampling_params")
BODIES = {
    "chat": ChatBody,
    "completion": CompletionBody,
    "generate": GenerateBody,
    "sampling_params": SamplingParams,
    "embedding": EmbeddingBody,
    "tokenize": TokenizeBody,
    "detokenize": DetokenizeBody,
    "stream_options": StreamOptions,
}
OPENAI = {
    "chat": chat_create_params.CompletionCreateParamsStreaming,
    "completion": completion_create_params.CompletionCreateParamsStreaming,
    "embedding": embedding_create_params.EmbeddingCreateParams,
    "stream_options": ChatCompletionStreamOptionsParam,
}
HARMLESS = {
    "who asks, and for the books": """
        agent_hierarchy conversation_id conversation_params custom_labels external_trace_header
        log_metrics metadata no_logs received_time request_id rid safety_identifier session_id store
        user
    """,
    "hints at speed, caching or style": """
        mm_content_hashes mm_hashes prediction prompt_cache_key prompt_cache_options
        prompt_cache_retention service_tier verbosity
    """,
    "how a stream is cut up": """
        continuous_usage_stats include_internal_content include_obfuscation stream_interval
    """,
    "a peer's own routing": """
        background bootstrap_host bootstrap_pair_key bootstrap_port bootstrap_room decode_tp_size
        disagg_prefill_dp_rank encoder_handoff encoder_urls http_worker_ipc kv_hints
        mm_routing_labels need_wait_for_mm_inputs num_items_assigned routed_dp_rank routing_key
    """,
    "details of what is refused, or of a route that we lack": """
        injected_chat_template_kwargs mm_payload return_flat_raw_sampling_mask_b64
        return_flat_raw_top_logprobs_b64 return_mm_kwargs return_token_offsets
        routed_experts_prompt_start routed_experts_start_len
    """,
}
KNOWN = {name for names in HARMLESS.values() for name in names.split()}
ELSEWHERE = {"chat": {"task"}, "tokenize": {"response_format"}}  # refused; not in a prompt here


def taken_by(kind):
    fields = BODIES[kind].model_fields
    aliases = [field.validation_alias for field in fields.values()]
    return {*fields, *(n for a in aliases if isinstance(a, AliasChoices) for n in a.choices)}


def translated(kind, fields):
    body = json.dumps(as_body(kind, fields)[1]).encode()
    if kind in ("chat", "completion"):
        return requests_of(parse_body(BODIES[kind], body), MODEL)[0]
    return Prompt(parse_body(GenerateBody, body).split()[0], MODEL).request


def refusal(kind, fields):
    with pytest.raises(RequestError) as caught:
        translated(kind, fields)
    return caught.value.param.removeprefix("sampling_params."), caught.value.reason


def undecided(kind, names):
    refused = {"tokenize": PROMPT_FIELDS, "detokenize": (), "stream_options": ()}
    decided = {*taken_by(kind), *refused.get(kind, UNSUPPORTED), *KNOWN}
    return set(names) - decided - ELSEWHERE.get(kind, set())


@pytest.mark.parametrize("kind", OPENAI)
def test_no_field_of_the_installed_openai_package_is_undecided(kind):
    names = OPENAI[kind].__annotations__
    assert names.keys() & taken_by(kind)
    assert undecided(kind, names) == set()


@pytest.mark.parametrize(("peer", "kind"), PEERS)
def test_no_field_of_another_server_is_undecided(peer, kind):
    assert undecided(kind, PEERS[peer, kind]) == set()


@pytest.mark.parametrize("kind", GENERATING)
def test_what_a_route_lacks_is_refused_by_name_unless_it_is_neutral(kind):
    plain = translated(kind, {})
    for name in UNSUPPORTED.keys() - taken_by(kind):
        assert refusal(kind, {name: 7}) == (name, "unsupported_parameter")
        for neutral in (None, *UNSUPPORTED[name]):
            assert translated(kind, {name: neutral}) == plain


@pytest.mark.parametrize("kind", GENERATING)
@pytest.mark.parametrize(
    ("name", "value", "neutral"),
    [
        ("thinking_token_budget", 1, -1),
        ("thinking_token_budget", 0, None),
        ("structured_outputs", {"json": {"const": None}}, {}),
        ("repetition_detection", {"max_pattern_size": 4, "min_count": 2}, {"max_pattern_size": 0}),
        ("guided_whitespace_pattern", " ", None),
        ("spaces_between_special_tokens", False, True),
        ("watermarking", True, False),
        ("mm_processor_kwargs", {"do_resize": False}, {}),
        ("media_io_kwargs", {"image": {"rgba_background_color": [0, 0, 0]}}, {}),
        ("vllm_xargs", {"a": 1}, {}),
        ("kv_transfer_params", {"do_remote_decode": True}, {}),
        ("stream_reasoning", False, True),
        ("watermark", {"key": "a"}, {"enabled": False}),
        ("max_dynamic_patch", 4, None),
        ("min_dynamic_patch", 1, None),
        ("images_config", {"image_mode": "tiny"}, {}),
        ("audio_data", "a.wav", []),
        ("video_data", [None, "a.mp4"], [None, None]),
        ("moderation", {"model": "m"}, None),
        ("web_search_options", {}, None),
        ("typical_p", True, 1.0),
    ],
)
def test_a_field_that_would_change_the_answer_is_refused(kind, name, value, neutral):
    assert refusal(kind, {name: value}) == (name, "unsupported_parameter")
    assert translated(kind, {name: neutral}) == translated(kind, {})


@pytest.mark.parametrize(
    ("kind", "fields", "param"),
    [
        ("completion", {"include_reasoning": False}, "include_reasoning"),
        ("completion", {"reasoning": {"effort": "none"}}, "reasoning"),
        ("generate", {"separate_reasoning": False}, "separate_reasoning"),
        ("generate", {"return_tokens_as_token_ids": True}, "return_tokens_as_token_ids"),
        ("generate", {"truncation_side": "right"}, "truncation_side"),
        ("chat", {"task": "title"}, "task"),
        ("chat", {"reasoning": {"max_tokens": 9}}, "reasoning.max_tokens"),
        ("chat", {"thinking": {"budget_tokens": 9}}, "thinking.budget_tokens"),
    ],
)
def test_a_field_of_one_route_is_refused_where_it_cannot_work(kind, fields, param):
    assert refusal(kind, fields) == (param, "unsupported_parameter")


def test_an_unsupported_field_inside_an_image_is_refused():
    part = {"type": "image_url", "image_url": {"url": "data:,", "max_dynamic_patch": 4}}
    param, _ = refusal("chat", {"messages": [{"role": "user", "content": [part]}]})
    assert param == "messages[0].content[0].image_url.max_dynamic_patch"


@pytest.mark.parametrize("verbosity", ["low", "medium", "high"])
def test_verbosity_is_a_hint(verbosity):
    assert translated("chat", {"verbosity": verbosity}) == translated("chat", {})


@pytest.mark.parametrize("form", ["json", "json_object", "json_schema"])
def test_a_schema_beside_its_type_is_enforced(form):
    schema = {"type": "integer"}
    request = translated("chat", {"response_format": {"type": form, "schema": schema}})
    assert json.loads(request.guided_decoding_params.json_schema) == schema


@pytest.mark.parametrize(
    ("length", "max_tokens", "max_prompt_len", "stated"),
    [(64, 1, 64, 64), (60, 5, 64, 64), (33, 1, 32, 32)],
)
def test_a_context_error_has_the_words_that_litellm_matches(
    length, max_tokens, max_prompt_len, stated
):
    limits = Limits(9, 8, frozenset(), max_prompt_len, 64, 1, frozenset())
    with pytest.raises(RequestError, match=f"This model's maximum context length is {stated} tok"):
        check_lengths(Request(input_token_ids=[1] * length, max_tokens=max_tokens), limits)
