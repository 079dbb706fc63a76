"""The `Follower` service: a rank pulls its shard when rank 0 tells it to."""

import asyncio

from splitserve.v1 import ranks_pb2_grpc
from splitserve.v1.ranks_pb2 import CallOffRequest, CallOffResponse, FetchRequest, FetchResponse

from .peers import Peers
from .pull import explain, is_connection_error


class FetchService(ranks_pb2_grpc.FollowerServicer):
    def __init__(self, peers: Peers) -> None:
        self._peers = peers
        self._fetches: dict[int, asyncio.Task[FetchResponse]] = {}

    async def Fetch(self, request: FetchRequest, context: object) -> FetchResponse:
        self._fetches[request.id] = fetch = asyncio.create_task(self._fetch(request))
        await asyncio.wait([fetch])
        self._fetches.pop(request.id, None)
        return FetchResponse(problem="it was cancelled") if fetch.cancelled() else fetch.result()

    async def CallOff(self, request: CallOffRequest, context: object) -> CallOffResponse:
        if fetch := self._fetches.pop(request.id, None):  # only once, so it can wait for its reads
            fetch.cancel()
        return CallOffResponse()

    async def _fetch(self, request: FetchRequest) -> FetchResponse:
        async with self._peers.use(request.owner) as peer:
            self._peers.retire_predecessors(peer)
            try:
                route = await asyncio.shield(peer.route(request.offer))
                response = FetchResponse(transport=route.transport)
                if tables := [each.block_ids[:] for each in request.destination]:
                    response.size_bytes = await route.local.read(
                        request.lease_id, request.offer, tables, request.first_token
                    )
                elif route.host_staging is not None:
                    response.host_staging.CopyFrom(route.host_staging)
            except Exception as error:
                if is_connection_error(error):
                    self._peers.retire(peer)
                return FetchResponse(problem=explain(error))
        return response
