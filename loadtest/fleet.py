"""Starts a fleet for one test, from a short name such as `1P1D`, `2M` or `2P:tp4+1D:tp8`."""

import contextlib
import http.client
import json
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import psutil

from ..cluster.process import SPLITSERVE
from ..cluster.supervisor import open_channel
from ..core.config.settings import ROLES, Role
from ..core.security.keys import variable_of
from ..core.utils.errors import SetupError
from ..core.utils.logs import read_line
from ..core.utils.network import available_port, join_address
from .targets.openai_stream import error_message

_ROLES: dict[str, Role] = {"P": "context", "D": "generation", "M": "mixed"}
_PARALLELISM = {"tp": "tensor_parallel_size", "pp": "pipeline_parallel_size"}
_EXAMPLES = "Write it like 1P1D, 2M, 2P:tp4+1D:tp8 or 1M:max_num_tokens=64."
_HOST = "127.0.0.1"
_STOP_TIMEOUT_S = 10


@dataclass(frozen=True)
class FleetSpec:
    name: str  # as it was written
    sets: tuple[str, ...]  # what it means, as `--set` takes it


def parse_fleets(text: str) -> list[FleetSpec]:
    """Parses a list of fleets that commas separate."""
    specs = [parse_fleet(name) for name in _split(text, ",") if name]
    if not specs:
        raise SetupError(f"--fleets names no fleet. {_EXAMPLES}")
    names = [spec.name for spec in specs]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise SetupError(f"--fleets names {repeated} twice.")
    return specs


def parse_fleet(name: str) -> FleetSpec:
    """Parses groups of workers joined by `+`. Each option follows a colon, and is its group's."""
    name = name.strip()
    counts: dict[Role, int] = {}
    sets = []
    for group in re.split(r"\+(?=\s*\d+[PDMpdm])", name):
        workers, *options = _split(group, ":")
        if not re.fullmatch(r"(\d+[PDM])+", workers.upper()):
            raise SetupError(f"Cannot read {workers!r} in the fleet {name!r}. {_EXAMPLES}")
        settings = [pair for option in options for pair in _settings(option, name)]
        for count, letter in re.findall(r"(\d+)(\w)", workers.upper()):
            role = _ROLES[letter]
            if role in counts:
                raise SetupError(f"The fleet {name} has {letter} twice. Commas separate fleets.")
            counts[role] = int(count)
            sets += [f"{role}_servers.{pair}" for pair in settings]
    if not counts.get("mixed") and not (counts.get("context") and counts.get("generation")):
        raise SetupError(f"The fleet {name} cannot serve: it needs both a P and a D, or an M.")
    sets += [f"{role}_servers.num_instances={counts.get(role, 0)}" for role in ROLES]
    return FleetSpec(name, tuple(sets))


def _split(text: str, separator: str) -> list[str]:
    """Splits only outside brackets, since a setting's value may be a list or a mapping."""
    parts, depth = [""], 0
    for character in text:
        depth += (character in "[{") - (character in "]}")
        if character == separator and depth == 0:
            parts.append("")
        else:
            parts[-1] += character
    return [part.strip() for part in parts]


def _settings(option: str, name: str) -> list[str]:
    if "=" in option:
        return [option]
    if not re.fullmatch(r"([tp]p\d+)+", option.lower()):
        raise SetupError(f"{option!r} in the fleet {name} is not tpN, ppN or PATH=VALUE.")
    return [f"{_PARALLELISM[kind]}={n}" for kind, n in re.findall(r"(\wp)(\d+)", option.lower())]


@dataclass(frozen=True)
class Fleet:
    name: str
    url: str
    grpc_address: str
    pid: int  # of `up`, which is the router
    workers: list[dict[str, Any]]  # as /cluster_info lists them, with their pids
    _log: IO[bytes]

    def log(self) -> str:
        """Returns what the router and the workers have printed so far."""
        return _read(self._log)

    def flush_cache(self) -> None:
        connection = http.client.HTTPConnection(self.url.removeprefix("http://"))
        with contextlib.closing(connection):
            connection.request("POST", "/admin/flush_cache", b"{}")
            if (reply := connection.getresponse()).status != http.HTTPStatus.OK:
                raise SetupError(f"{self.name} kept its cache: {error_message(reply.read())}")


@contextlib.contextmanager
def start_fleet(
    spec: FleetSpec | str,
    model: str | Path | None = None,
    sets: Sequence[str] = (),
    files: Sequence[Path] = (),
    api_keys: Sequence[str] = (),
) -> Iterator[Fleet]:
    """Enters once every worker is ready. `sets` and `files` are `up`'s, and the spec wins.

    No process outlives the block, or this process if it is killed.
    """
    spec = parse_fleet(spec) if isinstance(spec, str) else spec
    port, grpc_port = available_port(_HOST), available_port(_HOST)
    addresses = [f"hostname={_HOST}", f"port={port}", f"grpc_port={grpc_port}", "tls=null"]
    command = [*SPLITSERVE, "up", *([str(model)] if model else [])]
    command += [f"--config={path}" for path in files]
    command += [f"--set={pair}" for pair in (*sets, *spec.sets, *addresses)]
    keys = {variable_of("API"): "\n".join(api_keys)}
    headers = {"authorization": api_keys[0]} if api_keys else {}
    with tempfile.TemporaryFile("a+b") as log, child_process(command, log, keys) as process:
        while not (workers := _ready_workers(port, headers)):
            if process.poll() is not None:
                lines = _read(log).strip().splitlines() or [f"status {process.returncode}"]
                cause = read_line(lines[-1])[1].removeprefix("Error: ")
                raise SetupError(f"The fleet {spec.name} did not start: {cause}")
            time.sleep(0.1)
        url = f"http://{join_address(_HOST, port)}"
        yield Fleet(spec.name, url, join_address(_HOST, grpc_port), process.pid, workers, log)


def clear_keys() -> None:
    """Unsets the user's keys, which are for their own servers and not for those that we start."""
    for name in list(os.environ):
        if re.match("SPLITSERVE_(API|ADMIN|CLUSTER)_KEY", name):
            del os.environ[name]


@contextlib.contextmanager
def child_process(
    command: list[str], log: IO[Any], environment: dict[str, str]
) -> Iterator[subprocess.Popen[Any]]:
    """Runs a splitserve command that ends with the block, or with this process."""
    clear_keys()
    with open_channel(os.environ | environment) as (ours, options):
        process = subprocess.Popen(command, stdout=log, stderr=subprocess.STDOUT, **options)
    with ours:
        try:
            yield process
        finally:
            _stop(process)


def _stop(process: subprocess.Popen[Any]) -> None:
    """Waits for the workers too, so that the next fleet has the cores and memory to itself."""
    workers = []
    with contextlib.suppress(psutil.Error):
        workers = psutil.Process(process.pid).children() if process.poll() is None else []
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_STOP_TIMEOUT_S)
    process.kill()
    process.wait()
    psutil.wait_procs(workers, _STOP_TIMEOUT_S)


def _ready_workers(port: int, headers: dict[str, str]) -> list[dict[str, Any]]:
    """Returns the workers, or an empty list until all of them are ready."""
    try:
        with contextlib.closing(http.client.HTTPConnection(_HOST, port, timeout=1)) as connection:
            connection.request("GET", "/cluster_info", headers=headers)
            fleets = json.load(connection.getresponse())["current_workers"]
    except (OSError, http.client.HTTPException):
        return []
    workers = [worker for fleet in fleets.values() for worker in fleet]
    return workers if all(worker["state"] == "ready" for worker in workers) else []


def _read(log: IO[bytes]) -> str:
    log.seek(0)
    return log.read().decode(errors="replace")
