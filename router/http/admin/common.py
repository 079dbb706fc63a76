"""What the routes under `/admin` share."""

from collections.abc import Awaitable, Callable, Iterable

from fastapi.responses import Response

from splitserve.v1.admin_pb2 import WorkerOutcome

from ....core.protocol.admin import state_name
from ...frontend.router import Router
from ..common.endpoint import Answer, Route
from ..common.parsing import AnyBody, ClosedPart, Json
from ..common.writing import to_json

_Answerer = Callable[[Router, int, AnyBody], Awaitable[Answer]]

_WORKER_FAILED = 502


class WorkersBody(ClosedPart):
    """Closed, or a misspelt `worker` would mean all of them."""

    worker: str | None = None


def describe_outcomes(
    outcomes: Iterable[WorkerOutcome], more: Callable[[WorkerOutcome], Json] = lambda outcome: {}
) -> Json:
    """`more` has what the call adds to each worker's result."""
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


def admin_route(kind: type[AnyBody], answer: _Answerer[AnyBody]) -> Route[AnyBody]:
    return Route(kind, with_status(answer), lambda body: {}, default_body=b"{}")


def with_status(answer: _Answerer[AnyBody]) -> _Answerer[AnyBody]:
    """A reply that is not `ok` is no 200."""

    async def answer_with_status(router: Router, request_id: int, body: AnyBody) -> Answer:
        reply = await answer(router, request_id, body)
        is_failure = isinstance(reply, dict) and not reply["ok"]
        return failed(to_json(reply).encode()) if is_failure else reply

    return answer_with_status


def failed(data: bytes) -> Response:
    return Response(data, _WORKER_FAILED, media_type="application/json")
