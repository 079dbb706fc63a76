"""A worker's `ExpertDistribution`. Its layers always count, so a recording is two readings."""

import asyncio

import numpy as np
from numpy.typing import NDArray

from splitserve.v1 import admin_pb2 as pb

from ...core.protocol.admin import check_recording
from ...core.utils.errors import SetupError, failed_precondition, unavailable
from ...distributed.rank_group import RankGroup
from ...models.layers.model import Model
from ..worker import Worker
from .servicer import Outcome

Loads = dict[int, NDArray[np.int64]]


class ExpertRecorder:
    def __init__(self, worker: Worker, model: Model, rank_group: RankGroup | None) -> None:
        self._worker = worker
        self._model = model
        self._rank_group = rank_group
        self._at_start: Loads = {}
        self._at_stop: Loads | None = None

    async def ExpertDistribution(self, request: pb.ExpertDistributionRequest) -> Outcome:
        check_recording(request.action)
        if not (now := await self._read()):
            raise failed_precondition("The model has no experts.")
        if request.action == pb.EXPERT_RECORDING_START:
            self._at_start, self._at_stop = now, None
        elif request.action == pb.EXPERT_RECORDING_STOP:
            self._at_stop = self._at_stop or now
        loads = [
            pb.ExpertLoad(layer=layer, num_tokens=(load - self._at_start.get(layer, 0)).tolist())
            for layer, load in sorted((self._at_stop or now).items())
        ]
        return pb.WorkerOutcome(expert_loads=loads)

    async def _read(self) -> Loads:
        """Every rank of a stage routes all tokens, so any one has the stage's counts."""
        replies = [await self._worker.engine.ask(lambda: read_loads(self._model))]
        if self._rank_group is not None:
            try:
                replies += await asyncio.to_thread(self._rank_group.ask, expert_loads=())
            except SetupError as error:
                raise unavailable(str(error)) from None
        return {layer: np.array(load) for reply in replies for layer, load in reply}


def read_loads(model: Model) -> list[tuple[int, list[int]]]:
    """The tokens routed to each expert, by layer. Call between steps."""
    return [(layer, load.tolist()) for layer, load in model.expert_loads.items()]
