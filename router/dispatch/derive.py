"""The requests that workers are sent, each a pure function of the prepared request.

A prepared `Request` is frozen: nothing writes to it, or to any request returned from here.
"""

from collections.abc import Sequence
from copy import deepcopy

from splitserve.v1.inference_pb2 import (
    REQUEST_TYPE_CONTEXT_ONLY,
    REQUEST_TYPE_ENCODER_ONLY,
    REQUEST_TYPE_GENERATION_ONLY,
    ContextPhaseParams,
    Request,
    SequenceSoFar,
)
from splitserve.v1.media_pb2 import MultimodalInput

from ...core.protocol import requests
from ...core.utils.messages import fields_of


def samples_extra(request: Request) -> bool:
    """Whether `best_of` asks for more sequences than are returned."""
    is_more = request.best_of > requests.num_returned(request)
    return is_more and not requests.is_encoder_only(request)


def worker_request(prepared: Request) -> Request:
    """The base of the others: without media or router fields, and with what the router needs."""
    request = requests.for_worker(prepared)
    request.output_config.return_perf_metrics = True  # they mark a sequence's first and last result
    if prepared.max_tokens == 0 and not requests.is_encoder_only(prepared):
        request.request_type = REQUEST_TYPE_CONTEXT_ONLY  # it needs no generation server
    if samples_extra(prepared):
        request.sampling_config.num_return_sequences = prepared.best_of
        request.output_config.return_log_probs = True
    return request


def context_request(request: Request, params: ContextPhaseParams | None = None) -> Request:
    """Its context phase. Only generation-first dispatch has `params` this early."""
    derived = deepcopy(request)
    derived.request_type = REQUEST_TYPE_CONTEXT_ONLY
    if params is not None:
        derived.context_phase_params.CopyFrom(params)
    return derived


def generation_request(request: Request, params: ContextPhaseParams) -> Request:
    """Its generation phase, which pulls the KV blocks that `params` name."""
    derived = deepcopy(request)
    derived.request_type = REQUEST_TYPE_GENERATION_ONLY
    derived.context_phase_params.CopyFrom(params)
    return derived


def resume_request(request: Request, so_far: Sequence[SequenceSoFar]) -> Request:
    """What continues it after an interruption, from the output so far.

    With no output, it starts again. Only a generation-only request then keeps its params.
    """
    has_output = any(each.output_token_ids for each in so_far)
    if not has_output and (
        requests.is_generation_only(request) or not request.HasField(requests.PARAMS)
    ):
        return request
    derived = deepcopy(request)
    derived.ClearField(requests.PARAMS)
    if has_output:
        for name in ("request_type", "resume", "return_all_generated_tokens"):
            derived.ClearField(name)
        derived.output_config.ClearField("include_input_in_output")  # the router does both
        derived.resume.extend(so_far)
    return derived


def encoder_request(request: Request, index: int) -> Request:
    """For one media item: its span, and the next token, which an encoder-decoder's prompt needs."""
    whole, own = request.multimodal_input, slice(index, index + 1)
    start, length = whole.multimodal_positions[index], whole.multimodal_lengths[index]
    return Request(
        request_type=REQUEST_TYPE_ENCODER_ONLY,
        input_token_ids=request.input_token_ids[start : start + length + 1],
        max_tokens=1,
        priority=request.priority,
        **fields_of(request, ("cache_salt", "tenant")),
        multimodal_input=MultimodalInput(
            multimodal_hashes=whole.multimodal_hashes[own],
            multimodal_positions=[0],
            multimodal_lengths=[length],
            grids=whole.grids[own],
        ),
    )
