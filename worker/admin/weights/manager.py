"""Updates a worker's weights, and releases and restores the memory of its weights and KV pool."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Collection
from typing import TypeVar

from splitserve.v1.worker_pb2 import FleetState, WeightsVersion

from ....core.config.settings import WorkerSettings
from ....core.protocol.admin import Tag
from ....core.protocol.fleet_state import merge
from ....core.protocol.requests import agent_of
from ....core.utils.async_utils import run_in_background, run_shielded, until
from ....core.utils.errors import RequestError, SetupError, failed_precondition, first_line
from ....core.utils.heap import return_free_heap
from ....core.utils.output_dir import make_folder
from ....engine.engine import Engine
from ....engine.kv_cache.build import follow_weights
from ....kernels.interface import takes_pool_at_once
from ....kernels.paged_kv import PagedKv
from ....kernels.release import ReleasedMemory, TensorBackup
from ....kernels.streams import SideStream
from ....models.layers.model import Model
from ....models.loader.new_weights import NewWeights
from ....models.weights.parameters import Parameters, Value
from ...worker import Worker
from .update_lock import UpdateLock

logger = logging.getLogger(__name__)

T = TypeVar("T")

_MAX_KEPT_DIGESTS = 16  # they are sent with every hand-off


class WeightManager:
    """The worker must be paused for each change."""

    def __init__(
        self,
        worker: Worker,
        engine: Engine,
        model: Model,
        kv: list[PagedKv],
        settings: WorkerSettings,
    ) -> None:
        self.model = model
        self.update_lock = UpdateLock()
        self._lock = asyncio.Lock()  # guards the weights, for all but the engine
        self._worker = worker
        self._engine = engine
        self._kv = kv
        self._settings = settings
        self._all_parameters = [m.parameters for m in (model, model.draft, model.self_draft) if m]
        self._released: dict[Tag, ReleasedMemory] = {}
        self._backup: TensorBackup | None = None
        self._reads = SideStream(model.kernels.device, is_for_copies=True)
        self._has_graphs = True

    @property
    def can_serve(self) -> bool:
        """Whether it has all of its memory and its graphs."""
        return self._has_graphs and not self._released

    def is_released(self, tag: Tag) -> bool:
        return tag in self._released

    async def read(self, read_weights: Callable[[], T]) -> T:
        """Run it on another thread, while the worker keeps serving."""

        async def locked() -> T:
            async with self._lock:
                self.check_weights()
                return await asyncio.to_thread(self._reads.synchronized()(read_weights))

        return await run_shielded(locked())

    def check_access(self) -> None:
        """Raise if the model's weights cannot be read and written by name."""
        try:
            self.model.parameters.check_access()
        except SetupError as error:
            raise failed_precondition(str(error)) from None

    def check_release(self) -> None:
        if self._settings.layout.num_ranks > 1:
            raise failed_precondition(
                "Its memory cannot be released: it is divided among several ranks."
            )

    def check_weights(self) -> None:
        if "weights" in self._released:
            raise failed_precondition(
                "Its weights are released. Call resume_memory for them first."
            )

    async def prepare_for_update(self) -> None:
        """Do what need not wait for the pause. Raises if the weights are released."""
        await self.read(self.model.parameters.detach)

    async def apply(self, update: NewWeights, version: WeightsVersion | None, keeps: bool) -> None:
        """With `keeps`, requests that began on the old weights may continue on the new ones."""
        worker, scheduler = self._worker, self._engine.scheduler

        def reset_caches() -> None:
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
            await worker.engine.ask(reset_caches)
            info, digest = worker.info, self.model.digest
            kept = [*info.cache_state.kept_digests, info.cache_state.weights_digest]
            for state in (info.cache_state, worker.transports.pool.cache_state):
                state.kept_digests[:] = kept[-_MAX_KEPT_DIGESTS:] if keeps else []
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
        if copy := self.model.self_draft:  # this outlasts the update, which then empties its values
            run_in_background(self._update_copy(copy.parameters, dict(update.values)))

    async def _update_copy(self, copy: Parameters, values: dict[str, Value]) -> None:
        """While the worker serves, since a copy that is half old only drafts less well."""
        with contextlib.suppress(RequestError):  # the weights were released first
            await self.read(lambda: copy.write(values))
        values.clear()
        return_free_heap()

    async def release(self, tags: Collection[Tag]) -> None:
        self._has_graphs = False
        await self._worker.engine.ask(self._engine.forget_graphs)
        try:
            if "weights" in tags and "weights" not in self._released:
                await self._release_weights()
            if "kv_cache" in tags and "kv_cache" not in self._released:
                await self._release_pool()
        finally:
            await self.restore(())  # if nothing was released, it goes on serving

    async def restore(self, tags: Collection[Tag]) -> None:
        try:
            if "weights" in tags and "weights" in self._released:
                await asyncio.to_thread(self._restore_weights)
                del self._released["weights"]
            if "kv_cache" in tags and "kv_cache" in self._released:
                await asyncio.to_thread(self._restore_pool)
                await self._worker.transports.register()
                del self._released["kv_cache"]
                agent_of(self._worker.info.comm_state).incarnation += 1
                self._worker.announce_info()
            if not self._released:
                await self._worker.engine.ask(self._engine.capture_graphs)
                self._has_graphs = True
        except (OSError, RuntimeError) as error:
            raise failed_precondition(
                f"Its memory could not be taken again: {first_line(error)}"
            ) from None

    async def _release_weights(self) -> None:
        output_dir, parameters = self._settings.output_dir, self._all_parameters
        async with self._lock:
            tensors = [tensor for each in parameters for tensor in each.tensors()]
            private = [tensor for each in parameters for tensor in each.private_tensors()]
            try:
                self._backup = await asyncio.to_thread(
                    TensorBackup, private, lambda: make_folder(output_dir)
                )
            except OSError as error:
                problem = f"cannot be set aside in output_dir ({output_dir}): {error.strerror}"
                raise failed_precondition(f"Its weights {problem}.") from None
            self._released["weights"] = await asyncio.to_thread(ReleasedMemory, tensors)

    async def _release_pool(self) -> None:
        worker, cache = self._worker, self._engine.scheduler.caches[0]
        timeout_s = self._settings.freeze_timeout_s
        if not await until(lambda: not worker.engine.load.blocks.in_use, timeout_s):
            raise failed_precondition("A pull from a frozen worker can still write to its pool.")
        await worker.engine.ask(cache.evict_all)
        await asyncio.to_thread(cache.tiers.saver.submit(lambda: None).result)
        for phase in worker.phases:
            await phase.close_connections()
        await worker.transports.deregister()
        pool = worker.transports.pool
        self._released["kv_cache"] = await asyncio.to_thread(ReleasedMemory, pool.regions)

    def _restore_weights(self) -> None:
        assert self._backup is not None
        self._released["weights"].reacquire()
        self._backup.restore()
        self._backup = None
        for parameters in self._all_parameters:
            if parameters.shared is not None:
                parameters.shared.keep_resident()

    def _restore_pool(self) -> None:
        self._released["kv_cache"].reacquire()
        if takes_pool_at_once(self.model.kernels):
            for group in self._kv:
                group.clear()
