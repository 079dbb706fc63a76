"""What the checks share: seeded inputs, one measure of error, and the message that stops a worker.

Inputs are made on the host, and the reference runs there too unless it needs the model's weights.
"""

import contextlib
import json
import logging
from collections.abc import Iterator, Mapping
from dataclasses import is_dataclass, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from ...core.config.settings import WorkerSettings
from ...core.utils.errors import SetupError, first_line
from ...kernels.interface import Kernels
from ...kernels.memory import if_gpu_is_full
from ...kernels.reference import ReferenceKernels

logger = logging.getLogger(__name__)

T = TypeVar("T")

# By the coarsest type that a result passes through. Each is several times what its rounding
# explains, and a misplaced or missing element is off by about 1.
TOLERANCES = {
    torch.float32: 2**-12,
    torch.float16: 2**-6,
    torch.bfloat16: 2**-4,
    torch.int8: 2**-4,
    torch.float8_e4m3fn: 2**-2,
}
_SMALLEST_SIZE = torch.finfo(torch.float16).tiny  # below it, float16 has fewer and fewer bits
_HEADROOM = 64  # a sum's terms may be this much larger than it

REFERENCE = ReferenceKernels()


class _Mismatch(Exception):
    """How a result differs, as a clause."""


class Checker:
    def __init__(self, kernels: Kernels, settings: WorkerSettings, is_transformers: bool) -> None:
        self.kernels = kernels
        self.settings = settings
        self.is_transformers = is_transformers
        """Whether the model runs through transformers, which rules out `deterministic`."""
        self.num_passed = 0
        self._generator = torch.Generator().manual_seed(0)

    def randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator)

    def randint(self, end: int, *shape: int) -> Tensor:
        return torch.randint(end, shape, generator=self._generator, dtype=torch.int32)

    def upload(self, value: T) -> T:
        """A tensor's copy on the device, or a dataclass with copies of its tensors."""
        given: Any = value
        if isinstance(value, Tensor):
            return given.to(self.kernels.device, copy=True)
        if is_dataclass(value):
            return replace(given, **{name: self.upload(x) for name, x in vars(value).items()})
        return value

    @contextlib.contextmanager
    def of(self, kernel: str, hint: Mapping[str, object] | None = None) -> Iterator[None]:
        """Any failure in this block is that kernel's. `hint` has the settings that avoid it."""
        try:
            with if_gpu_is_full(f"checking {kernel}"):
                yield
        except SetupError:
            raise
        except _Mismatch as mismatch:
            raise self._refusal(kernel, "is wrong", str(mismatch), hint) from None
        except Exception as error:  # Triton's compiler and the driver have many types
            logger.debug("The kernel for %s failed here:", kernel, exc_info=True)
            cause = f"{type(error).__name__}: {first_line(error).rstrip('.:')}"
            raise self._refusal(kernel, "fails", cause, hint) from None
        self.num_passed += 1

    def _refusal(
        self, kernel: str, verdict: str, cause: str, hint: Mapping[str, object] | None
    ) -> SetupError:
        device, advice = self.kernels.device, "to avoid it"
        card = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
        if not hint:
            hint, advice = {"kernels": "reference"}, "to avoid it, at a great cost in speed"
            if self.settings.deterministic:
                hint = {**hint, "deterministic": False}
        sets = (f"{name}: {json.dumps(value)}".replace('"', "") for name, value in hint.items())
        return SetupError(
            f"The kernel for {kernel} {verdict} on this {card}: {cause}. "
            f"Set {' and '.join(sets)} {advice}."
        )


def ints(*values: int) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


def sizes_of(expected: Tensor) -> Tensor:
    """The scale of each element's error: its magnitude, plus that of its neighbours.

    Rounding errors grow with a sum's terms, even where those cancel. The root mean square of the
    element's row or column stands for them, so a model's outlier channels raise no alarm.
    """
    squares = expected.square().nan_to_num_(posinf=0)
    typical = torch.maximum(squares.mean(0, keepdim=True), squares.mean(1, keepdim=True))
    return typical.sqrt_().add_(expected.abs()).clamp_(min=_SMALLEST_SIZE)


def error_of(actual: Tensor, expected: Tensor, sizes: Tensor) -> float:
    """The largest relative error, but for where weights hold a NaN or a term may overflow."""
    errors = (actual.to(expected.device) - expected).abs_().div_(sizes)
    return float(errors.where(sizes < torch.finfo(actual.dtype).max / _HEADROOM, 0).max())


def compare(
    actual: Tensor, expected: Tensor, tolerance: float, sizes: Tensor | None = None
) -> None:
    """Compare two matrices, of which `expected` is float32."""
    error = error_of(actual, expected, sizes_of(expected) if sizes is None else sizes)
    if not error < float("inf"):
        raise _Mismatch("it gives NaN or infinity where the reference does not")
    if error > tolerance:
        raise _Mismatch(f"it is {error:.1%} off the reference, and may be {tolerance:.2%} off")


def compare_exactly(actual: Tensor, expected: Tensor, what: str) -> None:
    if not torch.equal(actual := actual.to(expected.device), expected):
        count = int((actual != expected).sum())
        raise _Mismatch(f"{count} of {expected.numel()} {what} differ from the reference's")
