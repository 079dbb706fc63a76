"""`splitserve router`."""

import logging

from ...cluster.lifeline import Lifeline, fail
from ...core.config.settings import Settings
from ...core.utils.errors import SetupError
from ...entrypoints.router import RouterPorts, check_fleets, serve_router
from ...router.frontend.router import Router
from ..common.runtime import run_until_signal
from .supervised import report_workers

logger = logging.getLogger(__name__)

_START_UP_S = 10  # workers that start together do not load equally fast


def run_router(settings: Settings, insecure: bool, supervisor: Lifeline | None = None) -> None:
    try:
        _run(settings, insecure, supervisor)
    except SetupError as error:
        fail(error, supervisor)


def _run(settings: Settings, insecure: bool, supervisor: Lifeline | None) -> None:
    for role, fleet in settings.fleets.items():
        if fleet.is_fixed and fleet.num_instances not in (None, len(fleet.urls)):
            counts = f"num_instances is {fleet.num_instances}, but urls has {len(fleet.urls)}"
            raise SetupError(f"In {role}_servers, {counts}.")
    check_fleets({role: fleet.lists_workers for role, fleet in settings.fleets.items()})
    ports = RouterPorts(settings, insecure)
    router = Router(settings, _START_UP_S)
    logger.info("The router is at %s, with gRPC at %s.", ports.url, ports.grpc_address)
    reports = [report_workers(router, supervisor)] if supervisor else []
    run_until_signal(serve_router(router, ports), *reports, drain=router.drain)
