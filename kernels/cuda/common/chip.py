"""What the kernels need to know of a GPU."""

from dataclasses import dataclass
from typing import Self

import torch

FIRST_WITH_FP8 = 89  # the compute capability from which Triton compiles e4m3
_SHARED_KIB = {80: 163, 90: 227, 100: 227, 103: 227}


@dataclass(frozen=True)
class Chip:
    capability: int  # 90 for compute capability 9.0
    num_multiprocessors: int

    @classmethod
    def of(cls, device: torch.device) -> Self:
        if device.type != "cuda":
            return cls(90, 8)  # few suit the interpreter, as its programs are slow
        properties = torch.cuda.get_device_properties(device)
        return cls(10 * properties.major + properties.minor, properties.multi_processor_count)

    @property
    def has_fp8(self) -> bool:
        return self.capability >= FIRST_WITH_FP8

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that a program can have."""
        return _SHARED_KIB.get(self.capability, 99) << 10
