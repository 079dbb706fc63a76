"""Checking a request's key, before its body is read. A route needs one unless it is listed here."""

from starlette.types import ASGIApp, Receive, Scope, Send

from ....core.observability.monitor import Monitor
from ....core.security.origins import Headers, host_of, is_from_another_site
from ....core.serving.http_server import IS_EXEMPT
from ....core.utils.errors import RequestError
from ....core.utils.network import is_loopback
from ...frontend.access import RouterAccess, needs_admin_key
from .reading import Upload

PROBES = ("/health", "/ready", "/version")
_PAGE = "/"
_FREEING_ROUTES = ("/abort_request", "/close_session", "/admin/")  # which make room for others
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
            scope[IS_EXEMPT] = scope["path"].startswith(_FREEING_ROUTES)
            await app(scope, receive, send)

    return guarded


def _check(access: RouterAccess, path: str, headers: Headers) -> None:
    authorization = headers.get(b"authorization", b"")
    if path in PROBES:
        return
    if path.startswith("/admin"):
        access.check_admin(authorization)
        if not access.admin_key and not _is_local(headers):
            raise needs_admin_key("from another site, or through a proxy,")
        return
    if path in _VIEWING_ROUTES:
        access.check_viewer(authorization)
        if access.admin_key and access.admin_key.admits(authorization):
            return
    elif path != _PAGE:
        is_enough = access.api_key.admits(authorization)  # Anthropic's clients may send both
        access.check_client(
            authorization if is_enough else headers.get(b"x-api-key", authorization)
        )
    if not access.api_key:  # which another site's page would not have
        access.origins.check(headers)


def _is_local(headers: Headers) -> bool:
    is_forwarded = b"forwarded" in headers or b"x-forwarded-for" in headers
    return is_loopback(host_of(headers)) and not is_forwarded and not is_from_another_site(headers)
