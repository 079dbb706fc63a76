"""`SamplingConfig`: how tokens are drawn, and how many sequences there are."""

import math

from splitserve.v1.inference_pb2 import Request, SamplingConfig

from ..config.limits import MAX_BIAS, MAX_NGRAM_SIZE, MAX_SEQUENCES, MAX_WORDS, Limits
from ..protocol.checks import check_count, check_range, check_token_ids, refuse_beside
from ..protocol.requests import beam_widths, num_returned
from ..utils.errors import invalid

_RANGES = {
    "top_p": (0, 1),
    "top_p_min": (0, 1),
    "min_p": (0, 1),
    "min_tokens": (0, math.inf),
    "presence_penalty": (-MAX_BIAS, MAX_BIAS),
    "frequency_penalty": (-MAX_BIAS, MAX_BIAS),
    "prompt_ignore_length": (0, math.inf),
    "no_repeat_ngram_size": (0, MAX_NGRAM_SIZE),
    "num_return_sequences": (1, MAX_SEQUENCES),
    "beam_width": (1, math.inf),
    "beam_search_diversity_rate": (0, MAX_BIAS),
    "length_penalty": (-10, 10),
    "early_stopping": (0, 2),
}
_ABOVE_ZERO_UP_TO = {"top_p_decay": 1, "repetition_penalty": 100}
_MAX_WIDTHS = 1024


def check_sampling(config: SamplingConfig) -> None:
    if not 0 <= config.temperature < math.inf:
        raise invalid("temperature", f"must be finite and at least 0, not {config.temperature:g}")
    if config.top_k < 0:
        raise invalid("top_k", f"must be at least 0 (which keeps all tokens), not {config.top_k}")
    for field, value in config.ListFields():
        if field.name in _RANGES:
            check_range(field.name, value, *_RANGES[field.name])
        elif (most := _ABOVE_ZERO_UP_TO.get(field.name)) and not 0 < value <= most:
            raise invalid(field.name, f"must be above 0 and at most {most}, not {value:g}")


def check_sequences(request: Request, limits: Limits) -> None:
    config = request.sampling_config
    check_count("top_p_reset_ids", config.top_p_reset_ids, MAX_WORDS)
    check_token_ids("top_p_reset_ids", config.top_p_reset_ids, limits)
    check_count("beam_width_array", config.beam_width_array, _MAX_WIDTHS)
    check_range("beam_width_array", min(config.beam_width_array, default=1), 1)
    if widths := beam_widths(config):
        _check_beam_search(request, widths, limits)
    elif request.HasField("best_of"):
        check_range("best_of", request.best_of, num_returned(request), MAX_SEQUENCES)
        if request.streaming and request.best_of > num_returned(request):
            raise invalid("best_of", "cannot be streamed: the best are known only at the end")


def _check_beam_search(request: Request, widths: list[int], limits: Limits) -> None:
    config, widest = request.sampling_config, max(widths)
    if widest > limits.max_beam_width:
        param = "beam_width_array" if config.beam_width_array else "beam_width"
        limit = f"{limits.max_beam_width} (the max_beam_width setting)"
        raise invalid(param, f"asks for {widest} beams, and the limit is {limit}")
    if config.HasField("beam_width") and config.beam_width != widest:
        raise invalid("beam_width", f"must be the largest of beam_width_array, {widest}, or unset")
    if num_returned(request) > widest:
        problem = f"is {num_returned(request)}, but there are only {widest} beams"
        raise invalid("num_return_sequences", problem)
    if request.HasField("max_tokens"):
        check_range("max_tokens", request.max_tokens, 1)
    refuse_beside(
        "beam search, which draws nothing at random",
        temperature=config.temperature not in (0, 1),
        top_k=config.top_k,
        top_p=config.top_p not in (0, 1),
        top_p_decay=config.top_p_decay not in (0, 1),
        min_p=config.min_p,
        best_of=request.best_of,
    )
    refuse_beside("beam search. Give the stop words as tokens", stop=request.stop)
