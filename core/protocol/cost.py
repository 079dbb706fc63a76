"""Upper bounds on the memory of a request list and of its reply, known before any work."""

from collections import Counter
from collections.abc import Sequence, Sized
from typing import NamedTuple

from google.protobuf.message import Message

from splitserve.v1.inference_pb2 import Request

from ..config.limits import (
    MAX_LIST_BYTES,
    MAX_REPLY_BYTES,
    MIN_BACKLOG_BYTES,
    SMALL_REPLY_BYTES,
    Limits,
)
from ..utils.errors import invalid
from . import requests as read

_FLOAT_BYTES = _TOKEN_BYTES = 4
_LOG_PROB_BYTES = 16  # with its token and rank, in memory. Its JSON is made lazily
_PART_BYTES = 64  # about what an entry of a map, or a string or message in a list, takes in memory
_STREAM_STEPS = 2  # that an unread stream holds besides its backlog
_WRITING_BYTES = 2 << 20  # for the copies of the result that it is writing

_PROMPT_FIELDS = (
    "prompt_top_log_probs",
    "return_context_logits",
    "context_hidden_states",
    "return_encoder_output",
    "pooling",
    "include_input_in_output",
)
_STEP_FIELDS = ("return_generation_logits", "additional_model_outputs")


class ReplyCost(NamedTuple):
    """The memory that the reply to a request, or to a list of them, may take."""

    reserved_bytes: int
    """Reserved at admission, for tensors and prompt outputs. Log-probs count as they come."""
    prompt_bytes: list[int]
    """For each request, the part of that which is freed once its prompt outputs are read."""
    token_bytes: list[int]
    """For each request, what an output token adds to a buffered reply, or else 0."""
    growth_bytes: int
    """The most that all output tokens together can add."""
    is_small: bool
    """Whether it is small, or streams one sequence with nothing larger than its log-probs."""
    is_buffered: bool
    """Whether its results accumulate until the request ends."""


def estimate_cost(
    requests: Sequence[Request], limits: Limits, is_buffered: bool = False
) -> ReplyCost:
    """Raises if it is over the limit. `is_buffered` is for a caller that accumulates a stream."""
    total, prompt_bytes, step_bytes, token_bytes = Counter[str](), [], [], []
    for request in requests:
        sizes = _bytes_by_field(request, limits)
        total.update(sizes)
        prompt_bytes.append(sum(sizes.get(name, 0) for name in _PROMPT_FIELDS))
        step_bytes.append(sum(sizes.get(name, 0) for name in _STEP_FIELDS))
        rest_bytes = sum(sizes.values()) - prompt_bytes[-1] - step_bytes[-1]
        token_bytes.append(rest_bytes and rest_bytes // _num_outputs(request, limits))
    if not (size_bytes := total.total()):
        return ReplyCost(0, prompt_bytes, token_bytes, 0, is_small=True, is_buffered=False)
    if size_bytes > MAX_REPLY_BYTES:
        name = total.most_common()[0][0]
        has_limit = all(request.HasField("max_tokens") for request in requests)
        raise invalid(
            "additional_model_outputs" if name == "context_hidden_states" else name,
            f"would return up to {-(-size_bytes >> 20)} MiB, and the limit is "
            f"{MAX_REPLY_BYTES >> 20}. Ask for fewer tokens or sequences"
            + ("" if has_limit else ": with no max_tokens, it counts as filling the context"),
        )
    is_buffered = is_buffered or any(map(_is_buffered, requests))
    reserved_bytes = sum(prompt_bytes)
    for request, size in zip(requests, step_bytes, strict=True):
        reserved_bytes += size if is_buffered else _unread_bytes(size, request, limits)
    is_one_stream = not is_buffered and len(requests) == 1 and read.num_running(requests[0]) == 1
    is_small = (reserved_bytes if is_one_stream else size_bytes) <= SMALL_REPLY_BYTES
    if not is_buffered:
        token_bytes = [0] * len(requests)
    growth_bytes = size_bytes - reserved_bytes if is_buffered else 0
    return ReplyCost(reserved_bytes, prompt_bytes, token_bytes, growth_bytes, is_small, is_buffered)


def merge_shared_fields(requests: Sequence[Request], shared: Request, param: str) -> None:
    """Copy a list's shared fields into its requests, unless the copies would be too large."""
    if len(requests) > 1:
        check_list_size(param, len(requests), len(requests) * size_in_memory(shared))
    for request in requests:
        request.MergeFrom(shared)


def check_list_size(param: str, count: int, size_bytes: int) -> None:
    if size_bytes > MAX_LIST_BYTES:
        problem = f"has {count} entries, too many to give each these settings"
        raise invalid(param, f"{problem}: the limit is {MAX_LIST_BYTES >> 20} MiB in all")


def size_in_memory(request: Request) -> int:
    """An estimate. A short list entry takes many times its wire size in memory."""
    unvisited, size_bytes = list[Message]([request]), request.ByteSize()
    while unvisited:
        for field, value in unvisited.pop().ListFields():
            if isinstance(value, Message):
                unvisited.append(value)
            elif isinstance(value, Sized) and not isinstance(value, str | bytes):
                is_part = field.type in (field.TYPE_MESSAGE, field.TYPE_STRING)
                size_bytes += len(value) * (_PART_BYTES if is_part else _TOKEN_BYTES)
    return size_bytes


def has_large_results(request: Request) -> bool:
    """Whether a single result of this request may be large."""
    config = request.output_config
    return (
        read.reads_prompt(config)
        or _returns_encoder_output(request)
        or config.return_generation_logits
        or bool(config.additional_model_outputs)
        or (read.wants_details(config) and bool(read.beam_widths(request.sampling_config)))
    )


def _unread_bytes(size_bytes: int, request: Request, limits: Limits) -> int:
    """Roughly the least that an unread stream holds, if it has `size_bytes` of tensors in all."""
    step_bytes = size_bytes // max(1, read.max_tokens_of(request, limits))
    return min(size_bytes, MIN_BACKLOG_BYTES + _WRITING_BYTES + _STREAM_STEPS * step_bytes)


def _num_outputs(request: Request, limits: Limits) -> int:
    return read.max_tokens_of(request, limits) * read.num_running(request)


def _is_buffered(request: Request) -> bool:
    return (
        not request.streaming
        or request.return_all_generated_tokens
        or bool(read.beam_widths(request.sampling_config))
    )


def _returns_encoder_output(request: Request) -> bool:
    return request.output_config.return_encoder_output or read.is_encoder_only(request)


def _bytes_by_field(request: Request, limits: Limits) -> dict[str, int]:
    """Over HTTP, each sequence may repeat the prompt, its log-probs and its hidden states."""
    config, length, sizes = request.output_config, len(request.input_token_ids), {}
    num_outputs = _num_outputs(request, limits)
    num_copies = request.best_of or read.num_returned(request)
    line_bytes, state_bytes = _FLOAT_BYTES * limits.vocab_size, _FLOAT_BYTES * limits.hidden_size
    num_named = len(config.log_prob_token_ids)
    if read.wants_details(config):
        is_top = config.HasField("top_log_probs") and config.top_log_probs >= num_named
        size = num_outputs * (1 + config.top_log_probs + num_named) * _LOG_PROB_BYTES
        sizes["top_log_probs" if is_top else "log_prob_token_ids"] = size
    elif config.return_log_probs or request.best_of > read.num_returned(request):
        name = "return_log_probs" if config.return_log_probs else "best_of"
        sizes[name] = num_outputs * (_TOKEN_BYTES + _FLOAT_BYTES)
    if request.return_all_generated_tokens and request.streaming:  # kept, and copied for each event
        sizes["return_all_generated_tokens"] = sum(sizes.values()) + num_outputs * _TOKEN_BYTES
    if config.return_generation_logits:
        sizes["return_generation_logits"] = num_outputs * line_bytes
    if config.additional_model_outputs:
        sizes["additional_model_outputs"] = num_outputs * state_bytes
    if config.include_input_in_output:
        sizes["include_input_in_output"] = num_copies * length * _TOKEN_BYTES
    if config.HasField("prompt_top_log_probs"):
        num_scored = num_copies * (length - (config.prompt_log_probs_start or 1))
        size = num_scored * (1 + config.prompt_top_log_probs + num_named) * _LOG_PROB_BYTES
        sizes["prompt_top_log_probs"] = size
    if config.return_context_logits:
        sizes["return_context_logits"] = length * line_bytes
    if read.wants_context_hidden_states(config):
        sizes["context_hidden_states"] = num_copies * length * state_bytes
    if config.HasField("pooling"):
        sizes["pooling"] = state_bytes
    if _returns_encoder_output(request):
        num_rows = sum(request.multimodal_input.multimodal_lengths)
        sizes["return_encoder_output"] = num_rows * _FLOAT_BYTES * limits.encoder_width
    return sizes
