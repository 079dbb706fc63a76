"""The routes under `/admin` that update weights, and read them."""

from typing import Annotated
from urllib.parse import parse_qsl

from pydantic import Field, PrivateAttr
from starlette.types import Scope

from splitserve.v1 import admin_pb2 as pb

from ....core.protocol.admin import check_upload_size
from ....core.utils.errors import invalid
from ....core.utils.tensors import from_tensor
from ...frontend.router import Router
from ..common.endpoint import Answer
from ..common.parsing import Json, List, Uint32, decode_base64, parse_body
from ..common.reading import CountBytes, Upload, check_body_size
from ..common.writing import to_json, to_json_in_thread
from .common import PauseBody, WorkersBody, admin_route, describe_outcomes, failed, rpc_route

_LENGTH_BYTES = 8  # a safetensors file starts with these. Some are zero, which JSON never has.


class DiskBody(PauseBody):
    model_path: str


class TensorBody(PauseBody):
    data: str | None = Field(default=None, exclude=True)
    _pieces: list[bytes] = PrivateAttr(default_factory=list)


class GroupBody(WorkersBody):
    master_address: str
    master_port: Uint32
    rank_offset: Uint32 | None = None
    world_size: Uint32 | None = None
    group_name: str | None = None
    backend: str | None = None
    timeout_s: float | None = None


class BroadcastBody(PauseBody):
    names: List[str] = Field(exclude=True)
    dtypes: List[str] = Field(exclude=True)
    shapes: List[List[Annotated[int, Field(ge=0, lt=2**63)]]] = Field(exclude=True)
    group_name: str | None = None

    def to_fields(self) -> Json:
        for param, entries in (("dtypes", self.dtypes), ("shapes", self.shapes)):
            if len(entries) != len(self.names):
                raise invalid(param, f"has {len(entries)} entries, and names has {len(self.names)}")
        headers = [
            pb.TensorHeader(name=name, dtype=dtype.removeprefix("torch."), shape=shape)
            for name, dtype, shape in zip(self.names, self.dtypes, self.shapes, strict=True)
        ]
        return super().to_fields() | {"tensors": headers}


class NameBody(WorkersBody):
    name: str
    truncate_size: Uint32 | None = None
    offset: Uint32 | None = None


async def _read_tensors(
    router: Router, scope: Scope, upload: Upload, count_bytes: CountBytes
) -> TensorBody:
    """A safetensors file with the other fields in the query, or JSON that has one in base64."""
    pieces, head, size_bytes = list[bytes](), b"", 0
    max_bytes = router.admin.weights.max_upload_bytes
    check_upload_size(upload.stated_bytes, max_bytes)
    async for piece in upload.pieces():
        pieces.append(piece)
        head += piece[: _LENGTH_BYTES - len(head)]
        check_upload_size(size_bytes := size_bytes + len(piece), max_bytes)
        if b"\0" not in head:
            check_body_size(size_bytes)
    query = dict(parse_qsl(scope["query_string"].decode("latin-1"), keep_blank_values=True))
    if b"\0" in head:
        body = parse_body(PauseBody, to_json(query).encode())
    else:
        if query:
            raise invalid(next(iter(query))[:50], "goes in the body, when that is JSON")
        body = parse_body(TensorBody, b"".join(pieces) or b"{}")
        pieces = [decode_base64("data", body.data, "must be a safetensors file in base64")]
    tensors = TensorBody(worker=body.worker, mode=body.mode)
    tensors._pieces = pieces
    return tensors


async def _from_tensor(router: Router, request_id: int, body: TensorBody) -> Json:
    request = pb.UpdateWeightsFromTensorRequest(**body.to_fields())
    outcomes = await router.admin.weights.update_from_pieces(request, body._pieces)
    return describe_outcomes(outcomes, _digest)


async def _get_by_name(router: Router, request_id: int, body: NameBody) -> Answer:
    def weight_of(outcome: pb.WorkerOutcome) -> Json:
        has_weight = outcome.HasField("weight")
        return {"weight": from_tensor(outcome.weight).tolist() if has_weight else None}

    request = pb.GetWeightsByNameRequest(**body.to_fields())
    response = await router.admin.call("GetWeightsByName", request)
    data = await to_json_in_thread(lambda: describe_outcomes(response.workers, weight_of))
    return failed(data) if any(each.HasField("error") for each in response.workers) else data


def _digest(outcome: pb.WorkerOutcome) -> Json:
    return {"weights_digest": outcome.weights_digest.hex() or None}


ROUTES = {
    "/admin/update_weights_from_disk": rpc_route(DiskBody, "UpdateWeightsFromDisk", _digest),
    "/admin/update_weights_from_tensor": admin_route(TensorBody, _from_tensor, _read_tensors),
    "/admin/init_weights_update_group": rpc_route(GroupBody, "InitWeightsUpdateGroup"),
    "/admin/update_weights_from_distributed": rpc_route(
        BroadcastBody, "UpdateWeightsFromDistributed", _digest
    ),
    "/admin/get_weights_by_name": admin_route(NameBody, _get_by_name),
}
