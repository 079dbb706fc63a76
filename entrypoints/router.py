"""Starting a router and serving until cancelled."""

import asyncio
import itertools
import socket
import sys

from ..core.config.settings import DEFAULT_GRPC_PORT, Role, Settings
from ..core.protocol.admin import ADMIN
from ..core.serving.failed_calls import abort_on_worker_errors
from ..core.serving.http_server import HttpServer
from ..core.serving.inference_service import INFERENCE, InferenceService
from ..core.serving.rpc import RpcServer
from ..core.utils.errors import SetupError
from ..core.utils.network import available_port, is_wildcard, join_address, listen, split_address
from ..router.frontend.access import check_closed
from ..router.frontend.router import Router
from ..router.http.app import create_app

_GRACE_S = 2  # for replies that are on their way out
_GIL_TURN_S = 0.001  # the event loop waits this long for a busy thread, at every read and write


class RouterPorts:
    """Taken first, so that a port in use is reported before anything slow is done."""

    def __init__(self, settings: Settings, insecure: bool = False) -> None:
        check_closed(settings.router, insecure)
        self.host = settings.router.hostname
        self._scheme = "https" if settings.router.tls.cert_file else "http"
        self.http_socket: socket.socket = listen(self.host, settings.router.port, "--port")
        self.http_port: int = self.http_socket.getsockname()[1]
        grpc_port = settings.router.grpc_port
        if grpc_port is None:  # TensorRT-LLM's configs often give 8001 to a worker
            urls = [url for fleet in settings.fleets.values() for url in fleet.urls]
            taken = {self.http_port, *(split_address(url)[1] for url in urls)}
            grpc_port = next(p for p in itertools.count(DEFAULT_GRPC_PORT) if p not in taken)
        self.grpc_port = available_port(self.host, grpc_port, "--grpc-port")

    @property
    def url(self) -> str:
        return f"{self._scheme}://{self._address(self.http_port)}"

    @property
    def grpc_address(self) -> str:
        return self._address(self.grpc_port)

    def _address(self, port: int) -> str:
        return join_address("localhost" if is_wildcard(self.host) else self.host, port)


def check_fleets(counts: dict[Role, int]) -> None:
    """Refuse a set of fleets, by their sizes, that could never serve a request."""
    if not counts["mixed"] and not (counts["context"] and counts["generation"]):
        raise SetupError(
            "A fleet needs a context server and a generation server, or a mixed one. "
            "Give --context and --generation, or --mixed."
        )


async def serve_router(router: Router, ports: RouterPorts) -> None:
    sys.setswitchinterval(_GIL_TURN_S)
    access, tls = router.access, router.access.tls
    guards = {"Inference": access.check_client, "Admin": access.check_admin}
    guards |= {f"Inference/Watch{x}": access.check_viewer for x in ("Cache", "IterationStats")}
    guards = {name: router.monitor.counting_refusals()(guard) for name, guard in guards.items()}
    on_refusal = router.request_log.log_refusal
    options = {"on_refusal": on_refusal, "max_queued": router.settings.max_queued_requests}
    rpc = RpcServer(ports.host, ports.grpc_port, guards, access.credentials, **options)
    rpc.add(INFERENCE, router.limiter, InferenceService(router), router.step_watches)
    rpc.add(ADMIN, router.limiter, *abort_on_worker_errors(router.admin.servicer))
    await rpc.start(is_serving=False)
    http = HttpServer(create_app(router), tls.cert_file, tls.key_file, tls.client_ca_file)
    http_task = asyncio.create_task(http.serve([ports.http_socket]))
    health_task = asyncio.create_task(_report_health(router, rpc))
    try:
        await router.run_background_tasks()
    finally:  # every running request has been told by now
        health_task.cancel()
        http.should_exit = True
        await asyncio.gather(http_task, rpc.stop(_GRACE_S))
        router.monitor.close()


async def _report_health(router: Router, rpc: RpcServer) -> None:
    changed = asyncio.Event()
    router.registry.watchers.append(changed.set)
    while True:
        await rpc.set_serving(router.is_ready)
        await changed.wait()
        changed.clear()
