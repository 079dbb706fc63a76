"""Whether `context_phase_params` fit the request that they came with."""

import math

from splitserve.v1.inference_pb2 import ContextPhaseParams, Request

from ..config.engine import MAX_DRAFT_TOKENS
from ..config.limits import Limits
from ..protocol import requests
from ..protocol.checks import check_count, check_token_ids
from ..protocol.requests import PARAMS
from ..utils.errors import invalid
from ..utils.messages import fields_of
from ..utils.network import split_address
from ..utils.tensors import has_shape

_MAX_STATE_BYTES = 1 << 20
_ASK_BOTH = "send the same request in both phases"


def check_hand_off(request: Request, limits: Limits) -> None:
    if request.HasField(PARAMS) and requests.phases_of(request) in ("mixed", "encoder"):
        raise invalid(PARAMS, "belongs only in a generation-only request")
    if requests.is_generation_first(request):
        _check_early_params(request)
    elif request.context_phase_params.disagg_info_endpoint:
        raise invalid(f"{PARAMS}.disagg_id", "is required with disagg_info_endpoint")
    elif requests.is_context_only(request) and request.HasField(PARAMS):
        raise invalid(PARAMS, "belongs only in a generation-only request, unless it has disagg_id")
    if not requests.is_generation_only(request):
        return
    if not request.HasField(PARAMS):
        raise invalid(PARAMS, "is required in a generation-only request")
    if request.HasField("max_tokens") and request.max_tokens == 0:
        raise invalid("max_tokens", "must be at least 1 in a generation-only request")
    if not requests.is_generation_first(request):
        check_first_tokens(request, request.context_phase_params, limits)
    elif not request.context_phase_params.opaque_state:
        return
    params = request.context_phase_params
    if len(params.opaque_state) > _MAX_STATE_BYTES:
        raise invalid(f"{PARAMS}.opaque_state", f"is over the limit of {_MAX_STATE_BYTES} bytes")
    if not requests.is_for_prompt(request):
        raise invalid(PARAMS, "was made for another prompt, salt, adapter or media")
    if params.HasField("ctx_dp_rank"):
        dp_rank = requests.transceiver_state(params).cache_state.attention_dp_rank
        if params.ctx_dp_rank != dp_rank:
            problem = f"is {params.ctx_dp_rank}, but the context phase ran on rank {dp_rank}"
            raise invalid(f"{PARAMS}.ctx_dp_rank", problem)


def _check_early_params(request: Request) -> None:
    params, allowed = request.context_phase_params, ["disagg_id", "disagg_info_endpoint"]
    allowed += ["opaque_state"] * requests.is_generation_only(request)  # a router adds it
    for name in fields_of(params).keys() - allowed:
        raise invalid(f"{PARAMS}.{name}", "cannot be used with disagg_id")
    if params.disagg_info_endpoint or requests.is_generation_only(request):
        try:
            split_address(params.disagg_info_endpoint)
        except ValueError:
            problem = "must be the context server's HOST:PORT"
            raise invalid(f"{PARAMS}.disagg_info_endpoint", problem) from None


def check_first_tokens(request: Request, params: ContextPhaseParams, limits: Limits) -> None:
    config = request.output_config
    count, widths = len(params.first_gen_tokens), requests.beam_widths(request.sampling_config)
    minimum, maximum = (1, 2 * widths[0]) if widths else (requests.num_running(request),) * 2
    if not minimum <= count <= maximum:
        problem = f"must have one token for each sequence, not {count}: {_ASK_BOTH}"
        raise invalid(f"{PARAMS}.first_gen_tokens", problem)
    check_token_ids(f"{PARAMS}.first_gen_tokens", params.first_gen_tokens, limits)
    check_count(f"{PARAMS}.draft_tokens", params.draft_tokens, MAX_DRAFT_TOKENS)
    check_token_ids(f"{PARAMS}.draft_tokens", params.draft_tokens, limits)

    ranks_by_log_prob = request.best_of > requests.num_returned(request)
    for name, is_needed in (
        ("first_gen_log_probs", requests.wants_log_probs(config) or ranks_by_log_prob),
        ("first_gen_log_prob_details", requests.wants_details(config)),
        ("first_gen_scores", bool(widths)),
    ):
        if (length := len(getattr(params, name))) > count:
            raise invalid(f"{PARAMS}.{name}", f"must have at most {count} entries")
        if is_needed and length < count:
            raise invalid(f"{PARAMS}.{name}", f"must have an entry for each token: {_ASK_BOTH}")
    if not all(map(math.isfinite, params.first_gen_scores)):
        raise invalid(f"{PARAMS}.first_gen_scores", "must be finite")
    if requests.wants_details(config) and any(
        len(details.top_token_ids) != config.top_log_probs
        or len(details.top_log_probs) != config.top_log_probs
        or len(details.named_log_probs) != len(config.log_prob_token_ids)
        or not all(0 <= token_id < limits.vocab_size for token_id in details.top_token_ids)
        for details in params.first_gen_log_prob_details
    ):
        raise invalid(f"{PARAMS}.first_gen_log_prob_details", f"do not fit: {_ASK_BOTH}")
    for name, is_needed, size in (
        ("first_gen_logits", config.return_generation_logits, limits.vocab_size),
        ("first_gen_hidden_state", config.additional_model_outputs, limits.hidden_size),
    ):
        if is_needed and not has_shape(getattr(params, name), size):
            raise invalid(f"{PARAMS}.{name}", f"must be {size} float32 values: {_ASK_BOTH}")
