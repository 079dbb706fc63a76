"""The ASGI app: every route, and the middleware for keys, CORS and request ids."""

from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...core.observability.monitor import Monitor
from ...core.observability.request_log import RequestLog
from ...core.protocol.requests import new_request_id
from ...core.security.origins import Headers, host_of, is_from_another_site
from ...core.serving.http_server import IS_EXEMPT
from ...core.utils.errors import RequestError, unavailable
from ...core.utils.logs import current_request_id
from ...core.utils.network import is_loopback
from ..frontend.access import RouterAccess, needs_admin_key
from ..frontend.router import Router
from .admin import routes, watches, weights
from .admin.cluster_info import describe_cluster
from .anthropic import messages
from .common.endpoint import AsgiEndpoint
from .common.errors import anthropic_body, error_body, error_response, is_anthropic_path
from .common.generation import adapter_named
from .common.parsing import Json
from .common.reading import Upload
from .dashboard.routes import monitoring_routes, page_route
from .openai import audio, completions, embeddings, responses, tokens
from .sglang import control, generate

_API_MODULES = (completions, responses, embeddings, tokens, audio, messages, generate, control)
_POST_ROUTES = {
    path: route
    for module in (*_API_MODULES, routes, watches, weights)
    for path, route in module.ROUTES.items()
}
_PROBES = ("/health", "/ready", "/version")
_PAGE = "/"
_EXEMPT_ROUTES = ("/abort_request", "/close_session", "/admin/")  # which make room for others
_VIEWING_ROUTES = (
    "/cluster_info",
    "/health_generate",
    "/iteration_stats",
    "/kv_cache_events",
    "/metrics",
    "/perf_metrics",
)


def create_app(router: Router) -> ASGIApp:
    registry = router.registry
    app = FastAPI(
        openapi_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    for path, route in _POST_ROUTES.items():
        app.router.add_route(path, AsgiEndpoint(router, route), ["POST"])  # pyright: ignore[reportArgumentType]
    app.include_router(monitoring_routes(router))
    app.router.routes.append(page_route())

    @app.get("/v1/models")
    async def list_models() -> Json:
        names = registry.model.name, *registry.model.adapters.names()
        return {"object": "list", "data": [await get_model(name) for name in names]}

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Json:
        is_adapter = adapter_named(name, registry.model) is not None
        return {
            "id": name,
            "object": "model",
            "created": registry.model.created,
            "owned_by": "splitserve",
            "parent": registry.model.name if is_adapter else None,
            "max_model_len": registry.limits().max_seq_len,
        }

    @app.get("/health")
    async def health() -> Json:
        if not router.is_ready:
            raise unavailable(router.why_not_ready())
        return {"status": "ok"}

    @app.get("/ready")
    async def ready() -> Json:
        """A paused fleet's routers must stay reachable, or no `resume` could arrive."""
        return {"status": "paused"} if router.is_holding_requests else await health()

    @app.get("/version")
    async def get_version() -> Json:
        return {"version": version("splitserve")}

    @app.get("/cluster_info")
    async def cluster_info() -> Json:
        return describe_cluster(router)

    @app.get("/iteration_stats")
    async def iteration_stats(request: Request) -> Response:
        return await watches.get_iteration_stats(router, request)

    @app.exception_handler(RequestError)
    async def refuse(request: Request, error: RequestError) -> JSONResponse:
        return error_response(error, request.scope)

    @app.exception_handler(HTTPException)
    async def refuse_route(request: Request, error: HTTPException) -> JSONResponse:
        message = f"{error.detail}: {request.method} {request.scope['path']}"
        shape = anthropic_body if is_anthropic_path(request.scope["path"]) else error_body
        return JSONResponse(shape(error.status_code, message), error.status_code, error.headers)

    @app.exception_handler(Exception)
    async def fail(request: Request, error: Exception) -> JSONResponse:
        return JSONResponse(error_body(500, "The router failed. Its log has the cause."), 500)

    guarded = with_keys(app, router.access, router.monitor)
    return _with_request_ids(_with_cors(guarded, router.settings.cors_origins), router.request_log)


def _with_cors(app: ASGIApp, origins: tuple[str, ...]) -> ASGIApp:
    """CORS wraps the key check, since a preflight has no key. It never applies to `/admin`."""
    if not origins:
        return app
    shown = ("x-request-id", "request-id", "retry-after")
    shared = CORSMiddleware(app, origins, ("GET", "POST"), ("*",), expose_headers=shown)

    async def wrapped(scope: Scope, receive: Receive, send: Send) -> None:
        await (app if scope["path"].startswith("/admin") else shared)(scope, receive, send)

    return wrapped


def _with_request_ids(app: ASGIApp, log: RequestLog) -> ASGIApp:
    """Plain ASGI, because `@app.middleware` would pass every token through a queue."""

    async def wrapped(scope: Scope, receive: Receive, send: Send) -> None:
        request_id = scope["request_id"] = new_request_id()
        current_request_id.set(request_id)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                path, status, id_ = scope["path"], message["status"], b"%d" % request_id
                names = [b"x-request-id", *[b"request-id"] * is_anthropic_path(path)]
                message["headers"] = [*message["headers"], *((name, id_) for name in names)]
                if status >= 400 and path not in _PROBES:
                    # The route's pattern, since the path itself may hold any text from the client.
                    pattern = getattr(scope.get("route"), "path", "")
                    route = path if path in _POST_ROUTES else pattern
                    log.log_refusal(scope.get("refusal"), route=route, status=status)
            await send(message)

        await app(scope, receive, send_with_id)

    return wrapped


def with_keys(app: ASGIApp, access: RouterAccess, monitor: Monitor) -> ASGIApp:
    """Check a request's key before its body is read. A route needs one unless listed above."""

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            _check_access(access, scope["path"], dict(scope["headers"]))
        except RequestError as error:
            monitor.count_refusal(error)
            await Upload(scope, receive).refuse(error, send)
        else:
            scope[IS_EXEMPT] = scope["path"].startswith(_EXEMPT_ROUTES)
            await app(scope, receive, send)

    return guarded


def _check_access(access: RouterAccess, path: str, headers: Headers) -> None:
    authorization = headers.get(b"authorization", b"")
    if path in _PROBES:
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
