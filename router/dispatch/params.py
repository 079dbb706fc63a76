"""A client's `context_phase_params`. They say where a worker will connect, so none is trusted."""

import contextlib

from splitserve.v1.inference_pb2 import Request

from ...core.protocol import requests
from ...core.tenancy.tenants import tenant_of
from ...core.utils.errors import RequestError, invalid
from ..registry.remote_worker import RemoteWorker
from ..registry.worker_registry import WorkerRegistry
from .routed_request import RoutedRequest


def vet_params(request: Request, registry: WorkerRegistry) -> None:
    """They must name one of our own workers. An earlier incarnation's lease is void."""
    params, owner = request.context_phase_params, _owner(request, registry)
    if requests.is_generation_first(request):
        if requests.is_generation_only(request):
            name_owner(request, owner)
        return
    state = requests.transceiver_state(params)
    if state.comm_state != owner.info.comm_state:
        state.comm_state.CopyFrom(owner.info.comm_state)
        state.ClearField("lease_id")
    params.opaque_state = state.SerializeToString()


def are_from_before_update(routed: RoutedRequest, registry: WorkerRegistry) -> bool:
    """Whether a request has params, and the worker that made them has other weights by now."""
    with contextlib.suppress(RequestError):
        if requests.is_generation_only(routed.request):
            return _owner(routed.request, registry).weights_digest != routed.weights_digest
    return False


def name_owner(request: Request, owner: RemoteWorker) -> None:
    """Spare a generation-first request's decoder from asking the context server who it is."""
    params = request.context_phase_params
    params.disagg_info_endpoint = owner.own_address or owner.address
    params.opaque_state = requests.early_state(request, owner.info).SerializeToString()


def let_go(request: Request, registry: WorkerRegistry) -> None:
    """Nobody will pull a refused request's KV. Params of another prompt are left alone."""
    with contextlib.suppress(RequestError):
        if requests.is_generation_only(request) and requests.is_for_prompt(request):
            request_id = request.context_phase_params.req_id
            _owner(request, registry).end_lease(request_id, tenant_of(request))


def _owner(request: Request, registry: WorkerRegistry) -> RemoteWorker:
    params = request.context_phase_params
    address = params.disagg_info_endpoint
    if not requests.is_generation_first(request):
        address = requests.source_agent(requests.transceiver_state(params)).connection_info
    if (worker := registry.at(address)) is None or not worker.info.id:
        raise invalid(requests.PARAMS, "names a context server that is not in this fleet")
    return worker
