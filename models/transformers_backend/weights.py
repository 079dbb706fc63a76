"""Moving a transformers model's matrices onto our kernels, without changing its code."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...core.config.settings import Quantization
from ...kernels.interface import Kernels, Linear, activation_dtype
from ...kernels.quantization import quantize_weight


class PackedWeight:
    """Takes the place of a weight in `F.linear` and `F.embedding`, which torch then leaves to it.

    So a layer that scales its result still does, and tied embeddings are stored once.
    """

    def __init__(self, weight: Tensor, kernels: Kernels, quantization: Quantization | None) -> None:
        self.dtype, self.device, self.shape = weight.dtype, weight.device, weight.shape
        values, scales = quantize_weight(weight) if quantization else (weight, None)
        self.packed: Linear = kernels.pack(values, None, scales)
        self._kernels = kernels
        self._input_dtype = activation_dtype(kernels, weight.dtype)

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: object, args: Any, kwargs: Any = None
    ) -> Tensor:
        x, weight, *rest = args
        if function is F.linear:
            return weight._linear(x, *rest, **kwargs or {})
        return weight._embed(x) if function is F.embedding else NotImplemented

    def _linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        rows = x.reshape(-1, self.shape[1]).to(self._input_dtype).contiguous()
        if not len(rows):  # an expert that no token chose
            return x.new_empty(*x.shape[:-1], self.shape[0])
        out = self._kernels.linear(rows, self.packed)
        if bias is not None:
            out += bias
        return out.view(*x.shape[:-1], -1).to(x.dtype)

    def _embed(self, ids: Tensor) -> Tensor:
        if self.device.type == "cpu" and not 0 <= ids.min() <= ids.max() < self.shape[0]:
            raise IndexError("An id is outside its table of embeddings.")  # the C++ does not look
        rows = self._kernels.embed(ids.flatten().int().contiguous(), self.packed)
        return rows.view(*ids.shape, -1).to(self.dtype)


class WeightUses(TorchFunctionMode):
    """While it is entered, it notes the tensors whose uses a `PackedWeight` could not serve."""

    def __init__(self) -> None:
        super().__init__()
        self.unpackable: set[int] = set()

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs := kwargs or {}))
        operands = [*args, *kwargs.values()]
        if function in (F.linear, F.embedding) and len(args) > 1 and not kwargs.get("max_norm"):
            del operands[1]
        is_attribute = getattr(function, "__name__", "") == "__get__"
        if not (is_attribute and isinstance(result, torch.dtype | torch.device | torch.Size)):
            self._note(operands)
        return result

    def _note(self, operands: Iterable[object]) -> None:
        for operand in operands:
            if isinstance(operand, list | tuple):
                self._note(operand)
            elif isinstance(operand, nn.Parameter):
                self.unpackable.add(id(operand))


def pack_weights(
    module: nn.Module,
    kernels: Kernels,
    unpackable: set[int],
    quantization: Quantization | None,
    report_progress: Callable[[float], None],
) -> list[Tensor]:
    """Returns the memory of all its weights, none of which maps the checkpoint's files any more."""
    owners: dict[int, list[tuple[nn.Module, str]]] = {}
    for part in module.modules():
        for name, weight in part.named_parameters(recurse=False, remove_duplicate=False):
            owners.setdefault(id(weight), []).append((part, name))
    memory = []
    for index, (key, places) in enumerate(owners.items()):
        weight = getattr(*places[0])
        is_matrix = all(isinstance(part, nn.Linear | nn.Embedding) for part, _ in places)
        if is_matrix and weight.dim() == 2 and key not in unpackable:
            stand_in = PackedWeight(weight.data, kernels, quantization)
            memory += [x for x in (stand_in.packed.weight, stand_in.packed.scales) if x is not None]
            for part, name in places:
                delattr(part, name)
                setattr(part, name, stand_in)
        else:
            weight.data = weight.data.clone(memory_format=torch.contiguous_format)
            memory.append(weight.data)
        report_progress((index + 1) / len(owners))
    for buffer in module.buffers():
        buffer.data = buffer.data.clone()
    return memory
