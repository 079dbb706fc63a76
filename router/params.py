"""A client's `context_phase_params`. They say where a worker will connect, so none is trusted."""

import contextlib

from splitserve.v1.inference_pb2 import Request

from ..core import requests
from ..core.errors import RequestError, invalid
from .membership import Membership
from .remote_worker import RemoteWorker


def vet_params(request: Request, members: Membership) -> None:
    """They must name one of our own workers. An earlier incarnation's lease is void."""
    params = request.context_phase_params
    state, owner = requests.transceiver_state(params), _owner(request, members)
    if state.comm_state != owner.info.comm_state:
        state.comm_state.CopyFrom(owner.info.comm_state)
        state.ClearField("lease_id")
    params.opaque_state = state.SerializeToString()


def let_go(request: Request, members: Membership) -> None:
    """Nobody will pull a refused request's KV. Params of another prompt are left alone."""
    with contextlib.suppress(RequestError):
        if requests.is_generation_only(request) and requests.is_for_prompt(request):
            _owner(request, members).end_lease(request.context_phase_params.req_id)


def _owner(request: Request, members: Membership) -> RemoteWorker:
    address = requests.owner_of(requests.transceiver_state(request.context_phase_params))
    for worker in members.workers:
        ranks = worker.info.comm_state.ranks
        if any(rank.agent_state.connection_info == address.connection_info for rank in ranks):
            return worker
    raise invalid(requests.PARAMS, "names a context server that is not in this fleet")
