"""`splitserve router`."""

import logging

from ..core.errors import SetupError
from ..core.settings import Settings
from ..router.main import RouterPorts, check_fleets, serve_router
from ..router.pipeline import Router
from .runtime import run_until_signal

logger = logging.getLogger(__name__)

_START_UP_S = 10  # workers that start together do not load equally fast


def run_router(settings: Settings) -> None:
    for role, fleet in settings.fleets.items():
        if fleet.num_instances not in (None, len(fleet.urls)):
            counts = f"num_instances is {fleet.num_instances}, but urls has {len(fleet.urls)}"
            raise SetupError(f"In {role}_servers, {counts}.")
    check_fleets({role: len(fleet.urls) for role, fleet in settings.fleets.items()})
    ports = RouterPorts(settings)
    router = Router(settings, _START_UP_S)
    logger.info("The router is at %s, with gRPC at %s.", ports.url, ports.grpc_address)
    run_until_signal(serve_router(router, ports), drain=router.drain)
