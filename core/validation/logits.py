"""What ends the output, and what biases or constrains it."""

import numpy as np

from splitserve.v1.inference_pb2 import Request

from ..config.limits import (
    MAX_BIAS,
    MAX_GRAMMAR_BYTES,
    MAX_STOP_STRINGS,
    MAX_STRING_LENGTH,
    MAX_WORD_TOKENS,
    MAX_WORDS,
    Limits,
)
from ..protocol.checks import check_count, check_range, check_token_ids, refuse_beside
from ..protocol.requests import grammar_kind
from ..utils.errors import invalid
from ..utils.tensors import from_tensor, has_shape


def check_shaping(request: Request, limits: Limits) -> None:
    check_token_ids("end_id", [request.end_id], limits)
    _check_words(request, limits)
    check_strings("stop", request.stop[:], MAX_STOP_STRINGS)
    _check_biases(request, limits)
    _check_grammar(request, limits)
    if (name := request.logits_post_processor_name) and name not in limits.processor_names:
        known = ", ".join(sorted(limits.processor_names)) or "none"
        problem = f"{name[:100]!r} is not installed on every worker. Installed: {known}"
        raise invalid("logits_post_processor_name", problem)


def check_strings(param: str, strings: list[str], most: int) -> None:
    check_count(param, strings, most)
    for text in strings:
        if not 1 <= len(text) <= MAX_STRING_LENGTH:
            lengths = f"1 to {MAX_STRING_LENGTH}"
            raise invalid(param, f"takes strings of {lengths} characters, not {len(text)}")


def _check_words(request: Request, limits: Limits) -> None:
    for param, words in (("stop_words", request.stop_words), ("bad_words", request.bad_words)):
        check_count(param, words, MAX_WORDS)
        for word in words:
            if not 1 <= (length := len(word.token_ids)) <= MAX_WORD_TOKENS:
                lengths = f"1 to {MAX_WORD_TOKENS}"
                raise invalid(param, f"takes entries of {lengths} tokens, not {length}")
            check_token_ids(param, word.token_ids, limits)


def _check_biases(request: Request, limits: Limits) -> None:
    check_token_ids("logit_bias", request.logit_bias.keys(), limits)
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
