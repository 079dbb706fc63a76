"""A router or a worker, as `up` sees it: a placement group, with an actor in each bundle."""

import asyncio
import contextlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any, NamedTuple

import ray
from ray.exceptions import RayActorError, RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ...core.utils.errors import SetupError
from ..process import Message, Relay, RestartDelay, describe_end
from .host import Host, Node, ProcessSpec
from .resources import Resources

logger = logging.getLogger(__name__)

_STOP_S = 5  # for an actor to end its command. Otherwise its closed socket does.
_RemoteHost: Any = ray.remote(Host)


class FleetOptions(NamedTuple):
    """What the servers of one fleet have in common."""

    secrets: dict[str, str | None]
    folder: str
    relay: Relay
    timeout_s: float
    insecure: bool


class Server(ABC):
    def __init__(
        self,
        role: str,
        bundles: Sequence[Resources],
        shared: FleetOptions,
        needs_grace_period: bool,
    ) -> None:
        self.role, self.bundles = role, bundles
        self.kind = role if role == "router" else f"{role} server"
        self.address = ""
        self.has_loaded = False
        self.is_in_service = False
        """Once this is set, it is restarted when it exits. Before that, an exit is an error."""
        self.on_change: Callable[[], object] = lambda: None
        self._shared, self._needs_grace_period = shared, needs_grace_period
        self._is_leaving = False
        self._hosts: list[Any] = []
        self._running: asyncio.Task[None] | None = None
        self._group = ray.util.placement_group(list(bundles), "STRICT_SPREAD")

    async def wait_for_place(self) -> None:
        await self._group.ready()

    def start(self) -> asyncio.Task[None]:
        """The task ends once it has left, or with a `SetupError`."""
        self._hosts = [
            _RemoteHost.options(
                num_cpus=bundle.get("CPU", 0),
                num_gpus=bundle.get("GPU", 0),
                max_restarts=-1,
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, index),
            ).remote()
            for index, bundle in enumerate(self.bundles)
        ]
        self._running = asyncio.create_task(self._keep_running())
        return self._running

    async def drain(self) -> None:
        """Returns once it has finished its requests, or passed them on."""
        self._is_leaving = True
        if self._running is not None and self.has_loaded:
            with contextlib.suppress(RayError):
                await self._hosts[0].drain.remote()
            await asyncio.wait([self._running])

    async def remove(self) -> None:
        """End it at once, and give its resources back."""
        if self._running is not None:
            self._running.cancel()
            await asyncio.gather(self._running, return_exceptions=True)
        await _await_briefly([host.close.remote() for host in self._hosts])
        ray.util.remove_placement_group(self._group)

    @abstractmethod
    async def _prepare(self, nodes: list[Node]) -> list[list[str]]:
        """Take an address. Returns the arguments of each host's command."""

    def _on_message(self, message: Message) -> None:
        """Handles a message from the first host's command."""
        self.has_loaded |= "has_loaded" in message

    def _reset(self) -> None:
        """Resets its state after its commands have ended."""
        self.has_loaded = False

    async def _keep_running(self) -> None:
        delay = RestartDelay()
        while not self._is_leaving:
            try:
                cause = await self._run_once()
            except SetupError as error:
                cause = str(error)
            except RayActorError:
                cause = f"{self._name} was lost with its actor or its node."
            except RayError as error:
                cause = f"Ray cannot run the {self.kind}: {_last_line(error)}"
            had_loaded = self.has_loaded
            self._reset()
            self.on_change()
            if not self.is_in_service:
                raise SetupError(cause)
            if not self._is_leaving:
                stopping = _await_briefly([host.stop.remote() for host in self._hosts])
                await asyncio.gather(stopping, delay.wait(cause, had_loaded))

    async def _run_once(self) -> str:
        """Returns why it ended. A rank cannot restart alone, so one host's exit ends them all."""
        nodes = await self._locate()
        commands, shared = await self._prepare(nodes), self._shared
        self.on_change()
        for host, arguments in zip(self._hosts, commands, strict=True):
            launch = ProcessSpec(arguments, shared.secrets, shared.folder, self._needs_grace_period)
            await host.start.remote(launch)
        tasks = [asyncio.create_task(self._follow(*pair)) for pair in enumerate(nodes)]
        try:
            return await next(asyncio.as_completed(tasks))
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _locate(self) -> list[Node]:
        """Waits for the actors that Ray is restarting."""
        calls = [host.locate.options(max_task_retries=-1).remote() for host in self._hosts]
        located, timeout_s = asyncio.gather(*calls), self._shared.timeout_s
        try:
            if not (await asyncio.wait([located], timeout=timeout_s))[0]:
                if not self.is_in_service:
                    raise SetupError(f"Ray did not start the {self.kind} within {timeout_s:g} s.")
                logger.warning("%s waits for the cluster to have room for it.", self._name)
            nodes: list[Node] = await located
        except RayActorError as error:  # Ray gives up only on one that it cannot even construct
            raise SetupError(
                f"Ray cannot start the {self.kind}: {_last_line(error)} Every node needs "
                "splitserve, in the Python that Ray runs in."
            ) from None
        finally:
            located.cancel()
        for node in nodes:
            if node.version != (ours := version("splitserve")):
                raise SetupError(f"{node.ip} has splitserve {node.version}, and this is {ours}.")
        return nodes

    async def _follow(self, index: int, node: Node) -> str:
        while batch := await self._hosts[index].take_messages.remote():
            for message in batch:
                if "line" in message:
                    self._shared.relay(message["line"], self.role, message["pid"])
                elif "status" in message and message["error"]:
                    return f"The {self.kind} on {node.ip} failed: {message['error']}"
                elif "status" in message:
                    return f"{self._name} {describe_end(message['status'])}."
                elif index == 0:
                    self._on_message(message)
                    self.on_change()
        return f"{self._name} was lost with its actor."

    @property
    def _name(self) -> str:
        return f"The {self.kind} at {self.address}" if self.address else f"A {self.kind}"


async def _await_briefly(calls: list[Any]) -> None:
    """Waits a short time for calls to actors that may be gone."""
    with contextlib.suppress(TimeoutError):
        await asyncio.wait_for(asyncio.gather(*calls, return_exceptions=True), _STOP_S)


def _last_line(error: RayError) -> str:
    """Returns the cause, which Ray puts after the remote traceback."""
    return f"{str(error).strip().splitlines()[-1].rstrip('.')}."
