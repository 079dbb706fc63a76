"""Passes keys on to the servers on Ray's nodes. Importing this does not need Ray."""

import os
import secrets
from pathlib import Path
from typing import get_args

from ...core.config.settings import Settings
from ...core.security.keys import Kind, read_key, variable_of
from ...core.utils.errors import SetupError

Variables = dict[str, str | None]
"""Environment variables. None removes one that a node has."""

_HUB_TOKEN = "HF_TOKEN"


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
        is_guarded = read_key("API") or read_key("admin") or _has_tls(settings)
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


def _has_tls(settings: Settings) -> bool:
    servers = settings.router, *settings.workers.values()
    return bool(settings.router.tls.cert_file) or any(s.cluster_tls.ca_file for s in servers)


def _use_files(name: str) -> str:
    return f"Set {name}_FILE instead, to a file that every node has at that path"


def _in_the_clear(secret: str, hint: str) -> SetupError:
    return SetupError(
        f"{secret} would cross Ray's connections in the clear. {hint}. Or turn on Ray's TLS "
        "(RAY_USE_TLS=1), or if the network is trusted, add --insecure."
    )
