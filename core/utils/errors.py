"""The two kinds of failure that users see as one line, with no traceback."""

import contextlib
import logging
import traceback
from collections.abc import Iterator
from typing import Self

from grpc import StatusCode

from splitserve.v1.inference_pb2 import Error

from .logs import current_request_id, request_log_context

logger = logging.getLogger(__name__)

RETRY_AFTER_S = 1

_STATUS_BY_NUMBER = {status.value[0]: status for status in StatusCode}
INSTALL_MEDIA_EXTRA = 'Install the extra: pip install "splitserve[media]"'


class SetupError(Exception):
    """A command cannot start or continue. The message names the cause and the fix."""


class RequestError(Exception):
    """One request is refused, or has failed."""

    def __init__(self, status: StatusCode, message: str, param: str = "", reason: str = "") -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.param = param
        self.reason = reason

    @classmethod
    def from_proto(cls, error: Error) -> Self:
        status = _STATUS_BY_NUMBER.get(error.code, StatusCode.UNKNOWN)
        return cls(status, error.message, error.param, error.reason)

    def to_proto(self) -> Error:
        code = self.status.value[0]
        return Error(code=code, message=self.message, param=self.param, reason=self.reason)


def invalid(param: str, problem: str, reason: str = "") -> RequestError:
    """A refusal whose message starts with the field's name: `invalid("top_p", "must be ...")`."""
    return RequestError(StatusCode.INVALID_ARGUMENT, f"{param} {problem}", param, reason)


def rename_param(error: RequestError, names: dict[str, str]) -> RequestError:
    """The same error, with its field renamed to what the caller calls it."""
    has_callers_name = error.reason == "unsupported_parameter"
    if has_callers_name or error.param not in names:
        return error
    name = names[error.param]
    message = error.message.replace(error.param, name, 1)
    return RequestError(error.status, message, name, error.reason)


def failed_precondition(message: str) -> RequestError:
    return RequestError(StatusCode.FAILED_PRECONDITION, message)


def unavailable(message: str) -> RequestError:
    return RequestError(StatusCode.UNAVAILABLE, message)


def overloaded(message: str) -> RequestError:
    message = f"{message} Try again in {RETRY_AFTER_S} s."
    return RequestError(StatusCode.RESOURCE_EXHAUSTED, message, reason="overloaded")


def internal(error: BaseException, request_id: int | None = None) -> RequestError:
    """Log a bug that a request hit. The exception's text is left out: it may quote a prompt."""
    kind, stack = type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
    with request_log_context(request_id or current_request_id.get()):
        logger.error("A request failed with %s, raised here:\n%s", kind, stack.rstrip())
    message = f"The server failed on this request, with {kind}. Its log says where."
    return RequestError(StatusCode.INTERNAL, message)


def as_request_error(error: Exception, request_id: int | None = None) -> RequestError:
    """`request_id` is for the log, if the caller is outside that request's task."""
    return error if isinstance(error, RequestError) else internal(error, request_id)


def first_line(error: BaseException) -> str:
    """A library's exception, cut down to something that fits inside one of our messages."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


@contextlib.contextmanager
def importing_media_extra() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        message = f"The server cannot read media files without {error.name}. {INSTALL_MEDIA_EXTRA}"
        raise RequestError(StatusCode.FAILED_PRECONDITION, message) from None
