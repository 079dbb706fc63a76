"""A worker on Ray: a command on each of its hosts."""

from collections.abc import Callable

import ray

from ...core.config.settings import Role
from ...core.utils.network import join_address
from ..process import News, as_flags
from .host import Node
from .resources import Resources, Shape, on_node
from .server import Server, Surroundings


class WorkerServer(Server):
    def __init__(self, role: Role, shape: Shape, around: Surroundings) -> None:
        has_spans = shape.settings.otlp_config.otlp_traces_endpoint is not None
        super().__init__(role, shape.bundles, around, has_last_words=has_spans)
        self.shape = shape
        self.is_listed = False
        """Whether routers should look for it at its address."""
        self.report_progress: Callable[[float], None] = lambda fraction: None
        self._port = 0

    async def _prepare(self, nodes: list[Node]) -> list[list[str]]:
        first, ip = self._hosts[0], nodes[0].ip
        self._port = await first.find_port.remote(ip, self._port)
        self.address, self.is_listed = join_address(ip, self._port), True
        meeting = []
        if len(nodes) > 1:
            meeting.append(f"--leader={join_address(ip, await first.find_port.remote(ip, 0))}")
        resources = live_nodes()
        return [
            [
                self.role,
                f"--host={node.ip}",
                f"--port={0 if index else self._port}",
                f"--rank={index * self.shape.settings.num_local_ranks}",
                *meeting,
                *as_flags(on_node(self.shape.settings, resources.get(node.id, {}))),
            ]
            for index, node in enumerate(nodes)
        ]

    def _hear(self, news: News) -> None:
        super()._hear(news)
        if "progress" in news and not self.is_in_service:
            self.report_progress(news["progress"])

    def _forget(self) -> None:
        super()._forget()
        self.is_listed = False


def live_nodes() -> dict[str, Resources]:
    """All that each has, by its id."""
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
