"""A worker's HTTP port, for `/metrics` and `/perf_metrics`."""

import json
import logging
import socket
from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import parse_qsl

from grpc import StatusCode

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

_JSON = "application/json"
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
        clients = tls.ca_file if tls.mutual else None
        self._http = HttpServer(self._serve, tls.cert_file, tls.key_file, clients)
        address = endpoint._replace(port=listener.getsockname()[1]).address
        worker.info.metrics_url = f"{'https' if tls.cert_file else 'http'}://{address}/metrics"

    async def serve(self) -> None:
        """Until it is cancelled."""
        info = self._worker.info
        logger.info("%s has its metrics at %s", info.id, info.metrics_url)
        await self._http.serve([self._listener])

    async def _serve(
        self, scope: dict[str, Any], receive: object, send: Callable[[Any], Awaitable[None]]
    ) -> None:
        try:
            status, (kind, body) = 200, await self._answer(scope)
        except RequestError as error:
            status, kind = _STATUS.get(error.status, 400), _JSON
            body = json.dumps({"error": {"message": error.message}}).encode()
        headers = [(b"content-type", kind.encode()), (b"content-length", b"%d" % len(body))]
        if status == 401:
            headers.append((b"www-authenticate", b"Bearer"))
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    async def _answer(self, scope: dict[str, Any]) -> tuple[str, bytes]:
        headers = dict(scope["headers"])
        if not self._key:  # which another site's page would not have
            self._origins.check(headers)
        tenant = self._key.check(headers.get(b"authorization", b""))
        visible_tenant.set(tenant.name or None)
        route = scope["method"], scope["path"]
        if route == ("GET", "/metrics"):
            role = role_of(self._worker.info.role) or self._first_role
            labels = {"role": role, "address": self._address}
            return CONTENT_TYPE, write_metrics([(labels, collect_metrics(self._worker))])
        if route == ("GET", "/perf_metrics"):
            query = dict(parse_qsl(scope["query_string"].decode("latin-1"), keep_blank_values=True))
            return _JSON, await self._worker.monitor.recent.to_json(query.get("limit"))
        message = "This port has only GET /metrics and /perf_metrics. The rest is on the router."
        raise RequestError(StatusCode.NOT_FOUND, message)
