"""Giving tensors' memory back to the system, while the tensors and their views live on."""

import ctypes
import gc
import mmap
import os
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

import torch
from torch import Tensor

from ..core.utils.heap import return_free_heap


class ReleasedMemory:
    """Until `reacquire`, nothing may touch the tensors, or any that share their storage."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        storages = {(s := tensor.untyped_storage()).data_ptr(): s for tensor in tensors}
        self._sizes = [(storage, storage.nbytes()) for storage in storages.values()]
        for storage, size_bytes in self._sizes:
            if storage.resizable():
                storage.resize_(0)
            else:
                drop_pages(storage.data_ptr(), size_bytes)
        _return_spare_memory()

    def reacquire(self) -> None:
        """Allocate all of them again, or none. Their content is gone, and addresses may be new."""
        resizable = [(storage, size) for storage, size in self._sizes if storage.resizable()]
        try:
            for storage, size_bytes in resizable:
                storage.resize_(size_bytes)
        except RuntimeError:
            for storage, _ in resizable:
                storage.resize_(0)
            _return_spare_memory()
            raise


class TensorBackup:
    """A copy of contiguous tensors: in host memory for a GPU's, and in a file for the host's.

    The file has no name, so it goes with the process. Making one raises `OSError`.
    """

    def __init__(self, tensors: list[Tensor], folder: Callable[[], Path]) -> None:
        self._tensors = tensors
        self._copies = [tensor.cpu() for tensor in tensors if not tensor.is_cpu]
        self._file = None
        if self._copies:
            return
        self._file = file = tempfile.TemporaryFile(dir=folder())  # noqa: SIM115
        file.writelines(map(_bytes_of, tensors))
        file.flush()
        os.fsync(file.fileno())  # a full disk must show now, and only clean pages can be dropped
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)

    def restore(self) -> None:
        if self._file is None:
            for tensor, copy in zip(self._tensors, self._copies, strict=True):
                tensor.copy_(copy)
            return
        self._file.seek(0)
        for tensor in self._tensors:
            if self._file.readinto(_bytes_of(tensor)) != tensor.nbytes:
                raise OSError("the file of released weights has been cut short")
        self._file.close()


def _bytes_of(tensor: Tensor) -> memoryview:
    """A view that avoids numpy, after which torch would no longer resize the storage."""
    assert tensor.is_contiguous()
    return memoryview((ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr()))


def drop_pages(address: int, size_bytes: int) -> None:
    """They keep their addresses, and come back as zeros, or from their file, when touched."""
    start = address + -address % mmap.PAGESIZE
    length = (address + size_bytes - start) // mmap.PAGESIZE * mmap.PAGESIZE
    if length > 0:
        libc, span = ctypes.CDLL(None), (ctypes.c_void_p(start), ctypes.c_size_t(length))
        libc.munlock(*span)
        libc.madvise(*span, mmap.MADV_DONTNEED)


def _return_spare_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    return_free_heap()
