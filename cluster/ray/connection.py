"""Joining a Ray cluster within a time limit. Importing this does not need Ray."""

import atexit
import contextlib
import logging
import os
import socket
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from importlib.util import find_spec

from ...core.utils.errors import SetupError
from ...core.utils.network import split_address

_NAMESPACE = "splitserve"
_RETRY_S = 0.25
_ON_A_NODE = "Run this on one of its nodes, such as the head."


@contextlib.contextmanager
def joined(address: str, timeout_s: float) -> Iterator[None]:
    """Ray removes whatever was made inside the block when this process ends, however it ends."""
    if find_spec("ray") is None:
        raise SetupError("--ray needs Ray. Install it with `pip install 'splitserve[ray]'`.")
    if address != "auto":
        _wait_for_port(address, timeout_s)
    import ray

    outcome = Future[None]()

    def join() -> None:
        try:
            ray.init(
                address, namespace=_NAMESPACE, log_to_driver=False, logging_level=logging.CRITICAL
            )
        except Exception as error:
            outcome.set_exception(error)
        else:
            outcome.set_result(None)

    threading.Thread(target=join, daemon=True).start()  # Ray would keep trying for minutes
    try:
        error = outcome.exception(timeout_s)
    except TimeoutError:
        problem = f"Could not join a Ray cluster at {address} within {timeout_s:g} s."
        raise SetupError(f"{problem} Is that its head's --port? {_ON_A_NODE}") from None
    finally:
        if not outcome.done():  # Ray's own exit handler would wait for the thread
            atexit.register(os._exit, 1)
    if error is not None:
        cause = " ".join(str(error.__cause__ or error).split()).rstrip(".")
        hint = f" {_ON_A_NODE}" if "No node info found" in cause else ""
        raise SetupError(f"Cannot join the Ray cluster at {address}: {cause}.{hint}")
    try:
        yield
    finally:
        ray.shutdown()


def _wait_for_port(address: str, timeout_s: float) -> None:
    """Wait until something listens there. Ray would not say why it cannot connect."""
    try:
        host_and_port = split_address(address)
    except ValueError:
        raise SetupError(
            f"--ray takes the HOST:PORT of a cluster's head, or auto, not {address!r}. {_ON_A_NODE}"
        ) from None
    deadline = time.monotonic() + timeout_s
    while True:
        try:
            left_s = max(_RETRY_S, deadline - time.monotonic())
            socket.create_connection(host_and_port, left_s).close()
            return
        except OSError as error:
            if time.monotonic() > deadline:
                raise SetupError(
                    f"No Ray cluster answered at {address} within {timeout_s:g} s "
                    f"({error.strerror or error}). `ray start --head` starts one."
                ) from None
        time.sleep(_RETRY_S)
