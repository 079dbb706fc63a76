"""Joins a Ray cluster in a time limit, and passes keys to it. Importing this does not need Ray."""

import atexit
import contextlib
import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future
from importlib.util import find_spec
from pathlib import Path
from typing import get_args

from ...core.config.settings import Settings
from ...core.security.keys import Kind, read_key, variable_of
from ...core.utils.errors import SetupError
from ...core.utils.network import split_address

_NAMESPACE = "splitserve"
_RETRY_S = 0.25
_ON_A_NODE = "Run this on one of its nodes, such as the head."
Variables = dict[str, str | None]
"""Environment variables. None removes one that a node has."""

_HUB_TOKEN = "HF_TOKEN"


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


def gather_secrets(settings: Settings, insecure: bool) -> Variables:
    """Without Ray's TLS or `insecure`, a node is told only which of its files to read."""
    may_send = insecure or os.environ.get("RAY_USE_TLS", "").lower() in ("1", "true")
    variables: Variables = {}
    for kind in get_args(Kind):
        variables |= _pass_on(kind, may_send)
    if token := os.environ.get(_HUB_TOKEN):
        if not may_send:
            raise _in_the_clear(_HUB_TOKEN, "Unset it, and run `hf auth login` on every node")
        variables[_HUB_TOKEN] = token
    if not read_key("cluster"):  # workers listen on their nodes' addresses, so they need one
        name = variable_of("cluster")
        # A fleet that has none of these takes anyone's requests, and sends them in the clear.
        servers = settings.router, *settings.workers.values()
        has_tls = settings.router.tls.cert_file or any(s.cluster_tls.ca_file for s in servers)
        is_guarded = read_key("API") or read_key("admin") or has_tls
        if is_guarded and not may_send:
            raise _in_the_clear("The cluster key that `up` makes up", _use_files(name))
        variables[name] = secrets.token_urlsafe()
    return variables


def _pass_on(kind: Kind, may_send: bool) -> Variables:
    """Passes a key's whole text or its file on, with each key's tenant and weight."""
    read_key(kind)  # to refuse a bad one here, and only once
    name = variable_of(kind)
    text, path = os.environ.get(name) or None, os.environ.get(f"{name}_FILE") or None
    if text and not may_send:
        raise _in_the_clear(name, _use_files(name))
    if path and may_send:
        text, path = Path(path).read_text(encoding="utf-8-sig", errors="replace"), None
    return {name: text, f"{name}_FILE": path and str(Path(path).absolute())}


def _use_files(name: str) -> str:
    return f"Set {name}_FILE instead, to a file that every node has at that path"


def _in_the_clear(secret: str, hint: str) -> SetupError:
    return SetupError(
        f"{secret} would cross Ray's connections in the clear. {hint}. Or turn on Ray's TLS "
        "(RAY_USE_TLS=1), or if the network is trusted, add --insecure."
    )
