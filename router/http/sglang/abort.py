"""`/abort_request`."""

import re

from splitserve.v1.inference_pb2 import AbortRequest

from ....core.utils.errors import invalid
from ...frontend.router import Router
from ..common.endpoint import Route
from ..common.extra_fields import refuse_unsupported
from ..common.parsing import Json, Part, Uint64

_REQUEST_ID = re.compile(r"(?:chatcmpl-|cmpl-)?([0-9]{16})")


class AbortBody(Part):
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


ABORT = Route(AbortBody, _answer, lambda body: {})
