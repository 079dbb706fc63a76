"""A fleet that lives for one test: a real `splitserve up`, as a child of this process."""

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

from ..cluster.lifeline import open_channel
from ..cluster.process import SPLITSERVE
from ..core.security.keys import variable_of
from ..core.utils.errors import SetupError
from ..core.utils.logs import read_line
from ..core.utils.network import available_port, join_address
from .fleet_spec import FleetSpec, parse_fleet

_HOST = "127.0.0.1"
_STOP_TIMEOUT_S = 10


@dataclass(frozen=True)
class Fleet:
    name: str
    url: str
    grpc_address: str
    pid: int  # of `up`, which is the router
    workers: list[dict[str, Any]]  # as /cluster_info lists them, with their pids
    _log: IO[bytes]

    def log(self) -> str:
        """What the router and the workers have printed so far."""
        return _read(self._log)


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


def forget_keys() -> None:
    """The user's keys are for their own servers, and not for those that we start."""
    for name in list(os.environ):
        if re.match("SPLITSERVE_(API|ADMIN|CLUSTER)_KEY", name):
            del os.environ[name]


@contextlib.contextmanager
def child_process(
    command: list[str], log: IO[Any], environment: dict[str, str]
) -> Iterator[subprocess.Popen[bytes]]:
    """A splitserve command that ends with the block, or with this process."""
    forget_keys()
    with open_channel(os.environ | environment) as (ours, options):
        process = subprocess.Popen(command, stdout=log, stderr=subprocess.STDOUT, **options)
    with ours:
        try:
            yield process
        finally:
            _stop(process)


def _stop(process: subprocess.Popen[bytes]) -> None:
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
    """Empty until all are ready."""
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
