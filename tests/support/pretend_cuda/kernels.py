"""Triton's launches. The interpreter's loads and stores say which bytes each one touches."""

import threading
from unittest import mock

import numpy as np
from torch import Tensor
from triton.runtime import interpreter

from .card import fail, process, thread
from .memory import HOST, Spans, allocation_of, place_of
from .tensors import modes_off, submit

_LINE_BITS = 6  # torch aligns every storage to 64 bytes, so no two share a line

_interpret = interpreter.InterpretedFunction.run
_builder = interpreter.interpreter_builder
_one_at_a_time = threading.Lock()


def launch(kernel, *args, grid, warmup, **constants):
    """In place of `InterpretedFunction.run`."""
    with modes_off():
        if any(isinstance(x, Tensor) and place_of(x) == HOST for x in args):
            fail(f"{kernel.__name__} is given pageable host memory")
        submit(Launch(kernel, grid), args, constants)


class Launch:
    def __init__(self, kernel, grid):
        self.name, self._kernel, self._grid = kernel.__name__, kernel, grid

    def shapes(self, args, constants):
        return None

    def __call__(self, stream, args, constants):
        tensors = [x for x in args if isinstance(x, Tensor) and x.numel()]
        if not all(x.untyped_storage().nbytes() for x in tensors):
            fail(f"{self.name} is given memory that has been released")
        if not process.card.has_data or thread.skips_kernels:
            return
        storages = {x.untyped_storage().data_ptr(): x for x in tensors}
        for is_write, lines in enumerate(self._run(args, constants)):
            num_inflight = 0
            for address, tensor in storages.items():
                end = address + tensor.untyped_storage().nbytes()
                own = lines[slice(*np.searchsorted(lines, [address, end]))] - address
                num_inflight += len(own)
                if len(own) and (allocation := allocation_of(tensor)):
                    spans = Spans(own, own + (1 << _LINE_BITS))
                    allocation.touch(stream, spans, is_write, self.name)
            if num_inflight < len(lines):
                fail(f"{self.name} {'writes' if is_write else 'reads'} outside its arguments")

    def _run(self, args, constants):
        """Returns the addresses of the lines that it read, and of those that it wrote."""
        loaded, stored = [], []
        load, store = type(_builder).create_masked_load, type(_builder).create_masked_store

        def note_load(pointers, mask, *rest):
            loaded.append(pointers.data[mask.data.astype(bool)])
            return load(_builder, pointers, mask, *rest)

        def note_store(pointers, values, mask, *rest):
            stored.append(pointers.data[mask.data.astype(bool)])
            return store(_builder, pointers, values, mask, *rest)

        noting = {"create_masked_load": note_load, "create_masked_store": note_store}
        with _one_at_a_time, mock.patch.dict(vars(_builder), noting), np.errstate(all="ignore"):
            _interpret(self._kernel, *args, grid=self._grid, warmup=False, **constants)
        return _lines_of(loaded), _lines_of(stored)


def _lines_of(addresses):
    lines = np.concatenate([np.empty(0, np.uint64), *addresses]).view(np.int64) >> _LINE_BITS
    return np.unique(lines[np.diff(lines, prepend=-1) != 0]) << _LINE_BITS
