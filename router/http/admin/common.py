"""What the routes under `/admin` share."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Any, Literal

from fastapi.responses import Response
from google.protobuf.message_factory import GetMessageClass

from splitserve.v1.admin_pb2 import WorkerOutcome

from ....core.protocol.admin import ADMIN, state_name
from ...frontend.router import Router
from ..common.endpoint import Answer, BodyReader, Route
from ..common.parsing import AnyBody, ClosedModel, Json
from ..common.writing import to_json

_WORKER_FAILED = 502


class AdminBody(ClosedModel):
    """Refuses unknown fields, since a misspelt `worker` would mean all workers."""

    def to_fields(self) -> Json:
        """Keyword arguments for the call's protobuf request, which takes None as unset."""
        return self.model_dump()


class WorkersBody(AdminBody):
    worker: str | None = None


class PauseBody(WorkersBody):
    mode: Literal["abort", "wait", "keep"] | None = None

    def to_fields(self) -> Json:
        return self.model_dump() | {"mode": self.mode and f"PAUSE_MODE_{self.mode.upper()}"}


def describe_outcomes(
    outcomes: Iterable[WorkerOutcome], more: Callable[[WorkerOutcome], Json] = lambda outcome: {}
) -> Json:
    """The reply to an admin call. `more` gives the call's own fields for each worker."""
    workers = [
        {
            "id": outcome.id or None,
            "address": outcome.address,
            "state": state_name(outcome.state) if outcome.state else "down",
            "error": outcome.error.message if outcome.HasField("error") else None,
            **more(outcome),
        }
        for outcome in outcomes
    ]
    return {"ok": all(worker["error"] is None for worker in workers), "workers": workers}


def rpc_route(
    kind: type[AdminBody],
    method: str,
    more: Callable[[WorkerOutcome], Json] = lambda outcome: {},
    of_router: Callable[[Any], Json | None] | None = None,
) -> Route[AdminBody]:
    """A route that passes its body to an `Admin` method. `of_router` describes its `router`."""
    request_type = GetMessageClass(ADMIN.methods_by_name[method].input_type)

    async def answer(router: Router, request_id: int, body: AdminBody) -> Json:
        response = await router.admin.call(method, request_type(**body.to_fields()))
        reply = describe_outcomes(response.workers, more)
        return reply | {"router": of_router(response.router)} if of_router else reply

    return admin_route(kind, answer)


def describe_fields(source: object, *names: str) -> Json:
    """The named fields, with null for an empty string."""
    values = {name: getattr(source, name) for name in names}
    return {name: None if value == "" else value for name, value in values.items()}


def admin_route(
    kind: type[AnyBody],
    answer: Callable[[Router, int, AnyBody], Awaitable[Answer]],
    read: BodyReader[AnyBody] | None = None,
) -> Route[AnyBody]:
    """A route whose reply has status 502 unless it is `ok`."""

    async def answer_with_status(router: Router, request_id: int, body: AnyBody) -> Answer:
        reply = await answer(router, request_id, body)
        is_failure = isinstance(reply, dict) and not reply["ok"]
        return failed(to_json(reply).encode()) if is_failure else reply

    return Route(kind, answer_with_status, default_body=b"{}", read=read)


def failed(data: bytes) -> Response:
    return Response(data, _WORKER_FAILED, media_type="application/json")
