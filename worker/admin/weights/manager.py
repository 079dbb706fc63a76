"""A worker's weights and pool: changing the weights, and giving either's memory back."""

import asyncio
import logging
from collections.abc import Callable, Collection
from typing import TypeVar

from grpc import StatusCode

from splitserve.v1.worker_pb2 import FleetState, WeightsVersion

from ....core.config.settings import WorkerSettings
from ....core.protocol.admin import Tag
from ....core.protocol.fleet_state import merge
from ....core.protocol.requests import agent_of
from ....core.utils.async_utils import run_shielded, until
from ....core.utils.errors import RequestError, SetupError, first_line
from ....core.utils.output_dir import make_folder
from ....engine.engine import Engine
from ....engine.kv_cache.build import follow_weights
from ....kernels.paged_kv import PagedKv
from ....kernels.release import ReleasedMemory, TensorBackup
from ....kernels.streams import SideStream
from ....models.layers.model import Model
from ....models.loader.new_weights import NewWeights
from ...worker import Worker
from .turn import Turn

logger = logging.getLogger(__name__)

T = TypeVar("T")

_MOST_KEPT = 16  # every hand-off carries them


class WeightManager:
    """The worker must be at rest for each change."""

    def __init__(
        self,
        worker: Worker,
        engine: Engine,
        model: Model,
        kv: list[PagedKv],
        settings: WorkerSettings,
    ) -> None:
        self.model = model
        self.turn = Turn()
        self._lock = asyncio.Lock()  # on the weights, for all but the engine
        self._worker = worker
        self._engine = engine
        self._kv = kv
        self._settings = settings
        self._released: dict[Tag, ReleasedMemory] = {}
        self._shelf: TensorBackup | None = None
        self._reads = SideStream(model.kernels.device, is_for_copies=True)
        self._has_graphs = True

    @property
    def is_whole(self) -> bool:
        """Whether it has all of its memory and its graphs, and so can serve."""
        return self._has_graphs and not self._released

    def is_released(self, tag: Tag) -> bool:
        return tag in self._released

    async def read(self, read_weights: Callable[[], T]) -> T:
        """On another thread, while the worker serves."""

        async def locked() -> T:
            async with self._lock:
                self.check_weights()
                return await asyncio.to_thread(self._reads.synchronized()(read_weights))

        return await run_shielded(locked())

    def check_access(self) -> None:
        """To its weights, by name."""
        try:
            self.model.parameters.check_access()
        except SetupError as error:
            raise _cannot(str(error)) from None

    def check_release(self) -> None:
        if self._settings.layout.num_ranks > 1:
            raise _cannot("Its memory cannot be released: it is divided among several ranks.")

    def check_weights(self) -> None:
        if "weights" in self._released:
            raise _cannot("Its weights are released. Call resume_memory for them first.")

    async def apply(self, update: NewWeights, version: WeightsVersion | None, keeps: bool) -> None:
        """`keeps` is whether answers that the present weights began may go on afterwards."""
        worker, scheduler = self._worker, self._engine.scheduler

        def start_over() -> None:
            scheduler.clear_batch()
            follow_weights(
                scheduler.caches[0], self.model, self._kv, self._settings.kv_cache_config
            )

        async with self._lock:
            try:
                await asyncio.to_thread(self.model.parameters.write, update.values)
            except Exception as error:  # they are neither old nor new, so it must start afresh
                worker.fail(SetupError(f"Writing the weights failed: {first_line(error)}"))
                raise
            await worker.engine.ask(start_over)
            info, digest = worker.info, self.model.digest
            kept = [*info.cache_state.kept_digests, info.cache_state.weights_digest]
            for state in (info.cache_state, worker.transports.pool.cache_state):
                state.kept_digests[:] = kept[-_MOST_KEPT:] if keeps else []
                state.weights_digest, state.is_updated = digest, True
            info.cache_root_hash = (
                info.cache_root_hash and scheduler.caches[0].prefix_cache.root_hash
            )
            if version is not None:
                info.weights_version.CopyFrom(version)
                merge(info.fleet_state, FleetState(weights=version))
        worker.announce_info()
        logger.info(
            "Updated %d weights. Their digest is %s.", len(update.values), digest.hex()[:12]
        )

    async def release(self, tags: Collection[Tag]) -> None:
        self._has_graphs = False
        await self._worker.engine.ask(self._engine.forget_graphs)
        try:
            if "weights" in tags and "weights" not in self._released:
                await self._release_weights()
            if "kv_cache" in tags and "kv_cache" not in self._released:
                await self._release_pool()
        finally:
            await self.take_back(())  # if nothing was released, it serves on

    async def take_back(self, tags: Collection[Tag]) -> None:
        try:
            if "weights" in tags and "weights" in self._released:
                await asyncio.to_thread(self._take_back_weights)
                del self._released["weights"]
            if "kv_cache" in tags and "kv_cache" in self._released:
                await asyncio.to_thread(self._take_back_pool)
                await self._worker.transports.register()
                del self._released["kv_cache"]
                agent_of(self._worker.info.comm_state).incarnation += 1
                self._worker.announce_info()
            if not self._released:
                await self._worker.engine.ask(self._engine.capture_graphs)
                self._has_graphs = True
        except (OSError, RuntimeError) as error:
            raise _cannot(f"Its memory could not be taken again: {first_line(error)}") from None

    async def _release_weights(self) -> None:
        tensors, output_dir = self.model.parameters.tensors(), self._settings.output_dir
        async with self._lock:
            try:
                self._shelf = await asyncio.to_thread(
                    TensorBackup, tensors, lambda: make_folder(output_dir)
                )
            except OSError as error:
                problem = f"cannot be set aside in output_dir ({output_dir}): {error.strerror}"
                raise _cannot(f"Its weights {problem}.") from None
            self._released["weights"] = await asyncio.to_thread(ReleasedMemory, tensors)

    async def _release_pool(self) -> None:
        worker, cache = self._worker, self._engine.scheduler.caches[0]
        timeout_s = self._settings.freeze_timeout_s
        if not await until(lambda: not worker.engine.load.blocks.in_use, timeout_s):
            raise _cannot("A pull from a frozen worker can still write to its pool.")
        await worker.engine.ask(cache.evict_all)
        await asyncio.to_thread(cache.tiers.saver.submit(lambda: None).result)
        for phase in worker.phases:
            await phase.close_connections()
        await worker.transports.deregister()
        pool = worker.transports.pool
        self._released["kv_cache"] = await asyncio.to_thread(ReleasedMemory, pool.regions)

    def _take_back_weights(self) -> None:
        assert self._shelf is not None
        self._released["weights"].reacquire()
        self._shelf.restore()
        self._shelf = None

    def _take_back_pool(self) -> None:
        self._released["kv_cache"].reacquire()
        for group in self._kv:
            group.clear()


def _cannot(message: str) -> RequestError:
    return RequestError(StatusCode.FAILED_PRECONDITION, message)
