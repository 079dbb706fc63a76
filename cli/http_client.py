"""The little HTTP that `chat` and `status` need."""

import contextlib
import http.client
import json
import urllib.error
import urllib.request
from collections.abc import Iterator
from typing import Any

from ..core.errors import SetupError, first_line


class Refused(SetupError):
    """The router answered, with an error."""


@contextlib.contextmanager
def call_router(url: str, route: str, body: Any = None) -> Iterator[http.client.HTTPResponse]:
    """GET, or POST if there is a body. `url` may lack its scheme, or end in /v1."""
    base = (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")
    data = None if body is None else json.dumps(body).encode()
    try:
        request = urllib.request.Request(base + route, data, {"content-type": "application/json"})
        with urllib.request.urlopen(request, timeout=10 if body is None else None) as response:
            yield response
    except urllib.error.HTTPError as error:
        try:
            message = json.load(error)["error"]["message"]
        except (ValueError, KeyError, TypeError):
            message = f"{base} answered {error.code} {error.reason}. Is it a splitserve router?"
        raise Refused(message) from None
    except (OSError, ValueError, http.client.HTTPException) as error:
        cause = getattr(error, "reason", None) or first_line(error)
        raise SetupError(
            f"No router answers at {base} ({cause}). `splitserve up` starts one."
        ) from None
