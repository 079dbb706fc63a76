"""The cache's fields reach the `Request` alike from every front end."""

import json
from types import SimpleNamespace

import pytest

from splitserve.client.options import make_request
from splitserve.core.validation.prompt import check_caching
from splitserve.router.http.common.bodies import ChatBody, CompletionBody
from splitserve.router.http.common.parsing import parse_body
from splitserve.router.http.openai.translation import chat_request, completion_requests
from splitserve.router.http.sglang.generate_body import GenerateBody, Prompt
from splitserve.v1.cache_pb2 import KvCacheRetentionConfig
from splitserve.v1.inference_pb2 import ContextPhaseParams, RequestType
from splitserve.v1.worker_pb2 import WorkerInfo

MODEL = SimpleNamespace(name="m", first_worker=WorkerInfo())


def parsed(kind, **body):
    return parse_body(kind, json.dumps(body).encode())


def test_a_salt_and_a_retention_config_reach_the_request():
    ranges = [{"token_start": 8, "priority": 0}, {"token_end": 8, "duration_ms": 0}]
    config = {"token_range_retention_configs": ranges, "decode_retention_priority": 100}
    fields = {"cache_salt": "s", "kv_cache_retention_config": config | {"decode_duration_ms": None}}
    hello = [{"role": "user", "content": "a"}]
    for request in (
        *completion_requests(parsed(CompletionBody, prompt=["a", "b"], **fields), MODEL),
        chat_request(parsed(ChatBody, messages=hello, **fields), MODEL),
        *(Prompt(b, MODEL).request for b in parsed(GenerateBody, text=["a"], **fields).split()),
        make_request("a", fields),
    ):
        check_caching(request)
        assert request.cache_salt == "s"
        assert request.kv_cache_retention_config == KvCacheRetentionConfig(**config)


@pytest.mark.parametrize("phase", ["context_only", "generation_only"])
def test_the_rendezvous_fields_of_generation_first(phase):
    ids = {"disagg_id": 2**64 - 1, "disagg_info_endpoint": "127.0.0.1:1"}
    params = ids | {"request_type": phase}
    for request in (
        *completion_requests(
            parsed(CompletionBody, prompt="a", disaggregated_params=params), MODEL
        ),
        make_request("a", {"request_type": phase, "disaggregated_params": ids}),
    ):
        assert request.request_type == RequestType.Value(f"REQUEST_TYPE_{phase.upper()}")
        assert request.context_phase_params == ContextPhaseParams(**ids)
