"""Checks a client's `context_phase_params`, which say where a worker will connect."""

import contextlib

from splitserve.v1.inference_pb2 import ContextPhaseParams, Request

from ...core.protocol import requests
from ...core.tenancy.tenants import tenant_of
from ...core.utils.errors import RequestError, invalid
from ..registry.remote_worker import RemoteWorker
from ..registry.worker_registry import WorkerRegistry
from .routed_request import RoutedRequest


def check_params(request: Request, registry: WorkerRegistry) -> None:
    """They must name a worker of this fleet. A lease from before its restart is dropped."""
    params, source = request.context_phase_params, _source(request, registry)
    if requests.is_generation_first(request):
        if requests.is_generation_only(request):
            params.CopyFrom(early_params(request, source))
        return
    state = requests.transceiver_state(params)
    if state.comm_state != source.info.comm_state:
        state.comm_state.CopyFrom(source.info.comm_state)
        state.ClearField("lease_id")
    params.opaque_state = state.SerializeToString()


def has_stale_params(routed: RoutedRequest, registry: WorkerRegistry) -> bool:
    """Whether a request has params from a worker whose weights have changed since."""
    with contextlib.suppress(RequestError):
        if requests.is_generation_only(routed.request):
            return _source(routed.request, registry).weights_digest != routed.weights_digest
    return False


def early_params(request: Request, source: RemoteWorker) -> ContextPhaseParams:
    """For generation-first dispatch. They spare the decoder a call to the context server."""
    return ContextPhaseParams(
        disagg_id=request.context_phase_params.disagg_id,
        disagg_info_endpoint=source.peer_address,
        opaque_state=requests.early_state(request, source.info).SerializeToString(),
    )


def release_lease(request: Request, registry: WorkerRegistry) -> None:
    """Free a refused request's KV blocks, unless its params were made for another prompt."""
    with contextlib.suppress(RequestError):
        if requests.is_generation_only(request) and requests.is_for_prompt(request):
            request_id = request.context_phase_params.req_id
            _source(request, registry).end_lease(request_id, tenant_of(request))


def _source(request: Request, registry: WorkerRegistry) -> RemoteWorker:
    params = request.context_phase_params
    address = params.disagg_info_endpoint
    if not requests.is_generation_first(request):
        address = requests.source_agent(requests.transceiver_state(params)).connection_info
    if (worker := registry.at(address)) is None or not worker.info.id:
        raise invalid(requests.PARAMS, "names a context server that is not in this fleet")
    return worker
