"""Converting between numpy arrays and the `Tensor` message."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from splitserve.v1.tensor_pb2 import Tensor

_FLOAT32 = np.dtype("<f4")
ELEMENT_TYPES = {
    "float32": _FLOAT32,
    "float16": np.dtype("<f2"),
    "bfloat16": np.dtype("<u2"),  # as its bits
    "int32": np.dtype("<i4"),
}
FLOAT_TYPES = ("float32", "float16", "bfloat16")


def to_tensor(values: ArrayLike) -> Tensor:
    return with_elements("float32", values)


def as_tensor(values: Tensor | ArrayLike, dtype: str | None = None) -> Tensor:
    """The default dtype is float32, unless the values are float16 already."""
    if isinstance(values, Tensor):
        return values
    array = np.asarray(values)
    return with_elements(dtype or ("float16" if array.dtype == np.float16 else "float32"), array)


def from_tensor(tensor: Tensor) -> NDArray[np.float32]:
    """A tensor of any of `FLOAT_TYPES`, as float32."""
    elements = elements_of(tensor)
    if tensor.dtype == "bfloat16":
        return (elements.astype("<u4") << 16).view(_FLOAT32)
    return elements.astype(_FLOAT32, copy=False)


def elements_of(tensor: Tensor) -> NDArray[Any]:
    return np.frombuffer(tensor.data, ELEMENT_TYPES[tensor.dtype]).reshape(tensor.shape[:])


def with_elements(dtype: str, elements: ArrayLike) -> Tensor:
    array = np.asarray(elements, ELEMENT_TYPES[dtype])
    return Tensor(dtype=dtype, shape=array.shape, data=array.tobytes())


def has_shape(tensor: Tensor, *shape: int) -> bool:
    size_bytes = math.prod(shape) * _FLOAT32.itemsize
    return (tensor.dtype, tuple(tensor.shape), len(tensor.data)) == ("float32", shape, size_bytes)
