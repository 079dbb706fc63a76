"""The fleet of a chaos run: a router, and workers that are restarted when they die."""

import asyncio
import contextlib
import json
import secrets
from collections.abc import AsyncIterator, Callable, Sequence
from pathlib import Path
from typing import Any

import aiohttp
import psutil

from ...cluster.local import Placement
from ...cluster.process import SPLITSERVE, Site, WorkerProcess
from ...core.config.settings import ROLES, Role
from ...core.security.keys import variable_of
from ...core.utils.errors import SetupError
from ...core.utils.network import available_port, join_address
from ..fleet import child_process
from .greedy import TenantAccess

COUNTS: dict[Role, int] = {"context": 2, "generation": 2, "mixed": 0, "encoder": 0}
NUM_WORKERS = sum(COUNTS.values())

_HOST = "127.0.0.1"
_READY_TIMEOUT_S = 120

Worker = dict[str, Any]
"""A worker, as /cluster_info lists it."""


class ChaosFleet:
    def __init__(
        self,
        session: aiohttp.ClientSession,
        tenants: tuple[TenantAccess, TenantAccess],
        router_pid: int,
        processes: Sequence[WorkerProcess],
    ) -> None:
        self.checked_tenant, self.greedy_tenant = tenants
        self.router_pid = router_pid
        self.supervisors = [asyncio.create_task(each.run(lambda _: None)) for each in processes]
        self._session, self._processes = session, processes

    def restart_on(self, index: int, model: str) -> None:
        """Sets the checkpoint that this worker loads when it next starts."""
        self._processes[index].command.append(f"--set=model={json.dumps(model)}")

    async def workers(self) -> list[Worker]:
        """Lists the workers, with the context servers first."""
        async with self._session.get("/cluster_info") as response:
            fleets = (await response.json())["current_workers"]
        return [worker for role in ROLES for worker in fleets[f"{role}_servers"]]

    async def admin(self, call: str, worker: Worker) -> str | None:
        """Returns the error, if there is one."""
        async with self._session.post(f"/admin/{call}", json={"worker": worker["id"]}) as response:
            return (await response.json())["workers"][0]["error"]

    async def wait_until(
        self, condition: Callable[[list[Worker]], object], timeout_s: float = _READY_TIMEOUT_S
    ) -> list[Worker] | None:
        """Returns the workers once they meet the condition, or None after the timeout."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_s):
                while True:
                    for supervisor in filter(asyncio.Task.done, self.supervisors):
                        supervisor.result()
                    with contextlib.suppress(aiohttp.ClientConnectionError):  # it is starting
                        if condition(workers := await self.workers()):
                            return workers
                    await asyncio.sleep(0.1)
        return None

    async def wait_until_ready(self, indices: Sequence[int], least: int) -> list[Worker]:
        """Waits until the workers at `indices` are ready, and at least `least` in all."""

        def is_ready(workers: list[Worker]) -> bool:
            ready = {index for index, worker in enumerate(workers) if worker["state"] == "ready"}
            return len(ready) >= least and ready.issuperset(indices)

        if (workers := await self.wait_until(is_ready)) is None:
            raise SetupError(f"The fleet was not ready within {_READY_TIMEOUT_S} s.")
        return workers


@contextlib.asynccontextmanager
async def start_chaos_fleet(
    sets: Sequence[str], placements: Sequence[Placement], sites: Sequence[Site | None], log: Path
) -> AsyncIterator[ChaosFleet]:
    keys = {variable_of("cluster"): secrets.token_urlsafe()}
    port, grpc_port = available_port(_HOST), available_port(_HOST)
    url, grpc_address = f"http://{join_address(_HOST, port)}", join_address(_HOST, grpc_port)
    checked, greedy = (TenantAccess(url, grpc_address, secrets.token_urlsafe()) for _ in range(2))
    router_keys = {
        variable_of("admin"): (admin_key := secrets.token_urlsafe()),
        variable_of("API"): f"{checked.key} tenant=checked\n{greedy.key} tenant=greedy",
    }
    with log.open("a", buffering=1) as text:
        processes = [
            WorkerProcess(
                role, settings, environment | keys, site, lambda line, *_: print(line, file=text)
            )
            for (role, settings, environment), site in zip(placements, sites, strict=True)
        ]
        command = [*SPLITSERVE, "router"]
        command += [f"--{process.role}={process.address}" for process in processes]
        command += [f"--set={pair}" for pair in (*sets, f"port={port}", f"grpc_port={grpc_port}")]
        with child_process(command, text, keys | router_keys) as router:
            headers, timeout = {"authorization": admin_key}, aiohttp.ClientTimeout()
            async with aiohttp.ClientSession(url, headers=headers, timeout=timeout) as session:
                fleet = ChaosFleet(session, (checked, greedy), router.pid, processes)
                try:
                    await fleet.wait_until_ready((), NUM_WORKERS)
                    yield fleet
                finally:
                    for supervisor in fleet.supervisors:
                        supervisor.cancel()
                    await asyncio.gather(*fleet.supervisors, return_exceptions=True)


def memory_mb(pid: int) -> float:
    try:
        return psutil.Process(pid).memory_info().rss / 1e6
    except psutil.Error:
        return 0.0
