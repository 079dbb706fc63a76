"""Each refusal names the field and the limit, and touches no other request."""

import base64
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from fleets import answer, context_only, generation_only, make_request
from tiny import random_prompt

from splitserve.v1 import inference_pb2 as pb
from splitserve.v1.kv_transfer_pb2 import DataTransceiverState

HELLO = [{"role": "user", "content": "Hello"}]
PARAMS = {"request_type": "generation_only", "first_gen_tokens": [1]}
IMAGE = [{"role": "user", "content": [{"type": "image_url"}]}]
KWARGS = "chat_template_kwargs"
KEEP = "kv_cache_retention_config"
RANGES = f"{KEEP}.token_range_retention_configs"
PHASE = "disaggregated_params"
STATE = "disaggregated_params.encoded_opaque_state"
FORMAT = "response_format"


def schema(definition):
    return {"type": "json_schema", "json_schema": {"name": "s", "schema": definition}}


def ranges(*each):
    return {KEEP: {"token_range_retention_configs": each}}


def tool(name="f", **fields):
    return {"type": "function", "function": {"name": name, **fields}}


@pytest.fixture(scope="module", autouse=True)
def bystander(tiny_fleet, oracle):
    """One good request after another, for as long as the bad ones come."""
    request, is_over = make_request(random_prompt(50, seed=0), 300), threading.Event()
    expected = answer(oracle.generate(request))

    def keep_asking():
        while not is_over.is_set():
            assert answer(tiny_fleet.generate(request)) == expected

    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(keep_asking)
        yield
        is_over.set()
        asking.result()
    tiny_fleet.wait_until_clean()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "param", "words"),
    [
        ({"prompt": ""}, "prompt", "is empty"),
        ({"prompt": []}, "prompt", "is empty"),
        ({"prompt": None}, "prompt", "is required"),
        ({"prompt": 1.5}, "prompt", "not valid"),
        ({"prompt": [1, 300]}, "prompt", "300, outside the vocabulary (0 to 299)"),
        ({"prompt": [-1]}, "prompt", "-1, outside the vocabulary"),
        ({"prompt": [1, 2**40]}, "prompt[1]", "less than 2147483648"),
        ({"prompt": ["a", ""]}, "prompt", "is empty"),
        ({"prompt": ["a"] * 100, "n": 100}, "prompt", "10000 sequences, and the limit is 2048"),
        ({"max_tokens": 0, "beam_width": 2}, "max_tokens", "at least 1"),
        ({"max_tokens": "many"}, "max_tokens", "integer"),
        ({"max_completion_tokens": -3}, "max_completion_tokens", "at least 0, not -3"),
        ({"temperature": -1}, "temperature", "at least 0"),
        ({"temperature": 1e300}, "temperature", "finite"),
        ({"temperature": float("nan")}, "temperature", "finite"),
        ({"top_p": -0.1}, "top_p", "from 0 to 1"),
        ({"top_p": 1.5}, "top_p", "from 0 to 1, not 1.5"),
        ({"top_k": -2}, "top_k", "at least 0"),
        ({"seed": 2**64}, "seed", "less than"),
        ({"stop": [""]}, "stop", "1 to 1024"),
        ({"stop": ["a"] * 65}, "stop", "the limit is 64"),
        ({"stop_token_ids": [999]}, "stop_token_ids", "outside the vocabulary"),
        ({"end_id": 300}, "end_id", "outside the vocabulary"),
        ({"truncate_prompt_tokens": 0}, "truncate_prompt_tokens", "at least 1"),
        ({"truncation_side": "middle"}, "truncation_side", "'left' or 'right'"),
        ({"stop_token_ids": [1] * 1_000_000}, "stop_token_ids", "at most 256"),
        ({"messages": HELLO * 10_001}, "messages", "at most 10000"),
        ({"messages": HELLO, "prompt_token_ids": [300]}, "prompt_token_ids", "vocabulary"),
        ({"eagle_config": {"a": 1}}, "eagle_config", "not supported"),
        ({PHASE: PARAMS | {"disagg_id": -1}}, f"{PHASE}.disagg_id", "greater than"),
        ({"disagg_id": 1}, "disagg_id", "not supported"),
        ({"cache_salt": "a" * 1025}, "cache_salt", "1025 characters, and the limit is 1024"),
        ({"extra_key": "a"}, "extra_key", "not supported"),
        ({KEEP: {"priority": 1}}, f"{KEEP}.priority", "not a field"),
        ({KEEP: {"decode_retention_priority": 101}}, f"{KEEP}.decode_retention_priority", "100"),
        (ranges({"priority": -1}), f"{RANGES}[0].priority", "from 0 to 100, not -1"),
        (ranges({"token_start": -1}), f"{RANGES}[0].token_start", "at least 0, not -1"),
        (ranges({}, {"token_start": 2, "token_end": 2}), f"{RANGES}[1].token_end", "above"),
        (ranges({"token_start": 4}, {"token_end": 5}), RANGES, "0 to 5 and 4 to the end"),
        (ranges({}, {"token_start": 9000}), RANGES, "overlap"),
        (ranges(*[{}] * 65), RANGES, "at most 64"),
        (
            {"prompt": ["a" * 4000] * 99, "return_context_logits": True},
            "return_context_logits",
            "is 256",
        ),
        ({"min_new_tokens": 3}, "min_new_tokens", "not supported"),
        (
            {"messages": HELLO, "tools": [tool(parameters={"type": "string"})]},
            "tools[0].parameters",
            "object",
        ),
        ({"n": 0}, "n", "from 1 to 128"),
        ({"n": 129}, "n", "from 1 to 128"),
        ({"n": 3, "best_of": 2}, "best_of", "from 3 to 128"),
        ({"best_of": 2, "stream": True}, "best_of", "cannot be streamed"),
        ({"beam_width": 17}, "beam_width", "the limit is 16"),
        ({"use_beam_search": True, "best_of": 17}, "best_of", "the limit is 16"),
        ({"beam_width": 2, "n": 3}, "n", "only 2 beams"),
        ({"beam_width": 2, "top_p": 0.5}, "top_p", "beam search"),
        ({"beam_width": 2, "stop": "a"}, "stop", "beam search"),
        ({"beam_width_array": [2, 0]}, "beam_width_array", "at least 1"),
        ({"early_stopping": 3}, "early_stopping", "from 0 to 2"),
        ({"logprobs": 21}, "logprobs", "from 0 to 20"),
        ({"prompt_logprobs": -1}, "prompt_logprobs", "from 0 to 20"),
        ({"logprob_token_ids": [300]}, "logprob_token_ids", "vocabulary"),
        ({"min_p": 1.5}, "min_p", "from 0 to 1"),
        ({"min_tokens": 17}, "min_tokens", "max_tokens is 16"),
        ({"top_p_decay": 0}, "top_p_decay", "above 0"),
        ({"repetition_penalty": 0}, "repetition_penalty", "above 0"),
        ({"frequency_penalty": float("nan")}, "frequency_penalty", "from -100 to 100"),
        ({"no_repeat_ngram_size": 65}, "no_repeat_ngram_size", "from 0 to 64"),
        ({"logit_bias": {"a": 1}}, "logit_bias", "token ids"),
        ({"logit_bias": {"300": 1}}, "logit_bias", "vocabulary"),
        ({"logit_bias": {"3": 101}}, "logit_bias", "from -100 to 100"),
        ({"embedding_bias": [1.0]}, "embedding_bias", "300 float32"),
        ({"bad_words": [[]]}, "bad_words", "1 to 64 tokens"),
        ({"bad_words": ["a" * 100]}, "bad_words", "1 to 64 tokens"),
        ({"position_ids": [0, 1]}, "position_ids", "the prompt has 1"),
        ({"position_ids": [4095]}, "position_ids", "from 0 to 4094"),
        ({"position_ids": [4090]}, "max_tokens", "the limit is 5"),
        ({"allotted_time_ms": 0}, "allotted_time_ms", "at least 1"),
        ({"priority": 1e300}, "priority", "must be from"),
        ({"logits_post_processor_name": "os.system"}, "logits_post_processor_name", "installed"),
        (
            {"return_generation_logits": True, "n": 128, "max_tokens": 4000},
            "return_generation_logits",
            "the limit is 256",
        ),
        ({FORMAT: {"type": "regex", "regex": "(a"}}, FORMAT, "unclosed group"),
        ({FORMAT: {"type": "regex"}}, f"{FORMAT}.regex", "required"),
        ({FORMAT: {"type": "regex", "regex": "a" * 300_000}}, FORMAT, "256 KiB"),
        ({FORMAT: {"type": "ebnf", "ebnf": "root ::= lost"}}, FORMAT, "'lost' not found"),
        ({FORMAT: schema({"type": "nope"})}, FORMAT, "Invalid type: nope"),
        ({FORMAT: schema({"type": "array", "uniqueItems": True})}, FORMAT, "uniqueItems"),
        ({FORMAT: {"type": "json_object"}, "ignore_eos": True}, "ignore_eos", "a grammar"),
        ({"messages": HELLO, "top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        ({"messages": HELLO, "echo": True}, "echo", "not supported"),
        ({"messages": HELLO, "tool_choice": "required"}, "tool_choice", "no tools"),
        ({"messages": HELLO, "tools": [tool()], "tool_choice": tool("g")}, "tool_choice", "'g'"),
        ({"messages": HELLO, "tools": [tool(), tool()]}, "tools", "two that are named f"),
        ({"messages": HELLO, "tools": [tool('f"')]}, "tools[0].name", "letters"),
        (
            {"messages": HELLO, "tools": [tool()], FORMAT: {"type": "regex", "regex": "a"}},
            FORMAT,
            "with tools",
        ),
        (
            {
                "messages": HELLO,
                "tools": [tool(parameters={"required": 1}, strict=True)],
                "tool_choice": "required",
            },
            "tools",
            "strict tool f, whose schema uses the keyword required",
        ),
        ({"messages": []}, "messages", "at least 1 item"),
        ({"messages": [{"role": "wizard", "content": "a"}]}, "messages[0].role", "'user'"),
        ({"messages": [{"role": "user"}]}, "messages[0].content", "required"),
        ({"messages": IMAGE}, "messages[0].content[0]", "image_url"),
        ({"messages": HELLO, "tools": [{"type": "function"}]}, "tools[0].function", "required"),
        ({"messages": HELLO, KWARGS: {"tokenize": 1}}, KWARGS, "tokenize"),
        ({PHASE: {"request_type": "both"}}, f"{PHASE}.request_type", "context_only"),
        ({PHASE: PARAMS}, STATE, "malformed"),
        ({PHASE: PARAMS | {"encoded_opaque_state": "é!"}}, STATE, "base64"),
        ({PHASE: PARAMS | {"encoded_opaque_state": "/////w=="}}, STATE, "malformed"),
    ],
)
def test_a_bad_field_is_a_400_that_names_it(tiny_fleet, body, param, words, stream):
    route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    prompt = {} if "messages" in body else {"prompt": "a"}
    status, reply = tiny_fleet.http(route, prompt | {"stream": stream} | body)
    error = reply["error"]
    assert (status, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert error["message"].startswith(param)
    assert words in error["message"]


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": "a" * 4096},
        {"prompt": "a" * 5_000_000},
        {"prompt": "a" * 4000, "max_tokens": 97},
        {"messages": [{"role": "user", "content": "a" * 5000}]},
    ],
)
def test_what_can_never_fit_is_context_length_exceeded(tiny_fleet, body):
    status, reply = tiny_fleet.http(f"/v1/{'chat/' * ('messages' in body)}completions", body)
    assert (status, reply["error"]["code"]) == (400, "context_length_exceeded")
    assert "This model's maximum context length is 4096 tokens" in reply["error"]["message"]


@pytest.mark.parametrize(
    "data",
    [b"", b'{"prompt": ', b"[1]", b"\xff\xfe", b'{"prompt": "\\ud800"}', b"[" * 100_000],
    ids=["empty", "cut short", "a list", "not UTF-8", "half a character", "deep"],
)
def test_malformed_json_is_a_400(tiny_fleet, data):
    status, reply = tiny_fleet.http("/v1/completions", data)
    assert status == 400
    assert "JSON" in reply["error"]["message"]


def test_other_refusals_have_the_same_shape(tiny_fleet):
    for route, body, status, words in [
        ("/v1/completions", b" " * (16 * 2**20 + 1), 413, "16 MiB"),
        ("/v1/completions", {"prompt": "a", "model": "other"}, 404, "Served models: tiny"),
        ("/v1/completions", None, 405, "GET /v1/completions"),
        ("/v1/nothing", {}, 404, "/v1/nothing"),
    ]:
        actual, reply = tiny_fleet.http(route, body)
        assert (actual, reply["error"].keys()) == (status, {"message", "type", "param", "code"})
        assert words in reply["error"]["message"]


def test_the_router_forwards_no_params_that_name_a_worker_outside_its_fleet(tiny_fleet, oracle):
    request = make_request([1, 2, 3], 5)
    params = oracle.generate(context_only(request)).context_phase_params
    ours = tiny_fleet.generate(context_only(request)).context_phase_params
    redirected = DataTransceiverState.FromString(ours.opaque_state)
    redirected.comm_state.ranks[0].agent_state.connection_info = oracle.address
    for state in (params.opaque_state, redirected.SerializeToString()):
        forged = PARAMS | {"encoded_opaque_state": base64.b64encode(state).decode()}
        status, reply = tiny_fleet.http(
            "/v1/completions", {"prompt": [1, 2, 3], "disaggregated_params": forged}
        )
        assert (status, reply["error"]["param"]) == (400, "disaggregated_params")
        assert "not in this fleet" in reply["error"]["message"]
    # Use up both leases. A worker can take back its own.
    assert oracle.generate(generation_only(request, params)).perf_metrics.transport == "local"
    tiny_fleet.generate(generation_only(request, ours))


UNKNOWN_FIELD = b"\xf8\x06\x01"  # number 111


def padded_params(**fields):
    params = {"first_gen_tokens": [1]} | fields
    return {"request_type": pb.REQUEST_TYPE_GENERATION_ONLY, "context_phase_params": params}


@pytest.mark.parametrize("server", ["tiny_fleet", "oracle"])
@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"input_token_ids": []}, "input_token_ids is empty"),
        ({"input_token_ids": [300]}, "input_token_ids has token id 300"),
        ({"input_token_ids": [1] * 4096}, "input_token_ids has 4096 tokens, and the limit is 4095"),
        ({"max_tokens": 4096}, "max_tokens is 4096, and the limit is 4095"),
        ({"sampling_config": {"top_p": 2}}, "top_p must be from 0 to 1"),
        ({"sampling_config": pb.SamplingConfig.FromString(UNKNOWN_FIELD)}, "field number 111"),
        ({"embedding_bias": {"data": bytes(33 << 20)}}, "request is over the limit of 32 MiB"),
        ({"truncation_side": "middle"}, "truncation_side"),
        ({"request_type": 9}, "request_type must be one of"),
        ({"stop_words": [{"token_ids": [1] * 65}]}, "stop_words takes entries of 1 to 64 tokens"),
        ({"guided_decoding_params": {"json_schema": "{"}}, "json_schema is not valid"),
        ({"output_config": {"additional_model_outputs": [{"name": "x"}]}}, "'hidden_states'"),
        ({"embedding_bias": {"dtype": "float32", "shape": [300]}}, "300 float32 values"),
        ({"messages": [{"role": "user"}]}, "messages"),
        ({"request_type": pb.REQUEST_TYPE_GENERATION_ONLY}, "context_phase_params is required"),
        ({"context_phase_params": {}}, "context_phase_params belongs only"),
        (padded_params(first_gen_log_probs=[0, 0]), "first_gen_log_probs must have at most 1"),
        (padded_params(opaque_state=bytes(2**20 + 1)), "opaque_state is over the limit"),
        ({"prompt": "text too"}, "prompt "),
    ],
)
def test_a_bad_grpc_request_is_invalid_argument(request, server, fields, words):
    with pytest.raises(grpc.RpcError) as caught:
        request.getfixturevalue(server).generate(pb.Request(**{"input_token_ids": [1]} | fields))
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    assert words in caught.value.details()


@pytest.mark.parametrize("server", ["tiny_fleet", "oracle"])
def test_bytes_that_are_no_request_are_invalid_argument(request, server):
    call = request.getfixturevalue(server).channel.unary_stream("/splitserve.v1.Inference/Generate")
    with pytest.raises(grpc.RpcError, match="request is malformed") as caught:
        list(call(b"\xff\xff\xff"))
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
