"""The two kinds of server on Ray. A router learns its workers from files that its actor writes."""

from collections.abc import Callable
from pathlib import PurePosixPath
from typing import NamedTuple

import ray

from ...core.config.settings import ROLES, Role, RouterSettings, Settings
from ...core.utils.network import is_wildcard, join_address
from ..process import Message, as_flags
from .host import Node
from .resources import Resources, WorkerSpec, on_node, router_ports
from .server import FleetOptions, Server

Urls = dict[Role, list[str]]


class WorkerStatus(NamedTuple):
    """A worker, as a router sees it."""

    role: Role
    is_ready: bool
    is_accepted: bool
    """Whether the router has accepted it, even if it is paused or draining."""
    problem: str
    is_updated: bool
    """Whether its weights are other than those that it started on."""
    is_behind: bool = False
    """Whether it lacks the fleet's weights or state."""
    is_catching_up: bool = False
    """Whether it is getting them, and no try has failed."""


class RouterServer(Server):
    def __init__(self, settings: Settings, index: int, shared: FleetOptions) -> None:
        super().__init__("router", [_bundle(settings, index)], shared, needs_grace_period=True)
        self._settings, self._fleets = settings_of(settings, index), settings.fleets
        self._asked_ports = router_ports(settings.router, index)
        self._ports = [0, 0]
        self._urls: Urls = {role: [] for role in ROLES}
        self._has_files = False
        self.url = self.grpc_address = self.model_name = ""
        self.usual_input, self.is_ready = "", False
        self.workers: dict[str, WorkerStatus] = {}

    def set_urls(self, urls: Urls) -> None:
        """Calls to an actor run in order, so the last list wins."""
        if urls != self._urls and self._has_files:
            self._hosts[0].write_urls.remote(urls)
        self._urls = urls

    async def _prepare(self, nodes: list[Node]) -> list[list[str]]:
        (node,), (actor,), host = nodes, self._hosts, self._settings.hostname
        self._has_files = True
        await actor.write_urls.remote(self._urls)
        port, grpc_port = self._ports = [
            asked or await actor.find_port.remote(host, last)
            for asked, last in zip(self._asked_ports, self._ports, strict=True)
        ]
        shown = node.ip if is_wildcard(host) else host
        self.address, self.grpc_address = join_address(shown, port), join_address(shown, grpc_port)
        self.url = f"{'https' if self._settings.tls.cert_file else 'http'}://{self.address}"
        settings = self._settings.model_copy(update={"port": port, "grpc_port": grpc_port})
        arguments = ["router", "--supervised", *as_flags(settings)]
        arguments += ["--insecure"] * self._shared.insecure
        for role, fleet in self._fleets.items():
            file = str(PurePosixPath(node.urls_folder, role))
            own = {"num_instances": None, "urls": (), "urls_file": file}
            arguments += as_flags(fleet.model_copy(update=own), f"{role}_servers.")
        return [arguments]

    def _on_message(self, message: Message) -> None:
        super()._on_message(message)
        if "workers" in message:
            self.workers = {
                address: WorkerStatus(*status) for address, status in message["workers"].items()
            }
            self.is_ready = message["is_ready"]
        if "model_name" in message:
            self.model_name, self.usual_input = message["model_name"], message["usual_input"]

    def _reset(self) -> None:
        super()._reset()
        self._has_files = self.is_ready = False
        self.workers = {}


def settings_of(settings: Settings, index: int) -> RouterSettings:
    """A router that may move between nodes stores no state, since an old file could restore it."""
    own = {"store_fleet_state": False} if _may_go_anywhere(settings, index) else {}
    return settings.router.model_copy(update=own)


def _may_go_anywhere(settings: Settings, index: int) -> bool:
    """`--host` is an address of this node, so only a wildcard lets a router go elsewhere.

    The first stays even then, where clients can count on it. A head often offers no CPUs.
    """
    return bool(index) and is_wildcard(settings.router.hostname)


def _bundle(settings: Settings, index: int) -> Resources:
    if _may_go_anywhere(settings, index):
        return {"CPU": 1}
    return {f"node:{ray.util.get_node_ip_address()}": 0.001}


class WorkerServer(Server):
    def __init__(self, role: Role, spec: WorkerSpec, shared: FleetOptions) -> None:
        has_spans = spec.settings.otlp_config.otlp_traces_endpoint is not None
        super().__init__(role, spec.bundles, shared, needs_grace_period=has_spans)
        self.spec = spec
        self.is_listed = False
        """Whether routers should look for it at its address."""
        self.report_progress: Callable[[float], None] | None = None
        self._port = 0

    async def _prepare(self, nodes: list[Node]) -> list[list[str]]:
        first, ip = self._hosts[0], nodes[0].ip
        self._port = await first.find_port.remote(ip, self._port)
        self.address, self.is_listed = join_address(ip, self._port), True
        rendezvous = []
        if len(nodes) > 1:
            rendezvous.append(f"--leader={join_address(ip, await first.find_port.remote(ip, 0))}")
        resources = live_nodes()
        return [
            [
                self.role,
                f"--host={node.ip}",
                f"--port={0 if index else self._port}",
                f"--rank={index * self.spec.settings.num_local_ranks}",
                *rendezvous,
                *as_flags(on_node(self.spec.settings, resources.get(node.id, {}))),
            ]
            for index, node in enumerate(nodes)
        ]

    def _on_message(self, message: Message) -> None:
        super()._on_message(message)
        if "progress" in message and self.report_progress and not self.is_in_service:
            self.report_progress(message["progress"])

    def _reset(self) -> None:
        super()._reset()
        self.is_listed = False


def live_nodes() -> dict[str, Resources]:
    """Each live node's total resources, by its id."""
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
