"""Between numpy's arrays and the `Tensor` message."""

import math

import numpy as np
from numpy.typing import ArrayLike, NDArray

from splitserve.v1.tensor_pb2 import Tensor

_FLOAT32 = np.dtype("<f4")


def to_tensor(values: ArrayLike) -> Tensor:
    array = np.asarray(values, _FLOAT32)
    return Tensor(dtype="float32", shape=array.shape, data=array.tobytes())


def from_tensor(tensor: Tensor) -> NDArray[np.float32]:
    return np.frombuffer(tensor.data, _FLOAT32).reshape(tensor.shape[:])


def has_shape(tensor: Tensor, *shape: int) -> bool:
    size_bytes = math.prod(shape) * _FLOAT32.itemsize
    return (tensor.dtype, tuple(tensor.shape), len(tensor.data)) == ("float32", shape, size_bytes)
