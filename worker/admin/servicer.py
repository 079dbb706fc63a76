"""Builds a worker's `Admin` servicer, with the checks and the response that all calls share."""

import functools
from collections.abc import Awaitable, Callable
from types import SimpleNamespace
from typing import Any

from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from splitserve.v1.admin_pb2 import WorkerOutcome

from ...core.protocol.admin import ADMIN, check_mode
from ...core.protocol.checks import refuse_unknown_fields
from ...core.utils.errors import RequestError
from ..worker import Worker

Outcome = WorkerOutcome | RequestError | None
"""What a call returns: its own fields, or why it did not complete. An invalid call raises."""
_Method = Callable[[Any], Awaitable[Outcome]]


def make_servicer(worker: Worker, *parts: object) -> object:
    """Each method of `Admin` is on one part. It takes the checked request, for an `Outcome`."""

    async def serve(call: _Method, kind: type, request: Any, context: object) -> Message:
        if isinstance(request, Message):  # a streaming call checks its first message itself
            check_request(worker, request)
        return kind(workers=[describe_outcome(worker, await call(request))])

    methods = {}
    for method in ADMIN.methods:
        (call,) = filter(None, (getattr(part, method.name, None) for part in parts))
        methods[method.name] = functools.partial(serve, call, GetMessageClass(method.output_type))
    return SimpleNamespace(**methods)


def check_request(worker: Worker, request: Any) -> None:
    refuse_unknown_fields(request, "request")
    if hasattr(request, "worker") and request.HasField("worker"):
        worker.check_name(request.worker)
    if hasattr(request, "mode"):
        check_mode(request.mode)


def describe_outcome(worker: Worker, outcome: Outcome = None) -> WorkerOutcome:
    if not isinstance(outcome, WorkerOutcome):
        outcome = WorkerOutcome(error=outcome and outcome.to_proto())
    outcome.id, outcome.address, outcome.state = worker.info.id, worker.address, worker.health.state
    outcome.weights_digest = worker.info.cache_state.weights_digest
    return outcome
