"""`/admin/configure_logging`."""

from splitserve.v1.logging_pb2 import ConfigureLoggingRequest, LoggingState

from ...frontend.router import Router
from ..common.parsing import Int32, Json
from .common import WorkersBody, admin_route, describe_outcomes


class LoggingBody(WorkersBody):
    log_level: str | None = None
    log_requests: bool | None = None
    log_requests_level: Int32 | None = None
    dump_requests_folder: str | None = None
    dump_requests_threshold: Int32 | None = None


async def _configure(router: Router, request_id: int, body: LoggingBody) -> Json:
    request = ConfigureLoggingRequest(**body.given(*LoggingBody.model_fields))
    response = await router.logging.ConfigureLogging(request)
    outcomes = describe_outcomes(response.workers, lambda o: {"logging": _describe(o.logging)})
    return outcomes | {"router": _describe(response.router)}


def _describe(state: LoggingState) -> Json | None:
    """None for a server that was not asked, or did not answer."""
    if not state.ListFields():
        return None
    values = {field.name: getattr(state, field.name) for field in state.DESCRIPTOR.fields}
    return {name: None if value == "" else value for name, value in values.items()}


CONFIGURE_LOGGING = admin_route(LoggingBody, _configure)
