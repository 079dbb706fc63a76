"""Which workers there are, which of them can take what, and the one model that they all serve."""

import asyncio
import gc
import logging
import time
from collections.abc import Callable, Coroutine

from splitserve.v1.adapters_pb2 import AdapterEntry
from splitserve.v1.worker_pb2 import FleetState, WorkerInfo
from splitserve.v1.worker_pb2_grpc import WorkerStub

from ...core.adapters.store import AdapterStore
from ...core.config.limits import Limits, limits_of
from ...core.config.settings import ROLES, Role, Settings
from ...core.protocol.cache_state import find_mismatch
from ...core.serving.channels import ChannelFactory
from ...core.utils.async_utils import until
from ...core.utils.errors import SetupError, unavailable
from .barrier import Barrier
from .connection import WorkerConnection, WorkerDown
from .fleet_state import KnownState
from .overload import OverloadDetector
from .remote_worker import RemoteWorker
from .roster import Roster
from .served_model import ModelReader, ServedModel
from .state_file import StateFile
from .versions import Versions

logger = logging.getLogger(__name__)

_FETCHING = "it has old weights, and is fetching the new"
_RESTORING = "it is taking on the fleet's state"
_OLDER = "it is from an older release of splitserve. Upgrade it"


class WorkerRegistry(Roster):
    def __init__(self, settings: Settings, start_up_s: float | None) -> None:
        """A fleet that has not been seen `start_up_s` after the first worker counts as gone."""
        super().__init__(settings)
        self._settings = settings.router
        self._reader = ModelReader(settings.router)
        self.dialer = ChannelFactory.for_cluster(settings.router.cluster_tls)
        self.fleet_state = KnownState(StateFile(settings, start_up_s is None), lambda: self.workers)
        self.fleet_state.watchers.append(self._take_news)
        self.barrier = Barrier(self.fleet_state, lambda: self.workers, self._changed)
        self.versions = Versions(self.fleet_state.state)
        self.on_unrestored: Callable[[RemoteWorker], None] = lambda worker: None
        self.on_outdated: Callable[[], None] = lambda: None
        self.adapters = AdapterStore(settings.router.lora_config)
        self.on_new_adapter: Callable[[AdapterEntry], None] = lambda entry: None
        is_balancer = settings.router.auto_balance_config.enable
        self.balancer_id = time.time_ns() if is_balancer else 0
        """The lowest acts, so a router that starts later does not take over."""
        self._start_up_s = start_up_s
        self._awaited_roles = set(self.listed_roles)
        self._admitted: dict[RemoteWorker, WorkerInfo] = {}
        self._limits: Limits | None = None
        self._model: ServedModel | None = None
        self._learning = asyncio.Lock()
        self.is_in_service = False
        """Whether all workers have been ready at once, or a request has been served."""
        self.watchers.append(self._take_stock)
        self.fleet_watchers.append(self._update_limits)

    def decoders(self) -> list[RemoteWorker]:
        """The workers that could finish a whole request now. One fleet stands in for another."""
        awaited = self._awaited_roles
        workers = self.ready("mixed")
        if "context" not in awaited:
            workers = self.ready("generation") + workers
        return workers or ([] if awaited else self.ready("context"))

    def prefillers(self) -> list[RemoteWorker]:
        """The workers for a request that has only a context phase."""
        return self.ready("context") or self.ready("mixed") or self.decoders()

    def stand_ins(self) -> list[RemoteWorker]:
        """Any that could finish a request which its own fleet has not the weights for."""
        return [worker for worker in self.workers if worker.is_ready and worker.role != "encoder"]

    def encoders(self) -> list[RemoteWorker]:
        """The workers for an encoder-only request."""
        return self.ready("encoder") or self.prefillers()

    @property
    def is_ready(self) -> bool:
        """An update only holds requests for a moment, so a fleet stays ready through one."""
        barrier = self.barrier
        return not barrier.is_for_a_pause and (barrier.is_closed or bool(self.decoders()))

    @property
    def is_paused(self) -> bool:
        """In part or whole. A request that finds no worker then waits, and is not refused."""
        return self.barrier.is_closed or any(worker.is_paused for worker in self.workers)

    def why_not_ready(self) -> str:
        if self.is_paused:
            return "The fleet is paused. Requests are held until it resumes."
        roles: list[Role] = [role for role in ROLES if role in self.listed_roles]
        missing = " or ".join(role for role in roles if not self.ready(role))
        return f"No {missing} server is ready. See /cluster_info."

    @property
    def model(self) -> ServedModel:
        if self._model is None:
            raise unavailable(self.why_not_ready())
        return self._model

    def limits(self) -> Limits:
        """What every worker can take. A worker's death changes none, and so no answer either."""
        if self._limits is None:
            raise unavailable(self.why_not_ready())
        return self._limits

    def check_state(self, worker: RemoteWorker) -> None:
        """If it lacks any of the fleet's state, it gets no traffic until it has taken that on.

        Not for one that a call is still on its way to, which does the same in a better order.
        """
        is_behind = self.fleet_state.missed_by(worker.info) is not None
        if is_behind != worker.is_unrestored:
            worker.set_unrestored(_RESTORING if is_behind else "")
        if is_behind:
            self.on_unrestored(worker)

    async def run(self) -> None:
        """Until cancelled. Raises `SetupError` if the workers disagree from the start."""
        overload = OverloadDetector(lambda: sum(worker.num_streams for worker in self.workers))
        terms = (self.dialer, overload, self._settings.freeze_timeout_s, self._meet)

        def keep_in_touch(worker: RemoteWorker) -> Coroutine[None, None, None]:
            return WorkerConnection(worker, *terms, self.balancer_id).run(self._vet)

        tasks = [asyncio.create_task(self.discover())]
        tasks.append(asyncio.create_task(self.for_each_worker(keep_in_touch)))
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
            for worker in self.workers:
                worker.mark_down("the router has stopped", is_news=False)

    async def _vet(self, worker: RemoteWorker, info: WorkerInfo, stub: WorkerStub) -> None:
        if not info.checkpoint_digest:  # it would refuse every request that has a tenant
            raise WorkerDown(_OLDER)
        async with self._learning:
            model = self._model = self._model or await self._learn_model(info, stub)
            mismatch = await self._find_mismatch(model, info, stub)
        if mismatch:
            first = model.first_worker
            problem = (
                f"{first.id} ({first.model.name}) and {info.id} ({info.model.name}, at "
                f"{worker.address}) have {mismatch}"
            )
            if self.is_in_service:  # one stray worker must not stop a fleet that works
                raise WorkerDown(problem)
            raise SetupError(f"The workers cannot serve together: {problem}.")
        if self.drop_if_twin(worker, info.id):
            raise WorkerDown("it is a worker that is known by another address")
        self._note_checkpoint(model, info)
        worker.vetted_id, self._admitted[worker] = info.id, info
        self._learn(info.fleet_state)
        self._update_limits()
        worker.was_tried, was_in_service = True, self.is_in_service
        if not was_in_service:  # any other may know of a state that this one has missed
            timeout_s = self._settings.freeze_timeout_s
            await until(lambda: all(each.was_tried for each in self.workers), timeout_s)
        accepted_s = max((each.accepted_s for each in self._admitted.values()), default=0.0)
        for state in self.fleet_state.file.take(
            info, self.fleet_state.state, was_in_service, accepted_s
        ):
            self._learn(state)

    def _learn(self, state: FleetState) -> None:
        if self.fleet_state.learn(state):
            for worker in self.workers:  # which may have been let in without that
                self.check_state(worker)

    async def _find_mismatch(
        self, model: ServedModel, info: WorkerInfo, stub: WorkerStub
    ) -> str | None:
        """Workers that this process starts itself, all at once, cannot be in a roll."""
        may_roll = self.is_in_service or self._start_up_s is not None
        states = (model.first_worker.cache_state, info.cache_state)
        may_differ = may_roll or model.first_worker.checkpoint_digest == info.checkpoint_digest
        mismatch = find_mismatch(*states, allows_versions=may_differ)
        return mismatch or await self._reader.find_mismatch(model, info, stub)

    def _note_checkpoint(self, model: ServedModel, info: WorkerInfo) -> None:
        known = {each.checkpoint_digest for each in self._admitted.values()}
        if known and info.checkpoint_digest not in known:
            logger.warning(
                "%s has started on other weights than the rest, from %s. Until the roll is over, "
                "each request is answered by one version or the other.",
                *(info.id, info.model.name),
            )
        if self._settings.served_model_name is None:
            model.aliases.add(info.model.name)

    def _update_limits(self) -> None:
        """They hold for a worker's listed role too, since a restart takes it back to that."""
        admitted = {w: self._admitted[w] for w in self.workers if w in self._admitted}
        self._admitted = admitted
        if admitted:
            self._limits = limits_of(
                *(each for pair in admitted.items() for each in _in_roles(*pair))
            )

    def _meet(self, worker: RemoteWorker, info: WorkerInfo) -> None:
        is_joining = not worker.is_connected
        worker.set_info(info)
        for entry in filter(self.adapters.update, info.adapter_entries):
            self.on_new_adapter(entry)
        self.fleet_state.learn(info.fleet_state)
        if is_joining:
            worker.set_outdated("")  # what its last incarnation could not do
            worker.set_unrestored("")
            self.fleet_state.store_soon()  # it may be on a new checkpoint
        self._check_version(worker)
        if is_joining or worker.is_unrestored:
            self.check_state(worker)

    def _take_news(self, news: FleetState) -> None:
        for adapter in news.adapters:
            if self.adapters.update(adapter.entry):
                self.on_new_adapter(adapter.entry)
        if news.HasField("weights"):
            for worker in self.workers:
                self._check_version(worker)
        if news.changes:
            self._changed()

    def _check_version(self, worker: RemoteWorker) -> None:
        if (is_outdated := self.versions.is_outdated(worker.info)) != worker.is_outdated:
            worker.set_outdated(_FETCHING if is_outdated else "")
        if is_outdated:
            self.on_outdated()

    async def _learn_model(self, info: WorkerInfo, stub: WorkerStub) -> ServedModel:
        tokenizer = await self._reader.read_tokenizer(info, stub)
        gc.freeze()  # a full collection over transformers' objects would stall every stream
        if self._start_up_s is not None:
            asyncio.get_running_loop().call_later(self._start_up_s, self._stop_waiting)
        name = self._settings.served_model_name or info.model.name
        return ServedModel(name, tokenizer, info, int(time.time()), self.adapters.catalog)

    def _stop_waiting(self) -> None:
        self._awaited_roles.clear()
        self._changed()

    def _take_stock(self) -> None:
        if self._awaited_roles:
            seen = [worker for worker in self.workers if worker.state != "down"]
            self._awaited_roles -= {role for w in seen for role in (w.listed_role, w.role)}
        if not self.is_in_service and not self._awaited_roles and self.workers:
            self.is_in_service = all(worker.is_ready for worker in self.workers)
        self.barrier.look()


def is_catching_up(worker: RemoteWorker) -> bool:
    """Whether it is on its way to the fleet's weights and state, and no try has failed."""
    return worker.problem in (_FETCHING, _RESTORING)


def _in_roles(worker: RemoteWorker, info: WorkerInfo) -> list[tuple[WorkerInfo, Role]]:
    return [(info, worker.listed_role), (info, worker.role)]
