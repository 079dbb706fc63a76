"""Where a fleet's workers are: at fixed addresses, behind names, or listed in a file."""

import asyncio
import logging
import re
import socket
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from ...core.config.settings import ROLES, FleetSettings, Role, Settings
from ...core.utils.network import is_name, join_address, split_address
from ...core.utils.text_files import detect_encoding
from .remote_worker import RemoteWorker

logger = logging.getLogger(__name__)

_READ_INTERVAL_S = 0.5
_LOOKUP_INTERVAL_S = 1.0
_MAX_LOOKUPS_PER_S = 16
_MAX_FILE_BYTES = 1 << 20


class Listing(NamedTuple):
    """One worker of a fleet."""

    role: Role
    address: str
    url: str  # as the user wrote it, which may be a name for many


class Discovery:
    """Follows where the workers of every fleet are listed."""

    def __init__(self, settings: Settings, on_change: Callable[[], None]) -> None:
        """`on_change` is called after each poll, whatever that found."""
        self._fleets = {r: _FleetDiscovery(r, settings.fleets[r], on_change) for r in ROLES}
        self._drain_timeout_s = settings.router.drain_timeout_s
        self._duplicates: dict[tuple[Role, str], RemoteWorker] = {}  # by their other addresses

    def problems(self) -> list[str]:
        return [text for each in self._fleets.values() for text in each.problems.values()]

    async def run(self) -> None:
        """Runs until cancelled, or returns at once if all addresses are fixed."""
        await asyncio.gather(*(fleet.run() for fleet in self._fleets.values()))

    def compare(self, workers: list[RemoteWorker]) -> tuple[list[Listing], list[RemoteWorker]]:
        """Return the new listings, and the workers to forget. Other unlisted workers drain."""
        self._duplicates = {key: w for key, w in self._duplicates.items() if w.admitted_id}
        listed = {
            (listing.role, listing.address): listing
            for fleet in self._fleets.values()
            for listing in fleet.listings()
            if (listing.role, listing.address) not in self._duplicates
        }
        for worker in workers:
            listing = listed.pop((worker.listed_role, worker.address), None)
            is_listed = listing is not None and (worker.is_connected or not self._is_stale(listing))
            worker.set_listed(is_listed)
        new = [listing for listing in listed.values() if not self._is_stale(listing)]
        return new, list(filter(self._may_forget, workers))

    def note_duplicate(
        self, worker: RemoteWorker, worker_id: str, workers: list[RemoteWorker]
    ) -> bool:
        """Unlist a worker that is a second address of another, and return whether it is one."""
        for other in workers:
            is_same = other.listed_role == worker.listed_role and other.admitted_id == worker_id
            if is_same and other is not worker:
                self._duplicates[worker.listed_role, worker.address] = other
                return True
        return False

    def _is_stale(self, listing: Listing) -> bool:
        """Whether its name has stopped resolving."""
        return listing.url in self._fleets[listing.role].problems

    def _may_forget(self, worker: RemoteWorker) -> bool:
        """Its leases may be those of a client's own context phases, or of another router."""
        if worker.unlisted_since is None or worker.has_requests:
            return False
        has_waited = time.monotonic() - worker.unlisted_since > self._drain_timeout_s
        return has_waited or not worker.load.blocks.leased


class _FleetDiscovery:
    """If a name does not resolve or a file cannot be read, its last addresses stay listed."""

    def __init__(self, role: Role, fleet: FleetSettings, on_change: Callable[[], None]) -> None:
        self.problems: dict[str, str] = {}  # by url or path
        self._role: Role = role
        self._fleet = fleet
        self._on_change = on_change
        self._addresses: dict[str, list[str]] = {}  # by url
        self._lookups: dict[str, asyncio.Task[None]] = {}
        self._take_urls([])

    def listings(self) -> list[Listing]:
        urls = {each: url for url, addresses in self._addresses.items() for each in addresses}
        return [Listing(self._role, address, url) for address, url in urls.items()]

    async def run(self) -> None:
        try:
            while self._fleet.urls_file is not None:
                await self._read(Path(self._fleet.urls_file))
                self._start_lookups()
                self._on_change()
                await asyncio.sleep(_READ_INTERVAL_S)
            self._start_lookups()
            await asyncio.gather(*self._lookups.values())
        finally:
            for lookup in self._lookups.values():
                lookup.cancel()

    def _take_urls(self, from_file: list[str]) -> None:
        known = self._addresses
        self._addresses = {
            url: known.get(url, []) if is_name(split_address(url)[0]) else [url]
            for url in (*self._fleet.urls, *from_file)
        }
        for url in known.keys() - self._addresses.keys():
            self.problems.pop(url, None)
            if lookup := self._lookups.pop(url, None):
                lookup.cancel()

    def _start_lookups(self) -> None:
        for url in self._addresses.keys() - self._lookups.keys():
            if is_name(split_address(url)[0]):
                self._lookups[url] = asyncio.create_task(self._follow_name(url))

    async def _read(self, path: Path) -> None:
        try:
            self._take_urls(await asyncio.to_thread(read_urls, path))
        except OSError as error:
            self._report(str(path), f"Cannot read {path}: {error.strerror}.")
        except ValueError as error:
            self._report(str(path), f"{path} is left unread: {error}.")
        else:
            self.problems.pop(str(path), None)

    async def _follow_name(self, url: str) -> None:
        host, port = split_address(url)
        while True:
            try:
                self._addresses[url] = [join_address(ip, port) for ip in await resolve(host)]
            except (OSError, UnicodeError) as error:
                cause = error.strerror if isinstance(error, OSError) else "it is not a valid name"
                self._report(url, f"{host} does not resolve: {cause}.")
            else:
                self.problems.pop(url, None)
            self._on_change()
            await asyncio.sleep(max(_LOOKUP_INTERVAL_S, len(self._lookups) / _MAX_LOOKUPS_PER_S))

    def _report(self, source: str, problem: str) -> None:
        if self.problems.get(source) != problem:
            self.problems[source] = problem
            logger.warning("For the %s servers: %s", self._role, problem)


async def resolve(host: str) -> list[str]:
    """Its IPv4 addresses, or else its IPv6 ones: a host that has both would count twice."""
    found = await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
    of_ipv4 = [each for each in found if each[0] == socket.AF_INET]
    return sorted({str(address[0]) for *_, address in of_ipv4 or found})


def read_urls(path: Path) -> list[str]:
    """One HOST:PORT a line. Blank lines, and whatever follows a `#`, are skipped."""
    with path.open("rb") as file:
        data = file.read(_MAX_FILE_BYTES + 1)
    if len(data) > _MAX_FILE_BYTES:
        raise ValueError(f"it is over {_MAX_FILE_BYTES >> 20} MiB")
    text = data.decode(detect_encoding(data), "replace").removeprefix("\ufeff")
    lines = re.split(r"\r\n?|\n", text)  # `splitlines` would cut a Latin-1 comment at byte 0x85
    urls = []
    for number, line in enumerate(lines, start=1):
        if url := line.partition("#")[0].strip():
            try:
                split_address(url)
            except ValueError:
                raise ValueError(f"line {number} is not HOST:PORT") from None
            urls.append(url)
    return urls
