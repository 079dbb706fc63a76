"""SGLang's `/open_session` and `/close_session`."""

from splitserve.v1.inference_pb2 import OpenSessionRequest

from ....core.utils.errors import invalid
from ...frontend.router import Router
from ..common.endpoint import Route
from ..common.extra_fields import log_ignored
from ..common.parsing import Json, Part
from ..common.writing import to_json


class OpenSessionBody(Part):
    session_id: str | None = None
    timeout: float | None = None
    streaming: bool | None = None
    capacity_of_str_len: int | None = None  # SGLang requires it, and it limits nothing there either


class CloseSessionBody(Part):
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


OPEN_SESSION = Route(
    OpenSessionBody, _open, lambda body: {"timeout_s": "timeout"}, default_body=b"{}"
)
CLOSE_SESSION = Route(CloseSessionBody, _close, lambda body: {})
