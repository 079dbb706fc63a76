"""Turns a worker's failure in an `Admin` call into a gRPC error status."""

import functools
from collections.abc import Awaitable, Callable
from types import SimpleNamespace
from typing import Any

from grpc import StatusCode
from grpc.aio import ServicerContext

from ..protocol.admin import ADMIN

_Call = Callable[[Any, ServicerContext], Awaitable[Any]]

RESPONSE_KEY = "splitserve-response-bin"
READS_OUTCOME = ("splitserve-reads-outcome", "1")
"""A router sends this header to get a worker's response even if it reports a failure."""
_MAX_BYTES = 3000  # for the message and for the response. Clients take 8 KiB of trailers.


def abort_on_worker_errors(*servicers: object) -> list[object]:
    """Wrap `Admin` servicers so that a call fails with ABORTED if any worker failed."""

    def checked(servicer: object) -> object:
        calls = {name: getattr(servicer, name, None) for name in ADMIN.methods_by_name}
        own = {name: functools.partial(_check, call) for name, call in calls.items() if call}
        return SimpleNamespace(**own)

    return list(map(checked, servicers))


async def _check(call: _Call, request: Any, context: ServicerContext) -> Any:
    response = await call(request, context)
    failed = [each for each in response.workers if each.HasField("error")]
    if failed and READS_OUTCOME not in tuple(context.invocation_metadata() or ()):
        errors = " ".join(f"{each.address}: {each.error.message}" for each in failed)
        message = f"{len(failed)} of {len(response.workers)} workers failed. {errors}"
        data = response.SerializeToString()
        trailers = ((RESPONSE_KEY, data),) if len(data) <= _MAX_BYTES else ()
        await context.abort(StatusCode.ABORTED, _cut(message), trailers)
    return response


def _cut(message: str) -> str:
    """Truncate a status message. On the wire, each non-ASCII byte takes three."""
    size_bytes = _MAX_BYTES if message.isascii() else _MAX_BYTES // 3
    return message.encode()[:size_bytes].decode(errors="ignore")
