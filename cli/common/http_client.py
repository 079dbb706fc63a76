"""A small HTTP client for `chat`, `status` and `doctor`."""

import contextlib
import http.client
import json
import ssl
import urllib.error
import urllib.request
from collections.abc import Iterator
from typing import Any

from ...core.security.keys import Kind, read_key, variable_of
from ...core.security.tls import client_context, client_tls_files
from ...core.utils.errors import SetupError, first_line


class Refused(SetupError):
    """The router answered, with an error."""


@contextlib.contextmanager
def call_router(url: str, route: str, body: Any = None) -> Iterator[http.client.HTTPResponse]:
    """GET, or POST if there is a body. `url` may lack its scheme, or end in /v1."""
    base = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    data = None if body is None else json.dumps(body).encode()
    context = client_context(*client_tls_files()) if base.startswith("https:") else None
    kind: Kind = "admin" if route.startswith("/admin") else "API"
    key = read_key(kind).first or (read_key("admin").first if route == "/cluster_info" else None)
    try:
        request = urllib.request.Request(base + route, data, {"content-type": "application/json"})
        if key:
            request.add_unredirected_header("authorization", f"Bearer {key}")
        timeout_s = 10 if body is None else None
        with _open(request, timeout_s, context) as response:
            yield response
    except urllib.error.HTTPError as error:
        try:
            message = json.load(error)["error"]["message"]
        except (ValueError, KeyError, TypeError):
            message = f"{base} answered {error.code} {error.reason}. Is it a splitserve router?"
        if error.code == 401:
            message += f" Set {variable_of(kind)}."
        raise Refused(message) from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        cause = getattr(error, "reason", None) or first_line(error)
        raise SetupError(
            f"No router answers at {base} ({cause}). `splitserve up` starts one."
        ) from None


def _open(
    request: urllib.request.Request, timeout_s: float | None, context: ssl.SSLContext | None
) -> Any:
    """Also returns an admin call's 502, whose usual body says which worker failed and why."""
    try:
        return urllib.request.urlopen(request, timeout=timeout_s, context=context)
    except urllib.error.HTTPError as error:
        if error.code == 502 and "x-request-id" in error.headers and "/admin/" in request.selector:
            return error
        raise
