"""Valid requests that between them use most features, for mutations to start from."""

import json
import math
import struct

from splitserve.router.http.anthropic.messages import MessagesBody
from splitserve.router.http.common.bodies import ChatBody, CompletionBody, TokenRange
from splitserve.router.http.openai.embeddings import EmbeddingBody
from splitserve.router.http.openai.responses import ResponsesBody
from splitserve.router.http.openai.tokens import TokenizeBody
from splitserve.router.http.sglang.control import OpenSessionBody
from splitserve.router.http.sglang.generate_body import (
    GenerateBody,
    SamplingParams,
    SessionParamsBody,
)
from splitserve.v1 import inference_pb2 as pb

_KINDS = (ChatBody, CompletionBody, EmbeddingBody, GenerateBody, SamplingParams, TokenizeBody)
_KINDS += (OpenSessionBody, SessionParamsBody, TokenRange, MessagesBody, ResponsesBody)
FIELD_NAMES = sorted({name for kind in _KINDS for name in kind.model_fields})

_IDS = [5, 6, 7]
_SCHEMA = {"type": "object", "properties": {"a": {"type": "integer", "minimum": 1}}}
_RANDOM = {"temperature": 0.8, "top_k": 9, "top_p": 0.9, "min_p": 0.01, "seed": 1}
_DECAY = {"top_p": 0.9, "top_p_decay": 0.5, "top_p_min": 0.1, "top_p_reset_ids": [5]}
_PENALTIES = {"repetition_penalty": 1.2, "presence_penalty": 0.5, "frequency_penalty": 0.5}
_PENALTIES |= {"prompt_ignore_length": 1, "no_repeat_ngram_size": 2, "min_tokens": 2}
_BEAMS = {"beam_width": 2, "length_penalty": 0.5, "beam_search_diversity_rate": 0.1}
_DRAFT = {"tokens": _IDS, "acceptance_threshold": 0.5}
_RANGES = [{"token_end": 2, "priority": 30, "duration_ms": 50}, {"token_start": 2, "token_end": 99}]
_RETENTION = {"token_range_retention_configs": _RANGES, "decode_retention_priority": 10}
_CACHING = {"cache_salt": "a", "kv_cache_retention_config": _RETENTION | {"decode_duration_ms": 50}}

# Each test opens these, and puts a turn of this name in the first, which nothing should replace.
SESSIONS, TURN = ("continued", "replaced", "closed"), "first"
_NEXT_TURN = {"session_params": {"id": "continued", "rid": TURN, "offset": -1}}
_NEW_TURN = {"session_params": {"id": "replaced", "replace": True}}

_HELLO = [{"role": "user", "content": "Hello"}]
_CALL = {"id": "1", "function": {"name": "f", "arguments": '{"a": 1}'}}
_TOOL = {"type": "function", "function": {"name": "f", "parameters": _SCHEMA, "strict": True}}
_CONVERSATION = {
    "messages": [
        {"role": "user", "content": [{"type": "text", "text": "Hi"}], "name": "Ada"},
        {"role": "assistant", "tool_calls": [_CALL]},
        {"role": "tool", "content": "2", "tool_call_id": "1"},
    ],
    "tools": [_TOOL],
    "chat_template_kwargs": {"a": 1},
    "add_generation_prompt": True,
}
OPENAI_FEATURES = [
    {"model": "tiny", "rid": "a", "client_id": 1, "priority": 1.0, "truncate_prompt_tokens": 2},
    _RANDOM | {"n": 2, "stream": True, "stream_options": {"include_usage": True}},
    _RANDOM | {"n": 2, "best_of": 3, "return_token_ids": True, "return_perf_metrics": True},
    _PENALTIES | _DECAY | {"logit_bias": {"5": 2.0}, "bad_words": ["a", [5, 6]]},
    _BEAMS | {"n": 2, "early_stopping": 1, "stop_token_ids": [5], "end_id": 6},
    {"stop": ["a", "bc"], "stop_words": [[5, 6]], "stream": True, "pad_id": 5},
    _CACHING,
    {"lora_config": {"task_id": 1, "config": [[2, 0, 1]], "weights": [[0.5] * 96]}},
    {"prompt_tuning_config": {"embedding_table": [[0.5] * 64]}, "echo": False},
    {"external_draft_tokens_config": _DRAFT | {"logits": [[0.0] * 300] * 3}},
    {"prompt_logprobs": 2, "logprob_token_ids": [5], "embedding_bias": [0.0] * 300},
    {"return_context_logits": True, "return_generation_logits": True, "return_hidden_states": True},
    {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": _SCHEMA}}},
    {"response_format": {"type": "regex", "regex": "[a-c]+"}, "stream": False},
    {"disaggregated_params": {"request_type": "context_only"}, "n": 1, "stream": False},
]
_COMPLETIONS = [{"prompt": "Hello"}, {"prompt": ["a", _IDS], "logprobs": 2, "echo": True}]
_CHATS = [{"messages": _HELLO}, {"messages": _HELLO, "logprobs": True, "top_logprobs": 2}]
_SHORT = {"max_tokens": 4}
_SGLANG_SCORES = {"return_logprob": True, "logprob_start_len": 1, "top_logprobs_num": 2}
_SGLANG_SCORES |= {"token_ids_logprob": [5], "return_text_in_logprobs": True}
_ITEMS = [
    {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
    {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
    {"type": "function_call", "call_id": "1"} | _CALL["function"],
    {"type": "function_call_output", "call_id": "1", "output": "2"},
]
_RESPONSE_TOOLS = [{"type": "function"} | _TOOL["function"], {"type": "web_search"}]
_RESPONSE_TOOLS.append({"type": "namespace", "name": "n", "tools": _RESPONSE_TOOLS[:1]})
_USE = {"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}}
_RESULT = {"type": "tool_result", "tool_use_id": "1", "content": [{"type": "text", "text": "2"}]}
_ANTHROPIC = [
    {"messages": _HELLO, "system": "Be brief.", "stop_sequences": ["a"]} | _RANDOM,
    {"messages": _HELLO, "output_config": {"format": {"type": "json_schema", "schema": _SCHEMA}}},
    {
        "messages": [
            *_HELLO,
            {"role": "assistant", "content": [{"type": "thinking", "thinking": "Hm"}, _USE]},
            {"role": "user", "content": [_RESULT]},
        ],
        "tools": [{"name": "f", "input_schema": _SCHEMA}],
        "tool_choice": {"type": "any"},
        "thinking": {"type": "enabled", "budget_tokens": 9},
    },
]

BODIES = {
    "/v1/completions": [
        *(_SHORT | prompt | options for prompt in _COMPLETIONS for options in OPENAI_FEATURES[:-1]),
        *(
            _SHORT | {"prompt": _IDS, "position_ids": [0, 2, 4]} | each
            for each in OPENAI_FEATURES[-3:]
        ),
    ],
    "/v1/chat/completions": [
        *(_SHORT | chat | options for chat in _CHATS for options in OPENAI_FEATURES),
        *(
            _SHORT | _CONVERSATION | {"tool_choice": choice, "stream": stream}
            for choice in ("auto", "required", _TOOL)
            for stream in (False, True)
        ),
    ],
    "/generate": [
        prompt | {"sampling_params": {"max_new_tokens": 4} | params}
        for prompt in (
            {"text": "Hello", "stream": True, "rid": "a", "return_hidden_states": True},
            {"input_ids": [_IDS, [8, 9]], "logprob_format": "both"} | _SGLANG_SCORES,
            {"text": ["ab", "cd"], "stream": True, "custom_logit_processor": "even"}
            | _SGLANG_SCORES,
            {"input_ids": _IDS} | _NEW_TURN | _CACHING,
            {"text": "Hello", "stream": True} | _NEXT_TURN,
        )
        for params in (
            _RANDOM | {"n": 2, "stop": "a"},
            _PENALTIES | {"logprobs": 1, "prompt_logprobs": 1},
            _BEAMS,
            {"json_schema": json.dumps(_SCHEMA)},
        )
    ],
    "/v1/responses": [
        {"max_output_tokens": 4, "stream": stream} | each
        for stream in (False, True)
        for each in (
            {"input": "Hello", "instructions": "Be brief.", "reasoning": {"effort": "low"}}
            | _RANDOM,
            {"input": _HELLO, "text": {"format": {"type": "json_schema", "schema": _SCHEMA}}},
            {
                "input": _ITEMS,
                "tools": _RESPONSE_TOOLS,
                "tool_choice": {"type": "function", "name": "f"},
            },
        )
    ],
    "/v1/messages": [
        _SHORT | {"stream": stream} | each for stream in (False, True) for each in _ANTHROPIC
    ],
    "/v1/messages/count_tokens": _ANTHROPIC,
    "/v1/embeddings": [
        {"input": "Hello", "dimensions": 8, "normalize": True, "encoding_format": "base64"},
        {"input": _IDS, "cache_salt": "a"},
        {"input": ["a", _IDS], "pooling": "mean", "truncate_prompt_tokens": 2, "priority": 1.0},
    ],
    "/tokenize": [{"prompt": "Hello", "return_token_strs": True}, _CONVERSATION],
    "/detokenize": [{"tokens": _IDS, "model": "tiny"}],
    "/abort_request": [{"rid": "cmpl-1234567890123456", "client_id": 1}],
    "/open_session": [{"capacity_of_str_len": 9}, {"session_id": "a", "timeout": 9.0}],
    "/close_session": [{"session_id": "closed"}],
    "/kv_cache_events": [{"worker": None, "after": {"a": 1}}],
}

_SCORES = {"return_log_probs": True, "top_log_probs": 2, "log_prob_token_ids": [5]}
_TENSORS = {
    "return_generation_logits": True,
    "additional_model_outputs": [{"name": "hidden_states"}],
}
_SO_FAR = {"output_token_ids": [8, 9], "cum_log_prob": -1.5}
_TWO = _RANDOM | {"num_return_sequences": 2}
_CHAT = {
    "messages": [*_HELLO, {"role": "assistant", "tool_calls": [_CALL["function"]]}],
    "tools": [{"name": "f", "parameters": json.dumps(_SCHEMA)}],
    "chat_options": {"chat_template_kwargs": '{"a": 1}'},
}


def _requests(*each, **shared):
    return [pb.Request(max_tokens=4, **shared, **fields) for fields in each]


def _zeros(*shape):
    return {"dtype": "float32", "shape": shape, "data": bytes(4 * math.prod(shape))}


_LORA_ROWS = {"dtype": "int32", "shape": [1, 3], "data": struct.pack("<3i", 2, 0, 1)}

SPLITTABLE_REQUESTS = _requests(
    {},
    {"sampling_config": _TWO, "streaming": True, "output_config": _SCORES},
    {
        "sampling_config": _PENALTIES | _DECAY,
        "logit_bias": {5: 2},
        "bad_words": [{"token_ids": [5]}],
    },
    {"sampling_config": _BEAMS, "output_config": _SCORES, "stop_words": [{"token_ids": [5]}]},
    {"output_config": _TENSORS | {"prompt_top_log_probs": 1}, "position_ids": [0, 2, 4]},
    {"guided_decoding_params": {"regex": "[a-c]+"}},
    _CACHING,
    {"embedding_bias": _zeros(300)},
    {"lora_config": {"task_id": 2, "config": _LORA_ROWS, "weights": _zeros(1, 96)}},
    {"prompt_tuning_config": {"embedding_table": _zeros(2, 64)}},
    input_token_ids=_IDS,
)
_TOKEN_REQUESTS = SPLITTABLE_REQUESTS + _requests(
    {"request_type": pb.REQUEST_TYPE_CONTEXT_ONLY},
    {"external_draft_tokens_config": _DRAFT | {"logits": _zeros(3, 300)}},
    {"resume": [_SO_FAR], "sampling_config": _PENALTIES, "output_config": _TENSORS},
    {"resume": [_SO_FAR], "guided_decoding_params": {"regex": "[)*]+"}},
    {"resume": [_SO_FAR, {"has_ended": True}], "sampling_config": _TWO, "output_config": _SCORES},
    {"resume": [{}, _SO_FAR], "sampling_config": _TWO, "streaming": True},
    input_token_ids=_IDS,
)
_TEXT_REQUESTS = _requests(
    {"prompt": "Hello", "stop": ["a"], "bad": ["b"], "streaming": True},
    {"prompt": "Hello", "stop": [")"], "resume": [_SO_FAR]},
    {"prompt": "Hello", "best_of": 3, "sampling_config": _TWO},
    {"prompt": "Hello", "sampling_config": _TWO} | _NEW_TURN,
    {"prompt": "Hello", "streaming": True} | _NEXT_TURN,
    _CHAT | {"tool_choice": {"name": "f"}},
    _CHAT | {"resume": [_SO_FAR]},
)
_EMBED = pb.EmbedRequest(inputs=[{"input_token_ids": _IDS}] * 2, dimensions=8, cache_salt="a")

MESSAGES = {
    ("oracle", "Generate"): _TOKEN_REQUESTS,
    ("oracle", "Embed"): [_EMBED],
    ("oracle", "Tokenize"): [pb.TokenizeRequest(prompt="Hello")],
    ("tiny_fleet", "Generate"): _TOKEN_REQUESTS + _TEXT_REQUESTS,
    ("tiny_fleet", "Embed"): [_EMBED, pb.EmbedRequest(inputs=[{"prompt": "Hello"}])],
    ("tiny_fleet", "Tokenize"): [pb.TokenizeRequest(prompt="Hello"), pb.TokenizeRequest(**_CHAT)],
}
