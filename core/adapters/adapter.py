"""An adapter's weights, named by their digest: reading them, and checking that they fit a model."""

import hashlib
import io
from collections.abc import AsyncIterable, Iterator, Sequence

from google.protobuf.message import DecodeError
from google.protobuf.proto import parse_length_prefixed
from grpc import StatusCode

from splitserve.v1 import adapters_pb2 as pb

from ..config.limits import Limits
from ..protocol.admin import PIECE_BYTES
from ..protocol.checks import check_finite, check_size, check_tensor
from ..utils.errors import RequestError, invalid
from ..utils.tensors import elements_of, with_elements

_WEIGHTS, _CONFIG = "lora_config.weights", "lora_config.config"
_QKV = (pb.LORA_MODULE_ATTN_Q, pb.LORA_MODULE_ATTN_K, pb.LORA_MODULE_ATTN_V)
_UPDATE_TAG = pb.AdapterWeights(updates=[{}]).SerializeToString()[:1]


class Adapter:
    """A serialized `AdapterWeights`. The constructor hashes all of it, so call it on a thread."""

    def __init__(self, data: bytes) -> None:
        self.data = data
        self.digest = hashlib.sha256(data).digest()

    def weights(self) -> pb.AdapterWeights:
        return pb.AdapterWeights.FromString(self.data)

    def pieces(self) -> Iterator[pb.AdapterPiece]:
        for start in range(0, len(self.data), PIECE_BYTES):
            yield pb.AdapterPiece(digest=self.digest, data=self.data[start : start + PIECE_BYTES])


def read_updates(data: bytes) -> Iterator[pb.LowRankUpdate]:
    """An `Adapter`'s updates, one at a time. Fresh memory for all would cost more than the copy."""
    stream = io.BytesIO(data)
    while stream.read(1) == _UPDATE_TAG:  # they are its first field
        yield parse_length_prefixed(pb.LowRankUpdate, stream)  # pyright: ignore[reportReturnType]


def make_adapter(param: str, weights: pb.AdapterWeights, limits: Limits) -> Adapter:
    _check_weights(param, weights, limits)
    weights.updates.sort(key=lambda update: (update.layer, update.module))
    return Adapter(weights.SerializeToString(deterministic=True))


def check_adapter(adapter: Adapter, limits: Limits) -> None:
    """Validate an adapter that another server serialized."""
    try:
        _check_weights("lora_config", adapter.weights(), limits)
    except DecodeError:
        raise invalid("lora_config", "is malformed") from None


async def join_pieces(
    pieces: AsyncIterable[pb.AdapterPiece], max_bytes: int, start: bytes = b""
) -> bytes:
    data = bytearray(start)
    async for piece in pieces:
        data += piece.data
        if len(data) > max_bytes:
            break
    check_fits_cache("lora_config", len(data), max_bytes)
    return bytes(data)


def check_fits_cache(param: str, size_bytes: int, max_bytes: int) -> None:
    if size_bytes > max_bytes:
        raise invalid(param, f"has over {max_bytes} bytes, which is lora_config.host_cache_size")


def not_found(message: str) -> RequestError:
    return RequestError(StatusCode.NOT_FOUND, message, "lora_config", "adapter_not_found")


def find_target(param: str, layer: int, module: int, limits: Limits) -> pb.LoraTarget:
    if not limits.max_lora_rank:
        why = "the model has no native family, or a worker lacks enable_lora: true"
        raise invalid(param, f"is a LoRA, which cannot be used: {why}")
    for target in limits.lora_targets:
        if target.module == module and layer in target.layers:
            return target
    raise invalid(param, f"changes {_describe(layer, module)}, which this model has no LoRA for")


def split_update(
    whole: pb.LowRankUpdate, targets: Sequence[pb.LoraTarget]
) -> Iterator[pb.LowRankUpdate]:
    """Split the LoRA update of a fused matrix, such as QKV, into one for each target."""
    up, start = elements_of(whole.up), 0
    for target in targets:
        own = with_elements(whole.up.dtype, up[:, start : start + target.num_outputs])
        start += target.num_outputs
        yield pb.LowRankUpdate(
            layer=whole.layer, module=target.module, down=whole.down, up=own, scale=whole.scale
        )


def _check_weights(param: str, weights: pb.AdapterWeights, limits: Limits) -> None:
    if weights.HasField("prompt_embeddings"):
        check_takes_embeddings(param, limits)
        check_finite(param, weights.prompt_embeddings, None, limits.hidden_size)
    elif not weights.updates:
        raise invalid(param, "has no weights")
    seen = set[tuple[int, int]]()
    for update in weights.updates:
        target = find_target(param, *(place := (update.layer, update.module)), limits)
        if place in seen:
            raise invalid(param, f"has {_describe(*place)} twice")
        seen.add(place)
        check_finite(param, update.down, None, target.num_inputs)
        check_finite(param, update.up, rank := update.down.shape[0], target.num_outputs)
        if rank > limits.max_lora_rank:
            limit = f"lora_config.max_lora_rank is {limits.max_lora_rank}"
            raise invalid(param, f"has rank {rank}, but {limit}")


def check_takes_embeddings(param: str, limits: Limits) -> None:
    if not limits.takes_embeddings:
        why = "the model has no native family, is an encoder-decoder, or has per-layer embeddings"
        raise invalid(param, f"cannot be used, because {why}")


def _describe(layer: int, module: int) -> str:
    name = f"module {module}"
    if module in pb.LoraModule.values():
        name = pb.LoraModule.Name(module).removeprefix("LORA_MODULE_").lower()  # pyright: ignore[reportArgumentType]
    return f"{name} of layer {layer}"


def read_inline(lora: pb.LoraConfig, limits: Limits) -> Adapter:
    """A LoRA that a request brings, as TensorRT-LLM's two tensors."""
    check_size(_WEIGHTS, lora.weights)
    for tensor in (lora.weights, lora.config):  # TensorRT-LLM's converter adds a batch axis
        if len(tensor.shape) == 3 and tensor.shape[0] == 1:
            del tensor.shape[0]
    has_dora_flags = lora.config.shape[1:] == [4]
    check_tensor(_CONFIG, lora.config, None, 3 + has_dora_flags, dtypes=["int32"])
    check_tensor(_WEIGHTS, lora.weights, lora.config.shape[0], None)
    num_rows, maximum = lora.config.shape[0], sum(len(t.layers) for t in limits.lora_targets)
    if num_rows > maximum > 0:
        raise invalid(_CONFIG, f"has {num_rows} rows, but the model has {maximum} matrices")

    weights, dtype = pb.AdapterWeights(), lora.weights.dtype
    rows = zip(elements_of(lora.config).tolist(), elements_of(lora.weights), strict=True)
    for index, ((module, layer, rank, *is_dora), row) in enumerate(rows):
        if any(is_dora):
            raise invalid(_CONFIG, f"asks for DoRA in row {index}, which is not supported")
        modules = _QKV if module == pb.LORA_MODULE_ATTN_QKV else (module,)
        targets = [find_target(_CONFIG, layer, each, limits) for each in modules]
        num_inputs, num_outputs = targets[0].num_inputs, sum(t.num_outputs for t in targets)
        if rank < 1:
            raise invalid(_CONFIG, f"has rank {rank} in row {index}, and must have at least 1")
        if (length := rank * (num_inputs + num_outputs)) > len(row):
            needs = f"row {index} needs {length}: {rank} x ({num_inputs} + {num_outputs})"
            raise invalid(_WEIGHTS, f"has rows of {len(row)} values, but {needs}")
        if row[length:].any():  # as an adapter for a wider model would
            raise invalid(_WEIGHTS, f"has more than zeros after the {length} values of row {index}")
        down, up = row[: rank * num_inputs], row[rank * num_inputs : length]
        whole = pb.LowRankUpdate(layer=layer, scale=1)
        whole.down.CopyFrom(with_elements(dtype, down.reshape(rank, -1)))
        whole.up.CopyFrom(with_elements(dtype, up.reshape(-1, rank).T))
        weights.updates.extend(split_update(whole, targets))
    return make_adapter(_WEIGHTS, weights, limits)
