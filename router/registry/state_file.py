"""The part of a fleet's state that outlives all of its servers: its weights and its adapters."""

import asyncio
import json
import logging
import os
import secrets
import tempfile
import time
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from google.protobuf.json_format import MessageToDict, ParseDict, ParseError
from grpc import StatusCode

from splitserve.v1.worker_pb2 import FleetState, WorkerInfo

from ...core.config.settings import Settings
from ...core.protocol.fleet_state import updates_in
from ...core.utils.errors import RequestError, SetupError, first_line

logger = logging.getLogger(__name__)

VERSION_KEY, VERSION = "splitserve_fleet_state", 1
_FOLDER = "fleet-state"
_TOGETHER_S = 60.0  # routers that start together may be this far apart
_HINT = "Set output_dir to a folder that it can read and write, or store_fleet_state to false"


class _Stored(NamedTuple):
    path: Path
    fleet_ids: set[str]
    digests: set[bytes]
    state: FleetState
    written_time: float


class StateFile:
    """One folder may hold the files of many fleets and models.

    A file is restored if it shares an id with this fleet and lists a worker's checkpoint.
    """

    def __init__(self, settings: Settings, has_own_workers: bool) -> None:
        """Raises `SetupError` if a file cannot be read, since it may be this fleet's."""
        router = settings.router
        self._ids = _fleet_ids(settings, has_own_workers) if router.store_fleet_state else set()
        self._is_nameless = router.store_fleet_state and not self._ids
        self._folder = Path(router.output_dir).expanduser().absolute() / _FOLDER
        self.path = self._folder / f"{secrets.token_hex(8)}.json"
        paths = _files_in(self._folder) if self._ids else []
        self._found = [each for each in map(_read, paths) if each]
        self._taken: list[Path] = []
        self._written = ""
        self._lock = asyncio.Lock()

    @property
    def was_taken(self) -> bool:
        return bool(self._taken)

    def take(
        self, info: WorkerInfo, known: FleetState, is_in_service: bool, accepted_s: float
    ) -> list[FleetState]:
        """Return what an earlier run stored for a fleet that had this worker's checkpoint.

        A file is stale if the fleet has served without it since: under this router, or under
        others, which accepted its first worker `accepted_s` ago.
        """
        alike = [each for each in self._found if info.checkpoint_digest in each.digests]
        self._found = [each for each in self._found if each not in alike]
        own = [each for each in alike if each.fleet_ids & self._ids]
        if alike and not own:
            logger.warning(
                "Not restoring the updated weights and adapters in %s, which are another fleet's "
                "(%s). With a fleet_name, a fleet keeps its state when its addresses change.",
                *(alike[0].path, ", ".join(sorted(alike[0].fleet_ids))),
            )
        for each in own[:]:
            has_served = is_in_service or _TOGETHER_S < accepted_s < time.time() - each.written_time
            if has_served and updates_in(each.state, known).ListFields():
                own.remove(each)
                _mark_stale(each.path)
        carried = known.weights
        for each in own:
            if carried.number and carried.weights_digest not in each.digests:
                each.state.ClearField("weights")  # the fleet has gone on, perhaps counting anew
            logger.warning(
                "Restoring the fleet's updated weights and adapters from %s. To start afresh, "
                "stop the fleet and delete that file.",
                each.path,
            )
            self._taken.append(each.path)
            self.path = self._taken[0]
        return [each.state for each in own]

    async def check(self) -> None:
        """Refuse a change that could not be stored, and so would be lost at a restart."""
        if self._is_nameless:
            logger.warning("On port 0, a restart loses this change unless fleet_name is set.")
        try:
            if self._ids:
                await asyncio.to_thread(self._try_folder)
        except OSError as error:
            message = f"Nothing was changed: {self._explain(error)}."
            raise RequestError(StatusCode.FAILED_PRECONDITION, message) from None

    async def write(self, state: FleetState, checkpoint_digests: Collection[bytes]) -> None:
        """Raises `RequestError`. A fleet that has had no update and no adapter has no file."""
        if not self._ids or not (state.weights.number or state.adapters):
            return
        digests = {*checkpoint_digests, state.weights.weights_digest, *state.weights.left_digests}
        lasting = FleetState(weights=state.weights, adapters=state.adapters)
        content = {
            VERSION_KEY: VERSION,
            "fleet": sorted(self._ids),
            "weights_digests": sorted(digest.hex() for digest in digests if digest),
            "state": MessageToDict(lasting, preserving_proto_field_name=True),
        }
        text = json.dumps(content, indent=1) + "\n"
        async with self._lock:
            try:
                if text != self._written:
                    await asyncio.to_thread(self._replace, text)
            except OSError as error:
                message = f"The change holds, but a restart would lose it: {self._explain(error)}."
                raise RequestError(StatusCode.DATA_LOSS, message) from None
            self._written = text

    def _try_folder(self) -> None:
        for folder in (self._folder.parent, self._folder):
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=self._folder).close()

    def _replace(self, text: str) -> None:
        self._try_folder()
        descriptor, name = tempfile.mkstemp(".part", dir=self._folder)
        try:
            with os.fdopen(descriptor, "w", encoding="utf-8") as file:
                file.write(text)
                file.flush()
                os.fsync(descriptor)
            Path(name).replace(self.path)
        finally:
            Path(name).unlink(missing_ok=True)
        folder = os.open(self._folder, os.O_RDONLY)
        try:
            os.fsync(folder)  # or a power cut could undo the rename
        finally:
            os.close(folder)
        while self._taken[1:]:  # this one has all that they had
            self._taken.pop().unlink(missing_ok=True)

    def _explain(self, error: OSError) -> str:
        problem = f"the router cannot store the fleet's state in {self._folder}"
        return f"{problem} ({error.strerror}). {_HINT}"


def _fleet_ids(settings: Settings, has_own_workers: bool) -> set[str]:
    """The ids that tell this fleet from others, and stay the same after a restart."""
    router = settings.router
    if router.fleet_name is not None:
        return {f"name {router.fleet_name}"}
    urls = {f"worker {url}" for fleet in settings.fleets.values() for url in fleet.urls}
    if urls and not has_own_workers:
        return urls
    return {f"port {router.port}"} if router.port else set()


def _mark_stale(path: Path) -> None:
    """Rename a stale file, or the next start of the whole fleet would restore it."""
    problem = "The fleet has gone on without the updated weights and adapters in"
    try:
        moved = path.replace(path.with_suffix(".stale"))
        logger.warning("%s %s, which is now %s.", problem, path, moved.name)
    except FileNotFoundError:  # another router has seen to it
        pass
    except OSError as error:
        logger.warning(
            "%s %s. Delete it, since this router cannot: %s.", problem, path, error.strerror
        )


def _files_in(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if path.suffix == ".json")
    except (FileNotFoundError, NotADirectoryError):
        return []
    except OSError as error:
        raise SetupError(
            f"The router cannot look for the fleet's state in {folder} ({error.strerror}). {_HINT}."
        ) from None


def _read(path: Path) -> _Stored | None:
    try:
        content = json.loads(path.read_bytes())
        if (version := content[VERSION_KEY]) > VERSION:
            raise SetupError(
                f"{path} is in format {version}, from a later release, and this one reads format "
                f"{VERSION}. Use that release, or delete the file to lose the state in it."
            )
        digests = set(map(bytes.fromhex, content["weights_digests"]))
        state = ParseDict(content["state"], FleetState())
        return _Stored(path, set(content["fleet"]), digests, state, path.stat().st_mtime)
    except FileNotFoundError:  # another router has just merged it into its own
        return None
    except OSError as error:
        raise SetupError(f"Cannot read a fleet's state in {path}: {error.strerror}.") from None
    except (ValueError, LookupError, TypeError, ParseError) as error:
        raise SetupError(
            f"{path} is damaged ({type(error).__name__}: {first_line(error)[:200]}). Put back a "
            "copy, or delete it to start without the updated weights and adapters that it named."
        ) from None
