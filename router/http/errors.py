"""Errors in OpenAI's shape."""

from typing import Any

from fastapi.responses import JSONResponse
from grpc import StatusCode

from ...core.errors import RequestError

_HTTP_STATUS = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.NOT_FOUND: 404,
    StatusCode.OUT_OF_RANGE: 413,
    StatusCode.CANCELLED: 499,
    StatusCode.UNAVAILABLE: 503,
}


def http_status(error: RequestError) -> int:
    return _HTTP_STATUS.get(error.status, 500)


def error_body(status: int, message: str, param: str = "", code: str = "") -> dict[str, Any]:
    kind = "invalid_request_error" if status < 500 else "server_error"
    return {
        "error": {"message": message, "type": kind, "param": param or None, "code": code or None}
    }


def describe_error(error: RequestError) -> dict[str, Any]:
    return error_body(http_status(error), error.message, error.param, error.reason)


def error_response(error: RequestError) -> JSONResponse:
    return JSONResponse(describe_error(error), http_status(error))
