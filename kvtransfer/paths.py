"""The state of the path to each source, for `status`, the log and the metrics."""

import logging
from collections import Counter

from splitserve.v1.kv_transfer_pb2 import AgentState, KvPath, Obstacle

logger = logging.getLogger(__name__)

_MAX_PATHS = 64  # they travel with every step's load
_MAX_TEXT = 300


class Paths:
    def __init__(self) -> None:
        self._by_address: dict[str, KvPath] = {}
        self.reports = self._by_address.values()
        self.num_staged_pulls = Counter[tuple[str, str]]()
        """Between GPUs, by cause and hint."""

    def record_transport(self, source: AgentState, transport: str, reason: str) -> None:
        path = self._path_to(source)
        path.transport, path.reason = transport, reason[:_MAX_TEXT]

    def reason_for(self, source: AgentState) -> str:
        return self._path_to(source).reason

    def record_host_staging(self, source: AgentState, transport: str, why: Obstacle | None) -> None:
        """Covers all ranks of both workers. It warns once for a pair, unless the cause changes."""
        path = self._path_to(source)
        path.transport = path.transport or transport  # this rank may read only its other ranks
        if why is None:
            path.ClearField("host_staging")
        elif why != path.host_staging:
            path.host_staging.CopyFrom(why)
            message = "KV from %s is staged through host memory between two GPUs, because %s. %s"
            logger.warning(message, source.name, why.cause, why.mend)

    def count_staged_pull(self, why: Obstacle) -> None:
        counts, key = self.num_staged_pulls, (why.cause, why.mend)
        counts[key] = counts.pop(key, 0) + 1
        if len(counts) > _MAX_PATHS:
            del counts[next(iter(counts))]

    def record_failure(self, source: AgentState, cause: str) -> None:
        path = self._path_to(source)
        path.num_failed_pulls += 1
        path.last_failure = cause[:_MAX_TEXT]

    def _path_to(self, source: AgentState) -> KvPath:
        key = source.connection_info[:_MAX_TEXT], source.name[:_MAX_TEXT]
        path = self._by_address.pop(key[0], None)
        if path is None or path.owner != key[1]:  # a new worker at an old address starts afresh
            path = KvPath(owner=key[1], address=key[0])
        self._by_address[key[0]] = path
        if len(self._by_address) > _MAX_PATHS:
            del self._by_address[next(iter(self._by_address))]
        return path
