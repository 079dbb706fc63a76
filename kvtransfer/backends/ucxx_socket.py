"""The only file that touches ucxx: one end of a two-sided UCX connection over TCP.

It uses the bindings beneath ucxx's asyncio layer, which polls while idle and whose listener binds
every address. Each end has a UCX worker and a thread to itself, so a frozen peer holds up no other,
and the thread drives that worker only while a call is waiting.

It uses UCX's streams, not its tags. They never turn to rendezvous, whose emulated reads can crash
their target, and closing a stream ends a receive that is half done.
"""

import asyncio
import contextlib
import ctypes
import functools
import importlib
import importlib.util
import os
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

import numpy as np

from splitserve.v1.kv_transfer_pb2 import SocketState, UcxxEnd

from ...core.utils.errors import first_line
from ..layout.transport import TransferError
from . import cuda_builds
from .interfaces import interface_with, listening_sockets

NOT_INSTALLED = f"ucxx is not installed (on Linux: {cuda_builds.how_to_install_ucxx()})"

_LONGEST_WAIT_MS = 20  # between looks at whether to give up; traffic ends the wait at once
_CONFIG = {  # the user's own UCX_* variables stand
    "TLS": "tcp",
    "RCACHE_ENABLE": "n",  # it needs the hooks that are left out below
    "KEEPALIVE_INTERVAL": "inf",  # an idle end would not answer, and gRPC watches the peer
    "TCP_BRIDGE_ENABLE": "y",
    "TCP_TX_SEG_SIZE": "256K",
    "TCP_RX_SEG_SIZE": "256K",
    "TCP_TX_BUFS_GROW": "2",
    "TCP_RX_BUFS_GROW": "2",
}
_loading = threading.Lock()


def is_installed() -> bool:
    """This does not load ucxx, which takes half a second and 30 MB."""
    return importlib.util.find_spec("ucxx") is not None


@functools.cache
def _bindings() -> Any:
    cuda_builds.turn_off_memtype_cache()
    before = set(os.environ)
    # Or this second copy of UCX would patch mmap's code while other threads run it.
    os.environ.setdefault("UCX_MEM_MMAP_HOOK_MODE", "none")
    try:
        module, arrays = (importlib.import_module(f"ucxx._lib.{n}") for n in ("libucxx", "arr"))
        library = importlib.import_module("libucxx").load_library()
    finally:  # ucxx sets some too, which NIXL's later agents must not inherit
        for name in set(os.environ) - before:
            if name.startswith("UCX_"):
                del os.environ[name]
    # An endpoint and the requests that its closing cut short hold each other, and so the worker and
    # its sockets, until Endpoint::getCancelingSize is called. Python has no binding for that.
    drop = library["_ZNK4ucxx8Endpoint16getCancelingSizeEv"]
    return SimpleNamespace(**vars(module), Array=arrays.Array, drop_ended_requests=drop)


class UcxxSocket:
    """A stream of bytes each way. Every method but `close` raises `TransferError`.

    After a call has failed or been cancelled, only `close` may follow.
    """

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="ucxx")
        self._is_closing = False
        self._worker: Any = None
        self._endpoint: Any = None
        self._in_flight: list[tuple[Any, Any]] = []  # requests, and the memory that they point to

    async def listen(self, ip: str) -> UcxxEnd:
        """Returns what the peer needs, which must reach nobody else."""
        return await self._call(self._listen, ip)

    async def connect(self, peer: UcxxEnd) -> None:
        await self._call(self._connect, peer)

    async def send(self, messages: Sequence[np.ndarray]) -> None:
        """The last bytes may not leave until a later call, so end by receiving an answer."""
        await self._call(self._send, messages)

    async def receive(self, messages: Sequence[np.ndarray]) -> None:
        """Bytes may go on arriving until `close` has returned, even if this is cancelled."""
        await self._call(self._receive, messages)

    async def close(self) -> None:
        """It never waits for the peer, and it finishes even when cancelled."""
        self._is_closing = True
        closed = asyncio.wrap_future(self._thread.submit(self._close))
        self._thread.shutdown(wait=False)
        was_cancelled = False
        while not closed.done():
            try:
                await asyncio.shield(closed)
            except asyncio.CancelledError:
                was_cancelled = True
        if was_cancelled:
            raise asyncio.CancelledError

    async def _call(self, function: Callable[[Any], Any], argument: Any) -> Any:
        def run() -> tuple[Any, str | None]:
            try:
                return function(argument), None
            except Exception as error:  # as text, since a traceback would keep UCX's objects alive
                is_ours = isinstance(error, TransferError)
                return None, str(error) if is_ours else f"ucxx failed: {first_line(error)}"

        result, problem = await asyncio.wrap_future(self._thread.submit(run))
        if problem is not None:
            raise TransferError(problem)
        return result

    def _listen(self, ip: str) -> UcxxEnd:
        with _loading:  # which changes the environment for a moment
            self._ucx = _bindings()
            wanted = _CONFIG | {"TCP_AF_PRIO": "inet6" if ":" in ip else "inet"}
            config = {key: value for key, value in wanted.items() if f"UCX_{key}" not in os.environ}
            if "UCX_NET_DEVICES" not in os.environ:
                config["NET_DEVICES"] = interface_with(ip)
        ucx, others = self._ucx, listening_sockets()
        context = ucx.UCXContext(config, (ucx.Feature.STREAM, ucx.Feature.WAKEUP))
        self._worker = ucx.UCXWorker(context)
        self._worker.init_blocking_progress_mode()
        address = self._worker.address.tobytes()
        # UCX does not say which port it took, but its address holds it.
        ours = [s for s in listening_sockets() - others if s[1].to_bytes(2) in address]
        ip, port = min(ours, default=(ip, 0))
        return UcxxEnd(socket=SocketState(ip=ip, port=port), address=address)

    def _connect(self, peer: UcxxEnd) -> None:
        address = self._ucx.UCXAddress.create_from_buffer(peer.address)
        self._endpoint = self._worker.create_endpoint_from_worker_address(address, True)

    def _send(self, messages: Sequence[np.ndarray]) -> None:
        self._complete(self._endpoint.stream_send, messages)

    def _receive(self, messages: Sequence[np.ndarray]) -> None:
        self._complete(self._endpoint.stream_recv, messages)

    def _complete(self, post: Callable[[Any], Any], messages: Sequence[np.ndarray]) -> None:
        for message in messages:
            self._endpoint.raise_on_error()  # or the request would never end
            self._in_flight.append((post(self._ucx.Array(message)), message))
        for request, _ in self._in_flight:
            while not request.completed:
                if self._is_closing:
                    raise TransferError("the connection was closed")
                self._worker.progress_worker_event(_LONGEST_WAIT_MS)
            request.check_error()
        self._in_flight.clear()

    def _close(self) -> None:
        if self._endpoint is not None:
            with contextlib.suppress(Exception):  # nothing drives the worker again, come what may
                self._endpoint.close_blocking()  # by force, which ends its requests
                self._worker.progress()
                self._ucx.drop_ended_requests(ctypes.c_void_p(self._endpoint.ucxx_ptr))
                self._worker.cancel_inflight_requests()
        self._endpoint = self._worker = None
        self._in_flight.clear()
