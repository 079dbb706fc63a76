"""Errors in OpenAI's format, or in Anthropic's on the Messages routes."""

from typing import Any

from fastapi.responses import JSONResponse
from grpc import StatusCode
from starlette.types import Scope

from splitserve.v1.inference_pb2 import LENGTH, Result

from ....core.utils.errors import RETRY_AFTER_S, RequestError

_HTTP_STATUS = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.FAILED_PRECONDITION: 400,
    StatusCode.UNAUTHENTICATED: 401,
    StatusCode.PERMISSION_DENIED: 403,
    StatusCode.NOT_FOUND: 404,
    StatusCode.DEADLINE_EXCEEDED: 408,
    StatusCode.ABORTED: 409,
    StatusCode.OUT_OF_RANGE: 413,
    StatusCode.RESOURCE_EXHAUSTED: 429,
    StatusCode.CANCELLED: 499,
    StatusCode.UNAVAILABLE: 503,
}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}
_HEADERS = {
    401: {"www-authenticate": "Bearer"},
    408: {"connection": "close"},
    429: {"retry-after": str(RETRY_AFTER_S)},
    500: {"x-should-retry": "false"},  # a retry could crash more workers
    503: {"retry-after": str(RETRY_AFTER_S)},
}


def http_status(error: RequestError) -> int:
    return _HTTP_STATUS.get(error.status, 500)


def error_body(status: int, message: str, param: str = "", code: str = "") -> dict[str, Any]:
    kind = "invalid_request_error" if status < 500 else "server_error"
    kind = "rate_limit_error" if status == 429 else kind
    return {
        "error": {"message": message, "type": kind, "param": param or None, "code": code or None}
    }


def describe_error(error: RequestError) -> dict[str, Any]:
    return error_body(http_status(error), error.message, error.param, error.reason)


def anthropic_body(status: int, message: str) -> dict[str, Any]:
    kind = _ANTHROPIC_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": message}, "request_id": None}


def anthropic_error(error: RequestError) -> dict[str, Any]:
    # Its clients know this error by these words, and then shorten the conversation.
    start = "prompt is too long: " * (error.reason == "context_length_exceeded")
    return anthropic_body(http_status(error), start + error.message)


def is_anthropic_path(path: str) -> bool:
    return path.startswith("/v1/messages")


def error_response(error: RequestError, scope: Scope) -> JSONResponse:
    """Also stores the error in the scope, for the request log."""
    scope["refusal"], status = error, http_status(error)
    body = anthropic_error(error) if is_anthropic_path(scope["path"]) else describe_error(error)
    return JSONResponse(body, status, _HEADERS.get(status))


def fail_if_dropped(result: Result) -> None:
    """Fail the stream if a tool call that has begun to stream turns out to be malformed.

    No API can retract a call, and some clients would repair its JSON and run it. All of them know,
    though, that a reply which ran out of tokens may end in part of a call.
    """
    if result.finish_reason != LENGTH and any(d.is_dropped for d in result.tool_call_deltas):
        message = (
            "The model's tool call turned out malformed or unfinished after it began to stream. "
            "Do not run it. Without streaming, such a call comes as text."
        )
        raise RequestError(StatusCode.INTERNAL, message, reason="malformed_tool_call")
