"""All of a deployment's servers: growing, shrinking, rolling, and telling routers who is where."""

import asyncio
import itertools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import ray

from ...core.config.settings import ROLES, Role, Settings
from ...core.utils.errors import SetupError
from .resources import WorkerSpec, describe_shortage, worker_specs
from .roles import RouterServer, Urls, WorkerServer, live_nodes
from .server import FleetOptions, Server

logger = logging.getLogger(__name__)

Track = Callable[[str], Callable[[float], None]]
"""Given what is loading, returns the function that takes its progress."""


class _NoCapacity(SetupError):
    """The cluster had no resources for a server in time."""


class RayFleet:
    def __init__(self, settings: Settings, counts: dict[Role, int], shared: FleetOptions) -> None:
        """`counts` are those at the start, which decide the workers' sizes."""
        self._settings, self._shared = settings, shared
        self._specs = worker_specs(settings, counts, list(live_nodes().values()))
        self._changed = asyncio.Event()
        self.routers: list[RouterServer] = []
        self.workers: list[WorkerServer] = []

    def counts(self) -> dict[Role, int]:
        return {role: len(self._serving_as(role)) for role in ROLES}

    async def scale(
        self, counts: dict[Role, int], num_routers: int, track: Track | None = None
    ) -> None:
        """New servers join before old ones leave. If one cannot, nothing changes."""
        surplus: list[Server] = [*self.routers[num_routers:]]
        new: list[Server] = []
        for role, count in counts.items():
            present = sorted(self._serving_as(role), key=lambda worker: not worker.has_loaded)
            surplus += present[count:]
            new += [self._add_worker(role, self._specs[role]) for _ in range(len(present), count)]
        new += [self._add_router() for _ in range(len(self.routers), num_routers)]
        await self._start(new, track)
        await asyncio.gather(*map(self._retire, surplus))

    async def roll(self, model: str, revision: str | None = None) -> None:
        """Replace the workers one at a time, with ones that start on this checkpoint."""
        old: list[tuple[Role, WorkerServer]] = [(r, w) for r in ROLES for w in self._serving_as(r)]
        old.sort(key=lambda pair: pair[1].has_loaded)  # one that is down serves nobody anyway
        has_capacity, new = True, {"model": model, "revision": revision}
        for num_done, (role, worker) in enumerate(old):
            spec = self._specs[role].with_settings(**new)
            try:
                has_capacity = has_capacity and await self._replace_with_surge(worker, role, spec)
                if not has_capacity:
                    await self._replace_in_place(worker, role, spec)
            except SetupError as error:
                done = f"{num_done} of {len(old)} workers"
                done += ", so the fleet serves both checkpoints" * bool(num_done)
                raise SetupError(f"The roll to {model} stopped after {done}. {error}") from None
        self._specs = {r: spec.with_settings(**new) for r, spec in self._specs.items()}

    async def drain(self) -> None:
        await asyncio.gather(*(router.drain() for router in self.routers))

    async def stop(self) -> None:
        await self._remove(self.routers[:])  # first, to tell their clients why
        await self._remove(self.workers[:])

    def _serving_as(self, role: Role) -> list[WorkerServer]:
        """The workers that have this role, which `set_role` may have changed since they started."""
        status = {a: s.role for router in self.routers for a, s in router.workers.items()}
        return [
            worker for worker in self.workers if status.get(worker.address, worker.role) == role
        ]

    async def _replace_with_surge(self, old: WorkerServer, role: Role, spec: WorkerSpec) -> bool:
        """Starts the new worker before the old one leaves. Returns whether both fitted."""
        try:
            await self._start_successor(role, spec)
        except _NoCapacity:
            if not self._has_backup(old):
                raise
            logger.info("The cluster is full, so each worker leaves before its successor starts.")
            return False
        await self._retire(old)
        return True

    async def _replace_in_place(self, old: WorkerServer, role: Role, spec: WorkerSpec) -> None:
        if not self._has_backup(old):
            raise SetupError(f"No other worker could serve while the {old.kind} is replaced.")
        await self._retire(old)
        try:
            await self._start_successor(role, spec)
        except SetupError:
            own = old.spec.settings
            former = self._specs[role].with_settings(model=own.model, revision=own.revision)
            await self._start([self._add_worker(role, former)])
            raise

    def _has_backup(self, worker: WorkerServer) -> bool:
        """Whether the fleet can serve without this worker. Any other decoder does both phases."""

        def can_do_without(router: RouterServer) -> bool:
            others = (status for at, status in router.workers.items() if at != worker.address)
            return any(status.is_ready and status.role != "encoder" for status in others)

        routers = (router for router in self.routers if router.has_loaded)
        return not worker.has_loaded or all(map(can_do_without, routers))

    async def _start_successor(self, role: Role, spec: WorkerSpec) -> None:
        await self._start([new := self._add_worker(role, spec)])
        statuses = (router.workers.get(new.address) for router in self.routers)
        if any(status and status.is_updated for status in statuses):
            await self._retire(new)
            raise SetupError(
                "An update took the fleet off these weights, so a worker that starts on them is "
                "updated too. To go back to them, call /admin/update_weights_from_disk."
            )

    async def _start(self, servers: Sequence[Server], track: Track | None = None) -> None:
        """Starts all of these servers, or none of them."""
        try:
            await self._place(servers)
            await self._wait_until_serving(servers, track)
        except SetupError:
            await self._remove(servers)
            raise

    def _add_worker(self, role: Role, spec: WorkerSpec) -> WorkerServer:
        spec = self._with_own_metrics_port(spec)
        self.workers.append(worker := WorkerServer(role, spec, self._shared))
        return worker

    def _add_router(self) -> RouterServer:
        self.routers.append(router := RouterServer(self._settings, len(self.routers), self._shared))
        return router

    def _with_own_metrics_port(self, spec: WorkerSpec) -> WorkerSpec:
        """Gives the worker a metrics port of its own, since any two may share a node."""
        if not (first := spec.settings.metrics_port):
            return spec
        taken = {worker.spec.settings.metrics_port for worker in self.workers}
        port = next(port for port in itertools.count(first) if port not in taken)
        return spec.with_settings(metrics_port=port)

    async def _place(self, servers: Sequence[Server]) -> None:
        """Waits for placement even if no node is large enough, since the autoscaler may add one."""
        waits = {asyncio.create_task(server.wait_for_place()): server for server in servers}
        timeout_s = self._shared.timeout_s
        _, pending = await asyncio.wait(waits, timeout=timeout_s) if waits else ((), ())
        for wait in pending:
            wait.cancel()
        if unplaced := [(s.kind, s.bundles) for wait, s in waits.items() if wait in pending]:
            free: Any = ray.available_resources()
            shortage = describe_shortage(unplaced, list(live_nodes().values()), free)
            raise _NoCapacity(
                f"Within {timeout_s:g} s, Ray found no room for {shortage}. Add nodes, ask for "
                "fewer or smaller workers, or raise --ray-timeout."
            )

    async def _wait_until_serving(self, servers: Sequence[Server], track: Track | None) -> None:
        """Returns once every router can use every one of them."""
        workers = [server for server in servers if isinstance(server, WorkerServer)]
        for worker in workers:
            worker.report_progress = track and track(f"Loading the {worker.kind}")
        for server in servers:
            server.on_change = self._note_change
        self._note_change()
        runs = [server.start() for server in servers]
        for run in runs:
            run.add_done_callback(lambda run: self._changed.set())

        async def until(condition: Callable[[], bool]) -> None:
            while True:
                for run in filter(asyncio.Task.done, runs):
                    run.result()
                if condition():
                    return
                self._changed.clear()
                await self._changed.wait()

        await until(lambda: all(server.has_loaded for server in servers))
        is_first_start, timeout_s = self.routers[0] in servers, self._shared.timeout_s

        def is_restoring() -> bool:
            """The first start also waits if restoring fails: only its router can take the fix."""
            statuses = (r.workers.get(w.address) for r in self.routers for w in workers)
            return any(s.is_behind if is_first_start else s.is_catching_up for s in statuses if s)

        while self._find_problem(servers, workers):
            if is_first_start and is_restoring():
                logger.info("The router at %s is restoring the fleet's state.", self.routers[0].url)
            await until(lambda: not is_restoring())
            try:
                async with asyncio.timeout(timeout_s):
                    await until(lambda: is_restoring() or not self._find_problem(servers, workers))
            except TimeoutError:
                if problem := self._find_problem(servers, workers):
                    raise SetupError(
                        f"{problem} It had {timeout_s:g} s, from --ray-timeout."
                    ) from None
        for server in servers:
            server.is_in_service = True

    def _find_problem(self, new: Sequence[Server], workers: Sequence[WorkerServer]) -> str:
        for router in (router for router in self.routers if router.has_loaded):
            for worker in workers:
                status = router.workers.get(worker.address)
                if status is None or not status.is_accepted:
                    name = f"the {worker.kind} at {worker.address}"
                    cause = status.problem if status else "it has not heard of it"
                    return f"The router at {router.address} cannot use {name}: {cause}."
            if router in new and not router.is_ready:
                return f"The router at {router.address} did not become ready."
        return ""

    async def _retire(self, server: Server) -> None:
        logger.info("Draining the %s at %s.", server.kind, server.address)
        await server.drain()
        await self._remove([server])

    async def _remove(self, servers: Sequence[Server]) -> None:
        await asyncio.gather(*(server.remove() for server in servers))
        self.routers = [router for router in self.routers if router not in servers]
        self.workers = [worker for worker in self.workers if worker not in servers]
        self._note_change()

    def _note_change(self) -> None:
        listed = [worker for worker in self.workers if worker.is_listed]
        urls: Urls = {role: [w.address for w in listed if w.role == role] for role in ROLES}
        for router in self.routers:
            router.set_urls(urls)
        self._changed.set()
