"""Where new weights come from. Each source checks them, and may raise `RequestError`."""

import asyncio
import contextlib
import math
import os
import tempfile
from collections.abc import AsyncIterator, Iterator
from typing import IO

import grpc
import safetensors.torch
from grpc import StatusCode
from safetensors import SafetensorError, safe_open

from splitserve.v1.admin_pb2 import (
    InitWeightsUpdateGroupRequest,
    UpdateWeightsFromDistributedRequest,
)
from splitserve.v1.worker_pb2 import ReadWeightsRequest, ReadWeightsResponse
from splitserve.v1.worker_pb2_grpc import WorkerStub

from ....core.config.settings import WorkerSettings
from ....core.protocol.admin import PIECE_BYTES, check_upload_size
from ....core.serving.channels import ChannelFactory
from ....core.utils.errors import RequestError, SetupError, failed_precondition, first_line, invalid
from ....core.utils.output_dir import make_folder
from ....models.config.checkpoint import find_checkpoint
from ....models.config.hub import Repo
from ....models.layers.model import Model
from ....models.loader.new_weights import NewWeights
from ....models.weights.parameters import Parameters, Value
from .checkpoint_check import CheckpointCheck
from .trainer_group import TrainerGroup, check_headers

_MAX_GROUPS = 16


class WeightSources:
    def __init__(
        self,
        model: Model,
        settings: WorkerSettings,
        channels: ChannelFactory,
        host: str,
        check: CheckpointCheck,
    ) -> None:
        self._checkpoint_check = check
        self._model = model
        self._settings = settings
        self._channels = channels
        self._host = host
        self._groups: dict[str, TrainerGroup] = {}

    async def from_disk(self, model_path: str) -> NewWeights:
        if not model_path or "\0" in model_path or len(model_path) > 4096:
            raise invalid("model_path", "must be a folder, or a Hugging Face name")
        update = NewWeights(self._model)
        with as_refusal("model_path"):
            # A download would let the caller fill a disk outside output_dir.
            repo = Repo(model_path, download_dir=self._settings.download_dir)
            checkpoint = await asyncio.to_thread(find_checkpoint, repo, may_download=False)
            await asyncio.to_thread(self._checkpoint_check.check, checkpoint)
            await asyncio.to_thread(update.add_checkpoint, checkpoint)
        return update

    async def from_bytes(self, pieces: AsyncIterator[bytes]) -> NewWeights:
        """Through a file, since parsing bytes in one call would hold up the heartbeats."""
        with self._scratch_file() as file:
            async for piece in pieces:
                check_upload_size(file.tell() + len(piece), self._settings.max_weights_upload_bytes)
                file.write(piece)
            file.flush()
            with as_refusal("data"):
                return await asyncio.to_thread(self._read_file, f"/dev/fd/{file.fileno()}")

    async def join(self, request: InitWeightsUpdateGroupRequest) -> None:
        if self._channels.must_encrypt:
            problem = "cluster_tls is set, and torch.distributed is not encrypted"
            hint = "If the network to the trainer is safe, set cluster_tls.trusted_fabric to true"
            raise failed_precondition(f"{problem}. {hint}.")
        self._groups.pop(request.group_name, None)
        if len(self._groups) == _MAX_GROUPS:
            del self._groups[next(iter(self._groups))]
        device = self._model.kernels.device
        group = await asyncio.to_thread(TrainerGroup, request, device, self._host)
        self._groups[request.group_name] = group

    async def from_broadcast(self, request: UpdateWeightsFromDistributedRequest) -> NewWeights:
        headers, places = request.tensors, self._model.parameters.places.values()
        if not headers:
            raise invalid("names", "is required")
        check_headers(headers, 4 * sum(math.prod(place.shape) for place in places))
        if (group := self._groups.pop(request.group_name, None)) is None:
            problem = f"It is in no group named {request.group_name[:100]!r}"
            message = f"{problem}. Call init_weights_update_group."
            raise RequestError(StatusCode.FAILED_PRECONDITION, message, "group_name")
        tensors = await asyncio.to_thread(group.receive, headers)
        self._groups[request.group_name] = group
        update = NewWeights(self._model)
        with as_refusal("names"):
            for header in headers:
                await asyncio.to_thread(update.add, header.name, tensors.pop(0))
        return update

    async def from_peer(self, address: str) -> NewWeights:
        update, pieces = NewWeights(self._model), list[bytes]()
        try:
            async with self._channels.open(address) as channel:
                async for response in WorkerStub(channel).ReadWeights(ReadWeightsRequest()):
                    pieces.append(response.data)
                    if response.name:
                        with as_refusal("peer"):
                            await asyncio.to_thread(_add_served, update, response, pieces)
                        pieces = []
        except grpc.aio.AioRpcError as error:
            message = f"{address} did not send its weights: {error.details()}"
            raise RequestError(StatusCode.ABORTED, message) from None
        return update

    def _scratch_file(self) -> IO[bytes]:
        if hasattr(os, "memfd_create"):
            return os.fdopen(os.memfd_create("weights"), "wb")
        return tempfile.TemporaryFile(dir=make_folder(self._settings.output_dir))

    def _read_file(self, path: str) -> NewWeights:
        update = NewWeights(self._model)
        with safe_open(path, framework="pt") as file:
            for name in file.keys():  # noqa: SIM118
                update.add(name, file.get_tensor(name))
        if not update.values:
            raise SetupError("The safetensors file has no tensors.")
        return update


def serve_weight(parameters: Parameters, name: str) -> list[ReadWeightsResponse]:
    """One weight, as the messages that `from_peer` reads."""
    elements, scales, digest = parameters.read(name)
    tensors = {"elements": elements} | ({} if scales is None else {"scales": scales})
    data = safetensors.torch.save(tensors)
    starts = range(0, len(data), PIECE_BYTES)
    pieces = [ReadWeightsResponse(data=data[start : start + PIECE_BYTES]) for start in starts]
    pieces[-1].name, pieces[-1].digest = name, digest
    return pieces


def _add_served(update: NewWeights, last: ReadWeightsResponse, pieces: list[bytes]) -> None:
    tensors = safetensors.torch.load(b"".join(pieces))
    update.add_served(last.name, Value(tensors["elements"], tensors.get("scales"), last.digest))


@contextlib.contextmanager
def as_refusal(param: str) -> Iterator[None]:
    """Turn an error that would be fatal at start-up into a refusal of the call."""
    try:
        yield
    except SetupError as error:
        raise RequestError(StatusCode.INVALID_ARGUMENT, str(error), param) from None
    except SafetensorError as error:
        raise invalid(param, f"is not a safetensors file: {first_line(error)}") from None
