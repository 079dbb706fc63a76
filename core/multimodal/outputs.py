"""An encoder's output, in entries that fit a message."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from splitserve.v1.media_pb2 import EncoderOutput, Grid, Media
from splitserve.v1.tensor_pb2 import Tensor

from ..protocol.checks import check_tensor
from ..utils.errors import invalid
from ..utils.tensors import to_tensor

_ENTRY_BYTES = 1 << 20


def split_into_entries(
    index: int, rows: NDArray[np.float32], grid: Grid
) -> Iterator[EncoderOutput]:
    step = max(1, _ENTRY_BYTES // rows[0].nbytes)
    for start in range(0, len(rows), step):
        part = to_tensor(rows[start : start + step])
        yield EncoderOutput(index=index, embedding=part, grid=grid if grid.rows else None)


def join_entries(entries: Iterable[EncoderOutput], param: str = "encoder_output") -> list[Media]:
    """One for each run of entries with the same index."""
    joined = []
    for _, run in itertools.groupby(entries, lambda entry: entry.index):
        first, *_ = parts = list(run)
        check_tensor(param, first.embedding, None, None)
        dtype, width = first.embedding.dtype, first.embedding.shape[1]
        for part in parts:
            check_tensor(param, part.embedding, None, width, dtypes=[dtype])
            if part.grid != first.grid:
                raise invalid(param, f"has two grids for index {first.index}")
        shape = sum(part.embedding.shape[0] for part in parts), width
        whole = Tensor(dtype=dtype, shape=shape, data=b"".join(p.embedding.data for p in parts))
        joined.append(Media(embedding=whole, grid=first.grid if first.grid.rows else None))
    return joined
