"""The steps that a router and a worker both take before a request may run."""

from splitserve.v1.inference_pb2 import Request, RequestType

from ..adapters.embeddings import place_virtual_tokens
from ..config.limits import MAX_STRING_LENGTH, Limits
from ..protocol import requests
from ..protocol.checks import check_range, check_size, refuse_unknown_fields
from ..tenancy.tenants import MAX_WEIGHT, MIN_WEIGHT
from ..utils.errors import invalid
from .hand_off import check_hand_off
from .media import check_media
from .prompt import check_caching, check_lengths, check_resume
from .sampling import (
    check_drafts,
    check_logits_params,
    check_outputs,
    check_sampling,
    check_sequences,
)

LARGEST_PRIORITY = 1e9


def preprocess_request(request: Request, limits: Limits) -> None:
    """Complete and validate a request in place, or raise a `RequestError`.

    Its prompt must be tokens by now, with padding dropped and media placed. A second call changes
    nothing, so a worker can repeat it on what a router sends.
    """
    place_virtual_tokens(request, limits)
    if request.fit_max_tokens and request.max_tokens > 1:
        room = requests.room_for_output(request, limits)
        request.max_tokens = max(1, min(request.max_tokens, room))
    validate_request(request, limits)
    requests.fill_defaults(request, limits)


def validate_request(request: Request, limits: Limits) -> None:
    """Raise a `RequestError` unless this request can run. Its prompt must be tokens by now."""
    refuse_unknown_fields(request, "request")
    if request.request_type not in RequestType.values():
        raise invalid("request_type", f"must be one of {', '.join(RequestType.keys())}")
    check_lengths(request, limits)
    check_media(request, limits)
    check_drafts(request, limits)
    check_size("request", request)  # it shares a message with others, to a worker
    check_sampling(request.sampling_config)
    check_sequences(request, limits)
    check_logits_params(request, limits)
    check_outputs(request, limits)
    check_caching(request)
    check_resume(request, limits)
    check_hand_off(request, limits)
    check_range("priority", request.priority, -LARGEST_PRIORITY, LARGEST_PRIORITY)
    if request.HasField("tenant"):
        check_range("tenant.weight", request.tenant.weight, MIN_WEIGHT, MAX_WEIGHT)
    if request.HasField("allotted_time_ms"):
        check_range("allotted_time_ms", request.allotted_time_ms, 1)
    if len(request.label) > MAX_STRING_LENGTH:
        raise invalid("label", f"is over the limit of {MAX_STRING_LENGTH} characters")
