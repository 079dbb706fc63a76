"""The workers that a router knows, by fleet. They come and go, and change their roles."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine

from splitserve.v1.worker_pb2 import MediaKey

from ...core.config.settings import ROLES, Role, Settings
from .cache_index import CacheIndex, CacheView
from .discovery import Discovery, Listing
from .remote_worker import RemoteWorker

logger = logging.getLogger(__name__)


class Roster:
    def __init__(self, settings: Settings) -> None:
        self.watchers: list[Callable[[], None]] = []
        """Called whenever a worker comes, goes, or reports its load."""
        self.fleet_watchers: list[Callable[[], None]] = []
        """Called when a worker joins, is forgotten, or has another role."""
        self.on_adapter_wanted: Callable[[RemoteWorker, bytes], None] = lambda worker, digest: None
        self.on_media_wanted: Callable[[RemoteWorker, MediaKey], None] = lambda worker, key: None
        self.cache_index = CacheIndex()
        self.workers: list[RemoteWorker] = []
        """Replaced and never changed, so a caller may keep it while it waits."""
        self.listed_roles: set[Role] = {r for r in ROLES if settings.fleets[r].lists_workers}
        self._discoveries = {r: Discovery(r, settings.fleets[r], self._update) for r in ROLES}
        self._drain_timeout_s = settings.router.drain_timeout_s
        self._ready: dict[Role, list[RemoteWorker]] = {}
        self._twins: dict[tuple[Role, str], RemoteWorker] = {}  # by their other addresses
        self._update()

    def ready(self, role: Role) -> list[RemoteWorker]:
        """Those that do this fleet's work now. One that it has lent out is better than none."""
        if role not in self._ready:
            workers = [worker for worker in self.workers if worker.state == "ready"]
            on_duty = [worker for worker in workers if worker.duty == role]
            self._ready[role] = on_duty or [worker for worker in workers if worker.role == role]
        return self._ready[role]

    def at(self, address: str) -> RemoteWorker | None:
        """By the router's address for it, or the one that it gives other workers."""
        found = (w for w in self.workers if address in (w.address, w.own_address))
        return next(found, None) or next((w for w in self.workers if address == w.url), None)

    def draining(self) -> list[RemoteWorker]:
        return [worker for worker in self.workers if worker.state == "draining"]

    def listing_problems(self) -> list[str]:
        return [text for each in self._discoveries.values() for text in each.problems.values()]

    async def discover(self) -> None:
        """Until cancelled, or at once if all addresses are fixed."""
        await asyncio.gather(*(discovery.run() for discovery in self._discoveries.values()))

    async def for_each_worker(
        self, job: Callable[[RemoteWorker], Coroutine[None, None, None]]
    ) -> None:
        """Run it from when each joins until it leaves. Goes on until cancelled, or one fails."""
        tasks: dict[RemoteWorker, asyncio.Task[None]] = {}
        failure = asyncio.Future[None]()

        def check(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()) and not failure.done():
                failure.set_exception(error)

        def follow() -> None:
            for worker in tasks.keys() - self.workers:
                tasks.pop(worker).cancel()
            for worker in (worker for worker in self.workers if worker not in tasks):
                tasks[worker] = asyncio.create_task(job(worker))
                tasks[worker].add_done_callback(check)

        self.fleet_watchers.append(follow)
        try:
            follow()
            await failure
        finally:
            self.fleet_watchers.remove(follow)
            for task in tasks.values():
                task.cancel()
            await asyncio.gather(*tasks.values(), return_exceptions=True)

    def drop_if_twin(self, worker: RemoteWorker, worker_id: str) -> bool:
        """A name may have several addresses of one host. Returns whether this is a further one."""
        for other in self.workers:
            is_rival = other is not worker and other.listed_role == worker.listed_role
            if is_rival and other.vetted_id == worker_id:
                self._twins[worker.listed_role, worker.address] = other
                self._update()
                return True
        return False

    def _update(self) -> None:
        """A worker that is no longer listed is drained of this router's requests, and forgotten."""
        self._twins = {key: twin for key, twin in self._twins.items() if twin.vetted_id}
        listed = {
            (listing.role, listing.address): listing
            for discovery in self._discoveries.values()
            for listing in discovery.listings()
            if (listing.role, listing.address) not in self._twins
        }
        kept, gone = list[RemoteWorker](), list[RemoteWorker]()
        for worker in self.workers:
            listing = listed.pop((worker.listed_role, worker.address), None)
            is_lost = listing is not None and self._is_in_doubt(listing) and not worker.is_connected
            worker.set_listed(listing is not None and not is_lost)
            (gone if self._may_forget(worker) else kept).append(worker)
        new = [self._make(listing) for listing in listed.values() if not self._is_in_doubt(listing)]
        if gone or new:
            self.workers = kept + new
            for worker in gone:
                logger.info("The %s server at %s has left the fleet.", worker.role, worker.address)
                worker.forget()
            self._regroup()

    def _is_in_doubt(self, listing: Listing) -> bool:
        return self._discoveries[listing.role].doubts(listing)

    def _may_forget(self, worker: RemoteWorker) -> bool:
        """Its leases may be those of a client's own context phases, or another router's."""
        if worker.unlisted_since is None or worker.has_requests:
            return False
        has_waited = time.monotonic() - worker.unlisted_since > self._drain_timeout_s
        return has_waited or not worker.load.blocks.leased

    def _make(self, listing: Listing) -> RemoteWorker:
        cache = CacheView(self.cache_index)
        worker = RemoteWorker(listing.role, listing.address, cache, self._changed, listing.url)
        worker.on_state, worker.on_role = self._ready.clear, self._regroup
        worker.on_adapter_wanted = lambda digest: self.on_adapter_wanted(worker, digest)
        worker.on_media_wanted = lambda key: self.on_media_wanted(worker, key)
        return worker

    def _regroup(self) -> None:
        self._ready.clear()
        for watcher in self.fleet_watchers:
            watcher()
        self._changed()

    def _changed(self) -> None:
        for watcher in self.watchers:
            watcher()
