"""The only file that touches NIXL.

It uses the private bindings, because the public wrapper makes the progress thread spin a core.
"""

import contextlib
import functools
import importlib
import itertools
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from splitserve.v1.kv_transfer_pb2 import MemoryRegion, NixlMemory

from ...core.utils.errors import first_line
from ..layout.plan import Piece, Region
from ..layout.transport import TransferError
from . import cuda_builds

_PROGRESS_DELAY_US = 100_000  # the longest sleep; traffic wakes the thread at once
_ON_A_GPU = {
    "UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on",  # or UCX reads between GPUs only over NVLink
    # Or a destination keeps a source's pool mapped, and so allocated, after it is released or dead.
    "UCX_CUDA_IPC_CACHE": "n",
}


def keep_ucx_on_loopback(is_pool_on_host: bool = False) -> None:
    """Call before the first agent is made. The user's own choice of devices stands."""
    if os.environ.setdefault("UCX_NET_DEVICES", "lo") == "lo" and is_pool_on_host:
        # They take 0.4 s to install, and only keep a device's cached registrations right.
        os.environ.setdefault("UCX_MEM_MMAP_HOOK_MODE", "none")


@functools.cache
def _bindings() -> Any:
    if (major := cuda_builds.installed_nixl_major()) is None:
        advice = cuda_builds.how_to_install_nixl()
        raise TransferError(f"NIXL is not installed (on Linux: {advice})")
    cuda_builds.turn_off_memtype_cache()
    return importlib.import_module(f"nixl_cu{major}._bindings")


@contextlib.contextmanager
def _translated_errors() -> Iterator[None]:
    try:
        yield
    except TransferError:
        raise
    except Exception as error:  # NIXL's exceptions have no base class of their own
        raise TransferError(f"NIXL failed: {first_line(error)}") from None


def describe_region(region: Region) -> MemoryRegion:
    return MemoryRegion(
        address=region.data_ptr(),
        num_blocks=len(region),
        block_size_bytes=region.shape[1],
        gpu_index=region.device.index if region.is_cuda else None,
    )


@dataclass(frozen=True)
class Remote:
    name: str
    regions: list[MemoryRegion]
    block_lists: list[int]  # a prepared descriptor list for each group


class NixlAgent:
    """A UCX agent with some regions registered. Every method raises `TransferError`."""

    @_translated_errors()
    def __init__(self, name: str, regions: list[Region], has_progress_thread: bool) -> None:
        self._gpu = next((region.device for region in regions if region.is_cuda), None)
        for variable, value in _ON_A_GPU.items() if self._gpu is not None else ():
            os.environ.setdefault(variable, value)
        self._nixl = nixl = _bindings()
        config = nixl.nixlAgentConfig()
        config.useProgThread = has_progress_thread
        config.pthrDelay = _PROGRESS_DELAY_US
        config.useListenThread = False
        config.captureTelemetry = False
        config.syncMode = nixl.NIXL_THREAD_SYNC_RW
        self._nixl_agent = nixl.nixlAgent(name, config)
        self._backends = [self._agent.createBackend("UCX", {"ucx_error_handling_mode": "peer"})]
        self.regions = regions  # they must outlive the agent
        self._block_lists: dict[int, int] = {}  # by the region's address
        for region in map(describe_region, regions):
            size_bytes = region.num_blocks * region.block_size_bytes
            spans = [(region.address, size_bytes, region.gpu_index, "")]
            self._agent.registerMem(nixl.nixlRegDList(self._segment(region), spans), self._backends)
            self._block_lists[region.address] = self._prepare(nixl.NIXL_INIT_AGENT, region)
        self._remote_names: set[str] = set()

    @_translated_errors()
    def describe(self) -> NixlMemory:
        """This opens all of the regions, so it may go to workers but never to a client."""
        metadata = self._agent.getLocalMD()
        return NixlMemory(agent_metadata=metadata, regions=map(describe_region, self.regions))

    @_translated_errors()
    def connect(self, memory: NixlMemory) -> Remote:
        name = self._agent.loadRemoteMD(memory.agent_metadata).decode()
        if name in self._remote_names:  # closing that connection would close this one too
            raise TransferError(f"an earlier connection to {name} is still closing")
        block_lists = [self._prepare(name, region) for region in memory.regions]
        self._remote_names.add(name)
        return Remote(name, list(memory.regions), block_lists)

    def disconnect(self, remote: Remote) -> None:
        # NIXL has dropped a dead peer by itself, and complains if it is told to again.
        with contextlib.suppress(TransferError), _translated_errors():
            for block_list in remote.block_lists:
                self._agent.releasedDlistH(block_list)
            self._agent.invalidateRemoteMD(remote.name)
        self._remote_names.discard(remote.name)

    @_translated_errors()
    def notify(self, remote: Remote) -> None:
        self._agent.genNotif(remote.name, "wired", self._backends)

    @_translated_errors()
    def make_progress(self) -> bool:
        """Drive an agent that has no progress thread. Returns whether a notification came."""
        return bool(self._agent.getNotifs({}, self._backends))

    @_translated_errors()
    def post_read(self, remote: Remote, destination: Region, pieces: list[Piece]) -> int:
        """Start reading pieces of one group. On one host this blocks for the whole copy."""
        group = pieces[0].group
        nixl, ours, theirs = self._nixl, describe_region(destination), remote.regions[group]
        size = ours.block_size_bytes
        is_whole = all(p.size_bytes == size and not p.destination_offset for p in pieces)
        if is_whole and size == theirs.block_size_bytes:
            local = (self._block_lists[ours.address], [p.destination_block for p in pieces])
            far = (remote.block_lists[group], [p.source_block for p in pieces])
            handle = self._agent.makeXferReq(nixl.NIXL_READ, *local, *far, "", self._backends)
        else:
            table = np.fromiter(itertools.chain(*pieces), np.int64).reshape(len(pieces), -1)
            _, source, source_offset, to, to_offset, sizes = table.T
            lists = (
                self._descriptors(ours, to, to_offset, sizes),
                self._descriptors(theirs, source, source_offset, sizes),
            )
            handle = self._agent.createXferReq(
                nixl.NIXL_READ, *lists, remote.name, "", self._backends
            )
        try:
            self._agent.postXferReq(handle, "")
        except Exception:
            self.release(handle)
            raise
        return handle

    @_translated_errors()
    def is_done(self, handle: int) -> bool:
        return self._agent.getXferStatus(handle) == self._nixl.NIXL_SUCCESS

    def release(self, handle: int) -> None:
        """This does not stop a read: its bytes may still arrive."""
        with contextlib.suppress(TransferError), _translated_errors():
            self._agent.releaseXferReq(handle)

    def close(self) -> None:
        self._enter_cuda_context()
        del self._nixl_agent

    @property
    def _agent(self) -> Any:
        self._enter_cuda_context()
        return self._nixl_agent

    def _enter_cuda_context(self) -> None:
        """A new thread has none. UCX would then find no path between GPUs, or crash."""
        if self._gpu is not None:
            torch.cuda.set_device(self._gpu)

    def _prepare(self, agent_name: str, region: MemoryRegion) -> int:
        blocks = self._descriptors(region, np.arange(region.num_blocks), 0, region.block_size_bytes)
        return self._agent.prepXferDlist(agent_name, blocks, self._backends)

    def _descriptors(
        self, region: MemoryRegion, blocks: np.ndarray, offsets: ArrayLike, sizes: ArrayLike
    ) -> Any:
        rows = np.empty((len(blocks), 3), np.uint64)
        rows[:, 0] = np.add(region.address + blocks * region.block_size_bytes, offsets)
        rows[:, 1], rows[:, 2] = sizes, region.gpu_index
        return self._nixl.nixlXferDList(self._segment(region), rows)

    def _segment(self, region: MemoryRegion) -> Any:
        return self._nixl.VRAM_SEG if region.HasField("gpu_index") else self._nixl.DRAM_SEG
