"""Checks of `cache_salt` and `kv_cache_retention_config`."""

import itertools

from splitserve.v1.cache_pb2 import TokenRangeRetentionConfig
from splitserve.v1.inference_pb2 import Request

from ..config.limits import MAX_RETENTION_PRIORITY, MAX_RETENTION_RANGES, MAX_STRING_LENGTH
from ..protocol.checks import check_count, check_range
from ..utils.errors import invalid

_CONFIG = "kv_cache_retention_config"
_RANGES = f"{_CONFIG}.token_range_retention_configs"


def check_caching(request: Request) -> None:
    if (length := len(request.cache_salt)) > MAX_STRING_LENGTH:  # a secret, so it is not quoted
        problem = f"has {length} characters, and the limit is {MAX_STRING_LENGTH}"
        raise invalid("cache_salt", problem)
    if not request.HasField(_CONFIG):
        return
    config = request.kv_cache_retention_config
    _check_priority(f"{_CONFIG}.decode_retention_priority", config.decode_retention_priority)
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
    _check_priority(f"{param}.priority", each.priority)


def _check_priority(param: str, priority: int) -> None:
    check_range(param, priority, 0, MAX_RETENTION_PRIORITY)


def _show(each: TokenRangeRetentionConfig) -> str:
    return f"{each.token_start} to {each.token_end if each.HasField('token_end') else 'the end'}"
