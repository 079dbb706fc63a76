"""A worker's HTTP port, for `/metrics` and `/perf_metrics`."""

import logging
import socket

from grpc import StatusCode
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from ...core.config.roles import role_of
from ...core.config.server import ClusterTls
from ...core.config.settings import Role
from ...core.observability.metrics import CONTENT_TYPE, write_metrics
from ...core.security.keys import read_key
from ...core.serving.http_server import HttpServer
from ...core.tenancy.tenants import visible_tenant
from ...core.utils.errors import RequestError
from ...core.utils.network import ListenAddress
from ..state.access import WorkerAccess
from ..worker import Worker
from .metrics import collect_metrics

logger = logging.getLogger(__name__)

_STATUS = {
    StatusCode.UNAUTHENTICATED: 401,
    StatusCode.PERMISSION_DENIED: 403,
    StatusCode.NOT_FOUND: 404,
}


class MetricsServer:
    def __init__(
        self,
        worker: Worker,
        role: Role,
        listener: socket.socket,
        endpoint: ListenAddress,
        tls: ClusterTls,
        access: WorkerAccess,
    ) -> None:
        self._worker = worker
        self._first_role = role
        self._address = endpoint.address
        self._listener = listener
        self._origins = access.origins
        # As on a router, whoever may use the fleet or control it may see it.
        self._key = access.cluster_key
        if self._key:
            self._key = self._key.including(access.admin_key).including(read_key("API"))
        routes = [Route("/metrics", self._metrics), Route("/perf_metrics", self._perf_metrics)]
        self._routes = Router(routes, redirect_slashes=False, default=_not_found)
        clients = tls.ca_file if tls.mutual else None
        self._http = HttpServer(self._serve, tls.cert_file, tls.key_file, clients)
        address = endpoint._replace(port=listener.getsockname()[1]).address
        worker.info.metrics_url = f"{'https' if tls.cert_file else 'http'}://{address}/metrics"

    async def serve(self) -> None:
        """Until it is cancelled."""
        info = self._worker.info
        logger.info("%s has its metrics at %s", info.id, info.metrics_url)
        await self._http.serve([self._listener])

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            headers = dict(scope["headers"])
            if not self._key:  # which another site's page would not have
                self._origins.check(headers)
            visible_tenant.set(self._key.check(headers.get(b"authorization", b"")).name or None)
            await (self._routes if scope["method"] == "GET" else _not_found)(scope, receive, send)
        except RequestError as error:
            status = _STATUS.get(error.status, 400)
            extra = {"www-authenticate": "Bearer"} if status == 401 else None
            response = JSONResponse({"error": {"message": error.message}}, status, extra)
            await response(scope, receive, send)

    async def _metrics(self, request: Request) -> Response:
        role = role_of(self._worker.info.role) or self._first_role
        series = [({"role": role, "address": self._address}, collect_metrics(self._worker))]
        return Response(write_metrics(series), headers={"content-type": CONTENT_TYPE})

    async def _perf_metrics(self, request: Request) -> Response:
        body = await self._worker.monitor.recent.to_json(request.query_params.get("limit"))
        return Response(body, media_type="application/json")


async def _not_found(scope: Scope, receive: Receive, send: Send) -> None:
    message = "This port has only GET /metrics and /perf_metrics. The rest is on the router."
    raise RequestError(StatusCode.NOT_FOUND, message)
