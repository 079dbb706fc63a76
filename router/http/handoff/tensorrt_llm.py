"""`disaggregated_params`: `ContextPhaseParams` in JSON, for a client that drives the phases."""

import base64

from google.protobuf.message import DecodeError

from splitserve.v1.inference_pb2 import ContextPhaseParams, Request

from ....core.protocol.requests import PARAMS
from ....core.utils.errors import invalid
from ....core.utils.messages import fields_of
from ..common.bodies import DisaggregatedParams
from ..common.extra_fields import check_extra_fields
from ..common.parsing import Json, decode_base64

_NAME = "disaggregated_params"
_OUTPUTS = "encoded_first_gen_outputs"
_OUTPUT_FIELDS = (
    "first_gen_log_probs",
    "first_gen_log_prob_details",
    "first_gen_scores",
    "first_gen_logits",
    "first_gen_hidden_state",
    "multimodal_input",
    "mrope_config",
)
_RENDEZVOUS_FIELDS = ("disagg_id", "disagg_info_endpoint")  # of generation-first

PHASE_NAMES = {
    PARAMS: _NAME,
    f"{PARAMS}.first_gen_tokens": f"{_NAME}.first_gen_tokens",
    f"{PARAMS}.draft_tokens": f"{_NAME}.draft_tokens",
    f"{PARAMS}.opaque_state": f"{_NAME}.encoded_opaque_state",
    **{f"{PARAMS}.{field}": f"{_NAME}.{_OUTPUTS}" for field in _OUTPUT_FIELDS},
    **{f"{PARAMS}.{field}": f"{_NAME}.{field}" for field in (*_RENDEZVOUS_FIELDS, "ctx_dp_rank")},
}


def params_to_json(params: ContextPhaseParams) -> Json:
    plain = {
        "request_type": "context_only",
        "first_gen_tokens": list(params.first_gen_tokens),
        "ctx_request_id": params.req_id,
        "encoded_opaque_state": base64.b64encode(params.opaque_state).decode(),
        **fields_of(params, (*_RENDEZVOUS_FIELDS, "ctx_dp_rank")),
    }
    if params.draft_tokens:
        plain["draft_tokens"] = params.draft_tokens[:]
    if outputs := fields_of(params, _OUTPUT_FIELDS):
        data = ContextPhaseParams(**outputs).SerializeToString()
        plain[_OUTPUTS] = base64.b64encode(data).decode()
    return plain


def set_phase(request: Request, body: DisaggregatedParams) -> None:
    check_extra_fields(body, f"{_NAME}.")
    request.MergeFrom(Request(request_type=f"REQUEST_TYPE_{body.request_type.upper()}"))
    if body.request_type == "generation_only":
        _add_hand_off(request.context_phase_params, body)
    if rendezvous := body.given(*_RENDEZVOUS_FIELDS):
        request.context_phase_params.MergeFrom(ContextPhaseParams(**rendezvous))


def _add_hand_off(params: ContextPhaseParams, body: DisaggregatedParams) -> None:
    try:
        params.MergeFromString(decode_base64(f"{_NAME}.{_OUTPUTS}", body.encoded_first_gen_outputs))
    except DecodeError:
        raise invalid(f"{_NAME}.{_OUTPUTS}", "is malformed: pass it on unchanged") from None
    for name in (*_RENDEZVOUS_FIELDS, "ctx_dp_rank"):  # only the body may set these
        params.ClearField(name)
    if body.ctx_dp_rank is not None:
        params.ctx_dp_rank = body.ctx_dp_rank
    params.first_gen_tokens[:] = body.first_gen_tokens or ()
    params.draft_tokens[:] = body.draft_tokens or ()
    params.req_id = body.ctx_request_id or 0
    params.opaque_state = decode_base64(f"{_NAME}.encoded_opaque_state", body.encoded_opaque_state)
