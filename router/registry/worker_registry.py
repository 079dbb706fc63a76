"""The workers that a router knows: who is listed, who is ready, and what each can take."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine

from splitserve.v1.adapters_pb2 import AdapterEntry
from splitserve.v1.worker_pb2 import FleetState, MediaKey, WorkerInfo
from splitserve.v1.worker_pb2_grpc import WorkerStub

from ...core.adapters.store import AdapterStore
from ...core.config.limits import Limits, limits_of
from ...core.config.settings import ROLES, Role, Settings
from ...core.serving.channels import ChannelFactory
from ...core.utils.async_utils import until
from ...core.utils.errors import SetupError, unavailable
from .barrier import Barrier
from .cache_index import CacheIndex, CacheView
from .connection import WorkerConnection, WorkerDown
from .discovery import Discovery
from .fleet_state import FleetStateTracker
from .overload import OverloadDetector
from .remote_worker import FETCHING, RESTORING, RemoteWorker
from .served_model import ModelValidator, ServedModel
from .state_file import StateFile

logger = logging.getLogger(__name__)


class RegistryListener:
    """Events that the layers above the registry act on. Each does nothing by default."""

    def on_outdated(self) -> None:
        """Some worker has missed a weight update."""

    def on_unrestored(self, worker: RemoteWorker) -> None:
        """The worker lacks some of the fleet's state."""

    def on_new_adapter(self, entry: AdapterEntry) -> None: ...
    def on_adapter_wanted(self, worker: RemoteWorker, digest: bytes) -> None: ...
    def on_media_wanted(self, worker: RemoteWorker, key: MediaKey) -> None: ...


class WorkerRegistry:
    """It is the `WorkerListener` of every worker."""

    def __init__(self, settings: Settings, start_up_s: float | None) -> None:
        """A fleet that has not been seen `start_up_s` after the first worker counts as gone.

        None means that this process starts the workers itself, and waits for all of them.
        """
        self.listeners: list[RegistryListener] = []
        self.watchers: list[Callable[[], None]] = []
        """Called whenever a worker joins, leaves, or reports its load."""
        self.fleet_watchers: list[Callable[[], None]] = []
        """Called when a worker joins, leaves, or changes its role."""
        self.workers: list[RemoteWorker] = []
        """Replaced and never changed in place, so a caller may keep it while it waits."""
        self.listed_roles: set[Role] = {r for r in ROLES if settings.fleets[r].lists_workers}
        self.cache_index = CacheIndex()
        self.adapters = AdapterStore(settings.router.lora_config)
        self._validator = ModelValidator(settings.router, self.adapters.catalog)
        self.channels = ChannelFactory.for_cluster(settings.router.cluster_tls)
        file = StateFile(settings, has_own_workers=start_up_s is None)
        self.fleet_state = FleetStateTracker(file, lambda: self.workers, self._on_fleet_state)
        self.barrier = Barrier(self.fleet_state, lambda: self.workers, self.on_change)
        self.balancer_id = time.time_ns() if settings.router.auto_balance_config.enable else 0
        """The router with the lowest id balances, so one that starts later does not take over."""
        self.is_in_service = False
        """Whether all workers have been ready at once, or a request has been served."""
        self._settings = settings.router
        self._start_up_s = start_up_s
        self._awaited_roles = set(self.listed_roles)
        self._ready: dict[Role, list[RemoteWorker]] = {}
        self._admitted: dict[RemoteWorker, WorkerInfo] = {}
        self._limits: Limits | None = None
        self._discovery = Discovery(settings, self._update_workers)
        self._update_workers()

    def ready(self, role: Role) -> list[RemoteWorker]:
        """The workers that do this fleet's work now, or failing that, those it has lent out."""
        if role not in self._ready:
            workers = [worker for worker in self.workers if worker.is_ready]
            on_duty = [worker for worker in workers if worker.duty == role]
            self._ready[role] = on_duty or [worker for worker in workers if worker.role == role]
        return self._ready[role]

    def decoders(self) -> list[RemoteWorker]:
        """The workers that could finish a whole request now. One fleet can cover for another."""
        awaited = self._awaited_roles
        workers = self.ready("mixed")
        if "context" not in awaited:
            workers = self.ready("generation") + workers
        return workers or ([] if awaited else self.ready("context"))

    def prefillers(self) -> list[RemoteWorker]:
        """The workers for a context-only request."""
        return self.ready("context") or self.ready("mixed") or self.decoders()

    def encoders(self) -> list[RemoteWorker]:
        """The workers for an encoder-only request."""
        return self.ready("encoder") or self.prefillers()

    def fallbacks(self) -> list[RemoteWorker]:
        """The workers that could finish a request whose own fleet lacks its weights."""
        return [worker for worker in self.workers if worker.is_ready and worker.role != "encoder"]

    def draining(self) -> list[RemoteWorker]:
        return [worker for worker in self.workers if worker.state == "draining"]

    def at(self, address: str) -> RemoteWorker | None:
        """Find a worker by the router's address for it, or the one that it gives its peers."""
        found = (w for w in self.workers if address in (w.address, w.peer_address))
        return next(found, None) or next((w for w in self.workers if address == w.url), None)

    def listing_problems(self) -> list[str]:
        return self._discovery.problems()

    @property
    def is_ready(self) -> bool:
        """A weight update holds requests only briefly, so the fleet stays ready through one."""
        barrier = self.barrier
        return not barrier.is_fleet_paused and (barrier.is_closed or bool(self.decoders()))

    @property
    def is_paused(self) -> bool:
        """Whether any part is paused. A request that finds no worker then waits for one."""
        return self.barrier.is_closed or any(worker.is_paused for worker in self.workers)

    def why_not_ready(self) -> str:
        if self.is_paused:
            return "The fleet is paused. Requests are held until it resumes."
        roles: list[Role] = [role for role in ROLES if role in self.listed_roles]
        missing = " or ".join(role for role in roles if not self.ready(role))
        return f"No {missing} server is ready. See /cluster_info."

    @property
    def model(self) -> ServedModel:
        if self._validator.model is None:
            raise unavailable(self.why_not_ready())
        return self._validator.model

    def limits(self) -> Limits:
        """What every worker can take. A worker's death changes no limit, and so no answer."""
        if self._limits is None:
            raise unavailable(self.why_not_ready())
        return self._limits

    def check_state(self, worker: RemoteWorker) -> None:
        """Keep traffic from a worker that lacks some of the fleet's state, until it is restored.

        Not for a worker that an admin call has yet to reach, which does the same in a better order.
        """
        is_behind = self.fleet_state.missed_by(worker.info) is not None
        if is_behind != worker.is_unrestored:
            worker.set_unrestored(RESTORING if is_behind else "")
        for listener in self.listeners if is_behind else ():
            listener.on_unrestored(worker)

    async def run(self) -> None:
        """Runs until cancelled. Raises `SetupError` if the workers disagree from the start."""
        overload = OverloadDetector(lambda: sum(worker.num_streams for worker in self.workers))
        options = self.channels, overload, self._settings.freeze_timeout_s, self.balancer_id

        def connect(worker: RemoteWorker) -> Coroutine[None, None, None]:
            callbacks = lambda: len(self.workers), self._admit, self._set_info
            return WorkerConnection(worker, *options, *callbacks).run()

        jobs = self._discovery.run(), self.for_each_worker(connect)
        tasks = [asyncio.create_task(job) for job in jobs]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            for worker in self.workers:
                worker.mark_down("the router has stopped", should_log=False)

    async def for_each_worker(
        self, job: Callable[[RemoteWorker], Coroutine[None, None, None]]
    ) -> None:
        """Run a job for each worker from when it joins until it leaves, or until one job fails."""
        tasks: dict[RemoteWorker, asyncio.Task[None]] = {}
        failure = asyncio.Future[None]()

        def check(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()) and not failure.done():
                failure.set_exception(error)

        def update_tasks() -> None:
            for worker in tasks.keys() - self.workers:
                tasks.pop(worker).cancel()
            for worker in (worker for worker in self.workers if worker not in tasks):
                tasks[worker] = asyncio.create_task(job(worker))
                tasks[worker].add_done_callback(check)

        self.fleet_watchers.append(update_tasks)
        try:
            update_tasks()
            await failure
        finally:
            self.fleet_watchers.remove(update_tasks)
            for task in tasks.values():
                task.cancel()
            await asyncio.gather(*tasks.values(), return_exceptions=True)

    def on_change(self) -> None:
        if self._awaited_roles:
            seen = [worker for worker in self.workers if worker.state != "down"]
            self._awaited_roles -= {role for w in seen for role in (w.listed_role, w.role)}
        if not self.is_in_service and not self._awaited_roles and self.workers:
            self.is_in_service = all(worker.is_ready for worker in self.workers)
        self.barrier.update()
        for watcher in self.watchers:
            watcher()

    def on_state_change(self) -> None:
        self._ready.clear()

    def on_fleet_change(self) -> None:
        self._ready.clear()
        self._update_limits()
        for watcher in self.fleet_watchers:
            watcher()
        self.on_change()

    def on_adapter_wanted(self, worker: RemoteWorker, digest: bytes) -> None:
        for listener in self.listeners:
            listener.on_adapter_wanted(worker, digest)

    def on_media_wanted(self, worker: RemoteWorker, key: MediaKey) -> None:
        for listener in self.listeners:
            listener.on_media_wanted(worker, key)

    def _update_workers(self) -> None:
        new, gone = self._discovery.compare(self.workers)
        if new or gone:
            self.workers = [worker for worker in self.workers if worker not in gone] + [
                RemoteWorker(role, address, CacheView(self.cache_index), self, url)
                for role, address, url in new
            ]
            for worker in gone:
                logger.info("The %s server at %s has left the fleet.", worker.role, worker.address)
                worker.mark_down("it has left the fleet", should_log=False)
                worker.cache.close()
            self.on_fleet_change()

    async def _admit(self, worker: RemoteWorker, info: WorkerInfo, stub: WorkerStub) -> None:
        """Validate a worker on each new connection. Raises `WorkerDown` to keep it out."""
        if not info.checkpoint_digest:  # it would refuse every request that has a tenant
            raise WorkerDown("it is from an older release of splitserve. Upgrade it")
        # Workers that this process starts itself, all at once, cannot be in a rolling update.
        may_roll = self.is_in_service or self._start_up_s is not None
        if problem := await self._validator.find_mismatch(info, worker.address, stub, may_roll):
            if self.is_in_service:  # one stray worker must not stop a fleet that works
                raise WorkerDown(problem)
            raise SetupError(f"The workers cannot serve together: {problem}.")
        if self._start_up_s is not None and self._limits is None:  # this is the first worker
            asyncio.get_running_loop().call_later(self._start_up_s, self._stop_waiting)
        if self._discovery.note_duplicate(worker, info.id, self.workers):
            self._update_workers()
            raise WorkerDown("it is a worker that is known by another address")
        self._validator.note_checkpoint(info, self._admitted.values())
        worker.admitted_id, self._admitted[worker] = info.id, info
        self._merge_state(info.fleet_state)
        self._update_limits()
        worker.was_tried, was_in_service = True, self.is_in_service
        if not was_in_service:  # any other worker may know of a state that this one has missed
            timeout_s = self._settings.freeze_timeout_s
            await until(lambda: all(each.was_tried for each in self.workers), timeout_s)
        accepted_s = max((each.accepted_s for each in self._admitted.values()), default=0.0)
        known = self.fleet_state
        for state in known.file.take(info, known.state, was_in_service, accepted_s):
            self._merge_state(state)

    def _merge_state(self, state: FleetState) -> None:
        if self.fleet_state.merge(state):
            for worker in self.workers:  # which may have been admitted without it
                self.check_state(worker)

    def _update_limits(self) -> None:
        """They hold for a worker's listed role too, since a restart takes it back to that."""
        self._admitted = {w: self._admitted[w] for w in self.workers if w in self._admitted}
        pairs: list[tuple[WorkerInfo, Role]] = [
            (info, role) for w, info in self._admitted.items() for role in (w.listed_role, w.role)
        ]
        if pairs:
            self._limits = limits_of(*pairs)

    def _set_info(self, worker: RemoteWorker, info: WorkerInfo) -> None:
        is_joining = not worker.is_connected
        worker.set_info(info)
        for entry in info.adapter_entries:
            self._note_adapter(entry)
        self.fleet_state.merge(info.fleet_state)
        if is_joining:
            worker.set_outdated("")  # those problems were its previous process's
            worker.set_unrestored("")
            self.fleet_state.store_soon()  # it may be on a new checkpoint
        self._check_version(worker)
        if is_joining or worker.is_unrestored:
            self.check_state(worker)

    def _on_fleet_state(self, changes: FleetState) -> None:
        for adapter in changes.adapters:
            self._note_adapter(adapter.entry)
        if changes.HasField("weights"):
            for worker in self.workers:
                self._check_version(worker)
        if changes.changes:
            self.on_change()

    def _note_adapter(self, entry: AdapterEntry) -> None:
        if self.adapters.update(entry):
            for listener in self.listeners:
                listener.on_new_adapter(entry)

    def _check_version(self, worker: RemoteWorker) -> None:
        if (is_outdated := self.fleet_state.is_outdated(worker.info)) != worker.is_outdated:
            worker.set_outdated(FETCHING if is_outdated else "")
        for listener in self.listeners if is_outdated else ():
            listener.on_outdated()

    def _stop_waiting(self) -> None:
        self._awaited_roles.clear()
        self.on_change()
