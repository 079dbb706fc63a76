"""A LoRA that a request brings, as TensorRT-LLM's two tensors."""

from splitserve.v1 import adapters_pb2 as pb

from ..config.limits import Limits
from ..protocol.checks import check_size, check_tensor
from ..utils.errors import invalid
from ..utils.tensors import elements_of, with_elements
from .adapter import Adapter, find_target, make_adapter, split_update

_WEIGHTS, _CONFIG = "lora_config.weights", "lora_config.config"
_QKV = (pb.LORA_MODULE_ATTN_Q, pb.LORA_MODULE_ATTN_K, pb.LORA_MODULE_ATTN_V)


def read_inline(lora: pb.LoraConfig, limits: Limits) -> Adapter:
    check_size(_WEIGHTS, lora.weights)
    for tensor in (lora.weights, lora.config):
        if len(tensor.shape) == 3 and tensor.shape[0] == 1:  # its converter adds a batch's axis
            del tensor.shape[0]
    has_dora_flags = lora.config.shape[1:] == [4]
    check_tensor(_CONFIG, lora.config, None, 3 + has_dora_flags, dtypes=["int32"])
    check_tensor(_WEIGHTS, lora.weights, lora.config.shape[0], None)
    if lora.config.shape[0] > (most := sum(len(t.layers) for t in limits.lora_targets)) > 0:
        raise invalid(
            _CONFIG, f"has {lora.config.shape[0]} rows, but the model has {most} matrices"
        )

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
        if row[length:].any():  # as one for a wider model has
            raise invalid(_WEIGHTS, f"has more than zeros after the {length} values of row {index}")
        down, up = row[: rank * num_inputs], row[rank * num_inputs : length]
        whole = pb.LowRankUpdate(layer=layer, scale=1)
        whole.down.CopyFrom(with_elements(dtype, down.reshape(rank, -1)))
        whole.up.CopyFrom(with_elements(dtype, up.reshape(-1, rank).T))
        weights.updates.extend(split_update(whole, targets))
    return make_adapter(_WEIGHTS, weights, limits)
