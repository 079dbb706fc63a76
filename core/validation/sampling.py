"""Checks of what is generated: sampling, beams, stops, biases, grammars, drafts and outputs."""

import math

import numpy as np

from splitserve.v1.inference_pb2 import Pooling, Request, SamplingConfig

from ..config.engine import MAX_DRAFT_TOKENS
from ..config.limits import (
    MAX_BIAS,
    MAX_GRAMMAR_BYTES,
    MAX_NAMED_TOKENS,
    MAX_NGRAM_SIZE,
    MAX_SEQUENCES,
    MAX_STOP_STRINGS,
    MAX_TOP_LOG_PROBS,
    MAX_WORD_TOKENS,
    MAX_WORDS,
    Limits,
)
from ..protocol.checks import (
    check_count,
    check_range,
    check_size,
    check_strings,
    check_tensor,
    check_token_ids,
    refuse_beside,
)
from ..protocol.cost import estimate_cost
from ..protocol.requests import HIDDEN_STATES, beam_widths, grammar_kind, num_returned
from ..utils.errors import invalid
from ..utils.tensors import from_tensor, has_shape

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
_DRAFT = "external_draft_tokens_config"


def check_sampling(config: SamplingConfig) -> None:
    if not 0 <= config.temperature < math.inf:
        raise invalid("temperature", f"must be finite and at least 0, not {config.temperature:g}")
    if config.top_k < 0:
        raise invalid("top_k", f"must be at least 0 (which keeps all tokens), not {config.top_k}")
    for field, value in config.ListFields():
        if field.name in _RANGES:
            check_range(field.name, value, *_RANGES[field.name])
        elif (maximum := _ABOVE_ZERO_UP_TO.get(field.name)) and not 0 < value <= maximum:
            raise invalid(field.name, f"must be above 0 and at most {maximum}, not {value:g}")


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


def check_logits_params(request: Request, limits: Limits) -> None:
    check_token_ids("end_id", [request.end_id], limits)
    _check_words(request, limits)
    check_strings("stop", request.stop[:], MAX_STOP_STRINGS)
    _check_biases(request, limits)
    _check_grammar(request, limits)
    if (name := request.logits_post_processor_name) and name not in limits.processor_names:
        known = ", ".join(sorted(limits.processor_names)) or "none"
        problem = f"{name[:100]!r} is not installed on every worker. Installed: {known}"
        raise invalid("logits_post_processor_name", problem)


def _check_words(request: Request, limits: Limits) -> None:
    for param, words in (("stop_words", request.stop_words), ("bad_words", request.bad_words)):
        check_count(param, words, MAX_WORDS)
        for word in words:
            if not 1 <= (length := len(word.token_ids)) <= MAX_WORD_TOKENS:
                lengths = f"1 to {MAX_WORD_TOKENS}"
                raise invalid(param, f"takes entries of {lengths} tokens, not {length}")
            check_token_ids(param, word.token_ids, limits)


def _check_biases(request: Request, limits: Limits) -> None:
    check_token_ids("logit_bias", list(request.logit_bias), limits)
    for bias in request.logit_bias.values():
        check_range("logit_bias", bias, -MAX_BIAS, MAX_BIAS)
    if request.HasField("embedding_bias"):
        if not has_shape(request.embedding_bias, limits.vocab_size):
            raise invalid("embedding_bias", f"must be {limits.vocab_size} float32 values")
        if not (from_tensor(request.embedding_bias) < np.inf).all():
            raise invalid("embedding_bias", "cannot have NaN or +inf")


def _check_grammar(request: Request, limits: Limits) -> None:
    params = request.guided_decoding_params
    if (kind := grammar_kind(request)) is None:
        return
    if params.ByteSize() > MAX_GRAMMAR_BYTES:
        raise invalid(kind, f"is over the limit of {MAX_GRAMMAR_BYTES >> 10} KiB")
    if not limits.eos_token_ids:
        raise invalid(kind, "cannot be used, because the model has no end token")
    refuse_beside(
        "a grammar, which ends with the model's own end token",
        ignore_eos=request.ignore_eos,
        end_id=request.HasField("end_id") and {request.end_id} != limits.eos_token_ids,
    )


def check_drafts(request: Request, limits: Limits) -> None:
    if not request.HasField(_DRAFT):
        return
    config = request.external_draft_tokens_config
    if beam_widths(request.sampling_config):
        raise invalid(_DRAFT, "cannot be used with beam search")
    if not config.tokens:
        raise invalid(f"{_DRAFT}.tokens", "is empty")
    check_count(f"{_DRAFT}.tokens", config.tokens, MAX_DRAFT_TOKENS)
    check_token_ids(f"{_DRAFT}.tokens", config.tokens, limits)
    if config.HasField("acceptance_threshold") and not 0 < config.acceptance_threshold <= 1:
        problem = f"must be above 0 and at most 1, not {config.acceptance_threshold:g}"
        raise invalid(f"{_DRAFT}.acceptance_threshold", problem)
    if config.HasField("logits"):
        check_size(f"{_DRAFT}.logits", config.logits)
        check_tensor(f"{_DRAFT}.logits", config.logits, len(config.tokens), limits.vocab_size)
        logits = from_tensor(config.logits)
        own = logits[range(len(logits)), config.tokens[:]]
        if not ((logits < np.inf).all() and np.isfinite(own).all()):
            problem = "cannot have NaN or +inf, or rule out their own token"
            raise invalid(f"{_DRAFT}.logits", problem)


def _refuse_logits(request: Request) -> None:
    config, why = request.output_config, "the model has no LM head, and only makes embeddings"
    if request.max_tokens or not request.HasField("max_tokens"):
        raise invalid("max_tokens", f"must be 0, since {why}")
    for param, is_wanted in (
        ("prompt_top_log_probs", config.HasField("prompt_top_log_probs")),
        ("return_context_logits", config.return_context_logits),
    ):
        if is_wanted:
            raise invalid(param, f"cannot be used, since {why}")


def check_outputs(request: Request, limits: Limits) -> None:
    config = request.output_config
    if limits.lacks_head:
        _refuse_logits(request)
    maximum = min(MAX_TOP_LOG_PROBS, limits.vocab_size)
    check_range("top_log_probs", config.top_log_probs, 0, maximum)
    check_range("prompt_top_log_probs", config.prompt_top_log_probs, 0, maximum)
    if config.HasField("prompt_log_probs_start"):
        if not config.HasField("prompt_top_log_probs"):
            raise invalid("prompt_log_probs_start", "needs prompt_top_log_probs, which may be 0")
        length = len(request.input_token_ids)
        check_range("prompt_log_probs_start", config.prompt_log_probs_start, 1, length)
    check_count("log_prob_token_ids", config.log_prob_token_ids, MAX_NAMED_TOKENS)
    check_token_ids("log_prob_token_ids", config.log_prob_token_ids, limits)
    if config.pooling not in Pooling.values():
        raise invalid("pooling", f"must be one of {', '.join(Pooling.keys())}")
    for output in config.additional_model_outputs:
        if output.name != HIDDEN_STATES:
            problem = f"has {output.name[:100]!r}, but the only one is {HIDDEN_STATES!r}"
            raise invalid("additional_model_outputs", problem)
    if request.return_all_generated_tokens and request.streaming:
        refuse_beside(
            "return_all_generated_tokens, which would send them again at every token",
            return_generation_logits=config.return_generation_logits,
            additional_model_outputs=config.additional_model_outputs,
        )
    estimate_cost([request], limits)
