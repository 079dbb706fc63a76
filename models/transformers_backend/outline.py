"""A transformers model with no weights, which shows in seconds whether the backend could run it.

Each parameter is one number, however large its shape, and the products with it are cheap stand-ins.
They keep what inspection relies on: tokens differ, each stays in its own row, and a NaN survives.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


def build_outline(config: transformers.PreTrainedConfig) -> nn.Module:
    """Run it under `StandInProducts`."""
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    with torch.device("meta"):
        module: Any = transformers.AutoModelForCausalLM.from_config(
            config, dtype=torch.float32, trust_remote_code=False, **eager
        )
    for part in module.modules():
        buffers = list(part.named_buffers(recurse=False))
        for name, buffer in buffers:
            setattr(part, name, torch.zeros_like(buffer, device="cpu"))
        if buffers:  # such as RoPE's frequencies, which transformers computes here
            module._init_weights(part)
    for part in module.modules():
        for name, weight in part.named_parameters(recurse=False, remove_duplicate=False):
            one = torch.ones((), dtype=weight.dtype).expand(weight.shape)
            setattr(part, name, nn.Parameter(one, requires_grad=False))
    return module.eval()


class StandInProducts(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function is F.linear and len(args) > 1:
            return _mix(args[0], len(args[1]))
        if function is torch.addmm and len(args) == 3:
            return _mix(args[1], args[2].shape[1])
        if function is F.embedding and len(args) > 1:
            return ((args[0][..., None] + 1) * torch.linspace(1, 2, args[1].shape[1])).sin()
        if getattr(function, "__name__", "") in ("mul_", "div_") and not any(args[0].stride()):
            return args[0]  # some models rescale their weights as they first run
        return function(*args, **kwargs or {})


def _mix(x: Tensor, width: int) -> Tensor:
    return (
        x[..., torch.arange(width) % x.shape[-1]] + x.sum(-1, keepdim=True) / x.shape[-1]
    ).tanh()
