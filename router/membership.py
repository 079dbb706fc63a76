"""Which workers there are, and the one model that they all serve."""

import asyncio
import gc
import time
from collections.abc import Callable
from dataclasses import dataclass

from splitserve.v1.worker_pb2 import WorkerInfo

from ..core.cache_state import find_mismatch
from ..core.errors import SetupError, unavailable
from ..core.limits import Limits, limits_of
from ..core.settings import ROLES, Role, Settings
from .overload import Overload
from .remote_worker import RemoteWorker, WorkerRefused
from .tokenizer import Tokenizer, read_chat_template


@dataclass(frozen=True)
class ServedModel:
    name: str
    tokenizer: Tokenizer
    first_worker: WorkerInfo  # which every other must agree with
    created: int


class Membership:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings.router
        self._chat_template = read_chat_template(settings.router.chat_template)
        self.watchers: list[Callable[[], None]] = []
        """Called whenever a worker comes, goes, or reports its load."""
        overload = Overload(lambda: sum(worker.num_streams for worker in self.workers))
        self.workers: list[RemoteWorker] = [
            RemoteWorker(role, address, overload, self._changed)
            for role in ROLES
            for address in dict.fromkeys(settings.fleets[role].urls)
        ]
        self._model: ServedModel | None = None
        self._learning = asyncio.Lock()
        self.is_in_service = False
        """Whether all workers have been ready at once, or a request has been served."""

    def ready(self, role: Role) -> list[RemoteWorker]:
        return [worker for worker in self.workers if worker.is_ready and worker.role == role]

    def decoders(self) -> list[RemoteWorker]:
        """The workers that could finish a whole request now."""
        return (self.ready("generation") if self.ready("context") else []) + self.ready("mixed")

    @property
    def is_ready(self) -> bool:
        return bool(self.decoders())

    def why_not_ready(self) -> str:
        roles: list[Role] = [role for role in ROLES if any(w.role == role for w in self.workers)]
        missing = " or ".join(role for role in roles if not self.ready(role))
        return f"No {missing} server is ready. See /cluster_info."

    @property
    def model(self) -> ServedModel:
        if self._model is None:
            raise unavailable(self.why_not_ready())
        return self._model

    def limits(self) -> Limits:
        """What every worker can take, so that a request may go to any of them."""
        ready: list[tuple[WorkerInfo, Role]] = [
            (w.info, w.role) for w in self.workers if w.is_ready
        ]
        return limits_of(*ready or [(self.model.first_worker, "context")])

    async def run(self) -> None:
        """Until cancelled. Raises `SetupError` if the workers disagree from the start."""
        tasks = [asyncio.create_task(worker.run(self._vet)) for worker in self.workers]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _vet(self, worker: RemoteWorker) -> None:
        async with self._learning:
            if self._model is None:
                files = await worker.tokenizer_files()
                tokenizer = await asyncio.to_thread(Tokenizer, files, self._chat_template)
                name = self._settings.served_model_name or worker.info.model.name
                self._model = ServedModel(name, tokenizer, worker.info, int(time.time()))
                gc.freeze()  # a full collection over transformers' objects would stall every stream
        first, info = self._model.first_worker, worker.info
        if mismatch := find_mismatch(first.cache_state, info.cache_state):
            problem = (
                f"{first.id} ({first.model.name}) and {info.id} ({info.model.name}, at "
                f"{worker.address}) have {mismatch}"
            )
            if self.is_in_service:  # one stray worker must not stop a fleet that works
                raise WorkerRefused(problem)
            raise SetupError(f"The workers cannot serve together: {problem}.")

    def _changed(self) -> None:
        self.is_in_service = self.is_in_service or all(w.is_ready for w in self.workers)
        for watcher in self.watchers:
            watcher()
