"""Checking a request's key, before its body is read. A route needs one unless it is listed here."""

from urllib.parse import urlsplit

from starlette.types import ASGIApp, Receive, Scope, Send

from ...core.errors import RequestError
from ...core.monitor import Monitor
from ...core.network import is_loopback
from ..access import RouterAccess, needs_admin_key
from .reading import Upload

_OPEN_ROUTES = ("/", "/health", "/version")
_VIEWING_ROUTES = (
    "/cluster_info",
    "/health_generate",
    "/iteration_stats",
    "/kv_cache_events",
    "/metrics",
    "/perf_metrics",
)


def with_keys(app: ASGIApp, access: RouterAccess, monitor: Monitor) -> ASGIApp:
    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            _check(access, scope["path"], dict(scope["headers"]))
        except RequestError as error:
            monitor.count_refusal(error)
            await Upload(scope, receive).refuse(error, send)
        else:
            await app(scope, receive, send)

    return guarded


def _check(access: RouterAccess, path: str, headers: dict[bytes, bytes]) -> None:
    authorization = headers.get(b"authorization", b"")
    if path.startswith("/admin"):
        access.check_admin(authorization)
        if not access.admin_key and not _is_local(headers):
            raise needs_admin_key("from another site, or through a proxy,")
    elif path in _VIEWING_ROUTES:
        access.check_viewer(authorization)
    elif path not in _OPEN_ROUTES:
        is_enough = access.api_key.admits(authorization)  # Anthropic's clients may send both
        access.check_client(
            authorization if is_enough else headers.get(b"x-api-key", authorization)
        )


def _is_local(headers: dict[bytes, bytes]) -> bool:
    """Any web page can make a browser post to loopback, but not hide where the page is from."""
    host, origin = (headers.get(name, b"").decode("latin-1") for name in (b"host", b"origin"))
    try:
        is_own_page = not origin or urlsplit(origin).netloc == host
        is_forwarded = b"forwarded" in headers or b"x-forwarded-for" in headers
        return (
            is_own_page and not is_forwarded and is_loopback(urlsplit(f"//{host}").hostname or "")
        )
    except ValueError:
        return False
