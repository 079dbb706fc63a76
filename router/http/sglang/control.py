"""SGLang's `/abort_request`, `/open_session` and `/close_session`."""

import re

from splitserve.v1.inference_pb2 import AbortRequest, OpenSessionRequest

from ....core.utils.errors import invalid
from ...frontend.router import Router
from ..common.endpoint import Route
from ..common.extra_fields import log_ignored, refuse_unsupported
from ..common.parsing import ApiModel, Json, Uint64
from ..common.writing import to_json

_REQUEST_ID = re.compile(r"(?:chatcmpl-|cmpl-)?([0-9]{16})")


class AbortBody(ApiModel):
    rid: str | None = None
    client_id: Uint64 | None = None


async def _answer(router: Router, request_id: int, body: AbortBody) -> Json:
    refuse_unsupported(body)
    keys = [] if body.client_id is None else [AbortRequest(client_id=body.client_id)]
    if body.rid:
        keys.append(AbortRequest(label=body.rid))
        if match := _REQUEST_ID.fullmatch(body.rid):
            keys.append(AbortRequest(request_id=int(match[1])))
    if not keys:
        raise invalid("rid", "is required, or else client_id")
    return {"num_aborted": sum(map(router.abort, keys))}


class OpenSessionBody(ApiModel):
    session_id: str | None = None
    timeout: float | None = None
    streaming: bool | None = None
    capacity_of_str_len: int | None = None  # SGLang requires it, and it limits nothing there either


class CloseSessionBody(ApiModel):
    session_id: str


async def _open(router: Router, request_id: int, body: OpenSessionBody) -> bytes:
    log_ignored(body)
    if body.streaming:
        problem = "is not supported: give each request the rid of the one before"
        raise invalid("streaming", problem, reason="unsupported_parameter")
    request = OpenSessionRequest(session_id=body.session_id, timeout_s=body.timeout)
    return to_json(router.open_session(request)).encode()


async def _close(router: Router, request_id: int, body: CloseSessionBody) -> Json:
    router.close_session(body.session_id)
    return {}


ROUTES = {
    "/abort_request": Route(AbortBody, _answer),
    "/open_session": Route(
        OpenSessionBody, _open, lambda body: {"timeout_s": "timeout"}, default_body=b"{}"
    ),
    "/close_session": Route(CloseSessionBody, _close),
}
