"""Protects an HTTP server that has no key from cross-site requests and DNS rebinding.

Any page can make a browser post to any address, and can read the replies once it has pointed its
own name there. But it cannot hide its origin, or the host name that it used.
"""

import re
import socket
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase

from grpc import StatusCode

from ..utils.errors import RequestError, SetupError
from ..utils.network import is_name

Headers = Mapping[bytes, bytes]

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)(?:%[\w.%-]+)?\]|([\w.-]+?)\.?)(?::\d*)?", re.ASCII)
_PATTERN = re.compile(r"\*|(\*\.)?[\w.-]+", re.ASCII)


class OriginCheck:
    def __init__(
        self,
        own_hosts: Sequence[str],
        allowed_hosts: Sequence[str],
        needs_certificates: bool,
        cors_origins: Sequence[str] | None = None,
    ) -> None:
        """`cors_origins` is None for a server that has no such setting."""
        machine = socket.gethostname()
        own = "localhost", "*.localhost", *own_hosts, machine, machine.partition(".")[0]
        self._hosts = [name.lower().rstrip(".") for name in (*own, *map(_pattern, allowed_hosts))]
        self._needs_certificates = needs_certificates
        self._origins = cors_origins

    def check(self, headers: Headers) -> None:
        if not self._needs_certificates:  # a page that has rebound its name fails the handshake
            self._check_host(headers)
        self._check_origin(headers)

    def _check_host(self, headers: Headers) -> None:
        """Any IP address is accepted, since only a name can be rebound."""
        name = host_of(headers)
        if b"host" not in headers or not is_name(name):
            return
        if not any(fnmatchcase(name, pattern) for pattern in self._hosts):
            raise _forbidden(
                f"The host {_text(headers, b'host')!r:.100} is not this server's own. "
                "Call it by its address, or add the name to its allowed_hosts."
            )

    def _check_origin(self, headers: Headers) -> None:
        origin = _text(headers, b"origin")
        if is_from_another_site(headers) and {"*", origin}.isdisjoint(self._origins or ()):
            page = f"A page at {origin!r:.100}" if origin else "Another site's page"
            hint = " Add its origin to the router's cors_origins." * (self._origins is not None)
            raise _forbidden(f"{page} may not call this server.{hint}")


def host_of(headers: Headers) -> str:
    """The `Host` header without its port. Empty if it is malformed."""
    match = _HOST.fullmatch(_text(headers, b"host"))
    return match[1] or match[2] if match else ""


def is_from_another_site(headers: Headers) -> bool:
    """Whether a page of another origin made the call. Following a link does not count."""
    origin, site = _text(headers, b"origin"), _text(headers, b"sec-fetch-site")
    if site == "same-origin":  # the browser knows, even if a proxy has changed the host
        return False
    if origin:
        return origin.partition("://")[2] != _text(headers, b"host")
    return site.endswith("-site") and _text(headers, b"sec-fetch-dest") != "document"


def _pattern(allowed: str) -> str:
    if is_name(allowed) and not _PATTERN.fullmatch(allowed):
        raise SetupError(
            f"allowed_hosts cannot have {allowed!r}. Give a name with no scheme or port, such as "
            "llm.example.com or *.example.com, or * for any."
        )
    return allowed


def _text(headers: Headers, name: bytes) -> str:
    return headers.get(name, b"").decode("latin-1").lower()


def _forbidden(message: str) -> RequestError:
    return RequestError(StatusCode.PERMISSION_DENIED, message)
