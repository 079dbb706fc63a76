"""Checks of a request's tokens: the prompt, any resumed output, the room left, and caching."""

import itertools
import math
from dataclasses import replace

from splitserve.v1.cache_pb2 import TokenRangeRetentionConfig
from splitserve.v1.inference_pb2 import Request

from ..config.limits import MAX_RETENTION_PRIORITY, MAX_RETENTION_RANGES, MAX_STRING_LENGTH, Limits
from ..protocol import requests
from ..protocol.checks import check_count, check_range, check_token_ids, refuse_beside, too_long
from ..protocol.requests import count_virtual_tokens, has_media, max_tokens_of, room_for_output
from ..utils.errors import invalid

_CONFIG = "kv_cache_retention_config"
_RANGES = f"{_CONFIG}.token_range_retention_configs"


def check_lengths(request: Request, limits: Limits) -> None:
    _check_prompt(request, limits)
    _check_positions(request, limits)
    room = room_for_output(request, limits)
    max_tokens = max_tokens_of(request, limits)
    check_range("max_tokens", max_tokens, 0)
    if max_tokens > room:
        problem = f"is {max_tokens}, and the limit is {room}"
        remark = f", and the prompt has {limits.max_seq_len - room}"
        raise too_long("max_tokens", problem, limits.max_seq_len, remark)
    if (min_tokens := request.sampling_config.min_tokens) > max_tokens:
        raise invalid("min_tokens", f"is {min_tokens}, but max_tokens is {max_tokens}")


def _check_prompt(request: Request, limits: Limits) -> None:
    length = len(request.input_token_ids)
    longest = min(limits.max_prompt_len, limits.max_seq_len - 1)
    if length == 0:
        raise invalid("input_token_ids", "is empty: a prompt needs at least 1 token")
    if length > longest:
        problem = f"has {length} tokens, and the limit is {longest}"
        if longest == limits.max_seq_len - 1:
            raise too_long("input_token_ids", problem, limits.max_seq_len, ", output included")
        why = "a worker's KV pool, or its max_num_tokens without chunked prefill, holds no more"
        raise too_long("input_token_ids", problem, longest, f" of prompt here: {why}")
    check_token_ids("pad_id", [request.pad_id], limits)
    # `check_media` sees to it that no placeholder is out of place.
    has_placeholders = has_media(request) and bool(limits.media and limits.media.decoder_start_ids)
    if num_virtual := count_virtual_tokens(request) or has_placeholders:
        limits = replace(limits, vocab_size=limits.vocab_size + num_virtual)
    check_token_ids("input_token_ids", request.input_token_ids, limits)


def _check_positions(request: Request, limits: Limits) -> None:
    if positions := request.position_ids[:]:
        if len(positions) != (length := len(request.input_token_ids)):
            problem = f"has {len(positions)} entries, but the prompt has {length} tokens"
            raise invalid("position_ids", problem)
        for position in (min(positions), max(positions)):
            check_range("position_ids", position, 0, limits.max_seq_len - 2)


def check_resume(request: Request, limits: Limits) -> None:
    if not request.resume:
        return
    refuse_beside(
        "resume",
        request_type=requests.phases_of(request) != "mixed",
        beam_width=requests.beam_widths(request.sampling_config),
        best_of=request.best_of > requests.num_returned(request),
        include_input_in_output=request.output_config.include_input_in_output,
        return_all_generated_tokens=request.return_all_generated_tokens,
    )
    if (count := len(request.resume)) != (num_sequences := requests.num_returned(request)):
        raise invalid("resume", f"has {count} entries, but there are {num_sequences} sequences")
    if all(sequence.has_ended for sequence in request.resume):
        raise invalid("resume", "leaves nothing to generate: every sequence has ended")
    max_tokens = requests.max_tokens_of(request, limits)
    for sequence in request.resume:
        if (length := len(sequence.output_token_ids)) > max_tokens:
            raise invalid("resume", f"has {length} tokens, but max_tokens is {max_tokens}")
        check_token_ids("resume", sequence.output_token_ids, limits)
        if math.isnan(sequence.cum_log_prob):
            raise invalid("resume", "has a cum_log_prob that is not a number")


def check_caching(request: Request) -> None:
    if (length := len(request.cache_salt)) > MAX_STRING_LENGTH:  # a secret, so it is not quoted
        problem = f"has {length} characters, and the limit is {MAX_STRING_LENGTH}"
        raise invalid("cache_salt", problem)
    if not request.HasField(_CONFIG):
        return
    config = request.kv_cache_retention_config
    priority = config.decode_retention_priority
    check_range(f"{_CONFIG}.decode_retention_priority", priority, 0, MAX_RETENTION_PRIORITY)
    ranges = config.token_range_retention_configs
    check_count(_RANGES, ranges, MAX_RETENTION_RANGES)
    for index, each in enumerate(ranges):
        _check_token_range(f"{_RANGES}[{index}]", each)
    for first, second in itertools.pairwise(sorted(ranges, key=lambda each: each.token_start)):
        if not first.HasField("token_end") or first.token_end > second.token_start:
            raise invalid(_RANGES, f"must not overlap, as {_show(first)} and {_show(second)} do")


def _check_token_range(param: str, each: TokenRangeRetentionConfig) -> None:
    """A range may reach past the prompt, so that one config serves prompts of any length."""
    check_range(f"{param}.token_start", each.token_start, 0)
    if each.HasField("token_end") and each.token_end <= each.token_start:
        problem = f"must be above token_start ({each.token_start}), not {each.token_end}"
        raise invalid(f"{param}.token_end", problem)
    check_range(f"{param}.priority", each.priority, 0, MAX_RETENTION_PRIORITY)


def _show(each: TokenRangeRetentionConfig) -> str:
    return f"{each.token_start} to {each.token_end if each.HasField('token_end') else 'the end'}"
