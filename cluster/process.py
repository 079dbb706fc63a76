"""Child processes on this machine: a worker that is restarted when it dies, and its ranks."""

import asyncio
import contextlib
import ctypes
import json
import logging
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from subprocess import PIPE, STDOUT
from typing import Any, NamedTuple, Self

from ..core.config.fields import Section
from ..core.config.settings import Role, WorkerSettings
from ..core.utils import gpus
from ..core.utils.errors import SetupError
from ..core.utils.network import available_port, join_address
from .supervisor import open_channel

logger = logging.getLogger(__name__)

# -P keeps the working directory off the path, where a folder could shadow a package.
SPLITSERVE = (sys.executable, "-P", "-m", "splitserve.cli")

_HOST = "127.0.0.1"
_FIRST_DELAY_S = 0.25
_LONGEST_DELAY_S = 30.0
_GRACE_PERIOD_S = 3.0  # for a child to flush its spans before it is killed
_LONGEST_LINE_BYTES = 16 << 20

Message = dict[str, Any]
"""One message from a server to its supervisor."""

Relay = Callable[[str, str, int], object]
"""Takes each line that a server prints, with its role and its pid."""
_PR_SET_PDEATHSIG = 1


class Site(NamedTuple):
    """Where a worker listens, and the command that puts a process there."""

    host: str
    port: int
    launcher: tuple[str, ...] = ()


class ChildProcess:
    """One run of a command, which ends when this process does."""

    def __init__(
        self,
        command: Sequence[str],
        environment: Mapping[str, str],
        needs_grace_period: bool = False,
        folder: str | None = None,
    ) -> None:
        """With `needs_grace_period`, one that has loaded is interrupted before it is killed."""
        self._command, self._environment, self._folder = command, environment, folder
        self._needs_grace_period = needs_grace_period
        self._process: asyncio.subprocess.Process | None = None
        self.has_loaded = False
        self.error: str | None = None
        """The error that it reported, if any."""

    async def run(
        self, on_line: Callable[[str, int], object], on_message: Callable[[Message], object]
    ) -> int:
        """Returns its exit status. Cancel this to end it. A line comes with the pid."""
        with open_channel(self._environment) as (ours, options):
            process = self._process = await asyncio.create_subprocess_exec(
                *self._command, stdout=PIPE, stderr=STDOUT, cwd=self._folder, **options
            )
        assert process.stdout is not None
        relay = asyncio.create_task(
            _read_lines(process.stdout, lambda line: on_line(line, process.pid))
        )
        reader, writer = await asyncio.open_connection(sock=ours, limit=_LONGEST_LINE_BYTES)
        try:
            with contextlib.suppress(ConnectionError):
                async for line in reader:
                    message = json.loads(line)
                    self.error = message.get("error")
                    self.has_loaded |= "has_loaded" in message
                    on_message(message)
            return await process.wait()
        finally:
            if self._needs_grace_period and self.has_loaded:
                self.send_signal(signal.SIGINT)
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(process.wait(), _GRACE_PERIOD_S)
            writer.close()
            self.send_signal(signal.SIGKILL)
            await process.wait()
            await relay

    def send_signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError):
            if self._process is not None:
                self._process.send_signal(number)


class WorkerProcess:
    def __init__(
        self,
        role: Role,
        settings: WorkerSettings,
        environment: dict[str, str],
        site: Site | None = None,
        relay: Relay = lambda line, role, pid: print(line, file=sys.stderr),
    ) -> None:
        """By default it takes a free port on loopback, and logs to our stderr."""
        self.role: Role = role
        self._environment = os.environ | environment
        self._relay = relay
        host, port, launcher = site or Site(_HOST, available_port(_HOST))
        self.address = join_address(host, port)
        self.command = [*launcher, *SPLITSERVE, role, f"--host={host}", f"--port={port}"]
        self.command += as_flags(settings)
        self._has_spans = settings.otlp_config.otlp_traces_endpoint is not None

    async def run(
        self,
        report_progress: Callable[[float], None],
        on_listening: Callable[[str], None] = lambda address: None,
    ) -> None:
        """Supervises the worker until cancelled. Raises `SetupError` if its first start fails."""
        delay, is_first_start = RestartDelay(), True

        def on_message(message: Message) -> None:
            if is_first_start and "progress" in message:
                report_progress(message["progress"])
            if "is_listening" in message:
                on_listening(self.address)

        while True:
            child = ChildProcess(self.command, self._environment, self._has_spans)
            status = await child.run(
                lambda line, pid: self._relay(line, self.role, pid), on_message
            )
            cause = (
                child.error or f"The {self.role} server at {self.address} {describe_end(status)}."
            )
            if is_first_start and not child.has_loaded:
                raise SetupError(cause)
            is_first_start = False
            await delay.wait(cause, child.has_loaded)


class RestartDelay:
    """The exponential backoff of a server that keeps failing to load."""

    def __init__(self) -> None:
        self._delay_s = _FIRST_DELAY_S

    async def wait(self, cause: str, had_loaded: bool) -> None:
        logger.warning("%s Restarting it.", cause)
        self._delay_s = _FIRST_DELAY_S if had_loaded else min(2 * self._delay_s, _LONGEST_DELAY_S)
        await asyncio.sleep(self._delay_s)


def describe_end(status: int) -> str:
    if status == 0:
        return "was drained"
    return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"


def as_flags(settings: Section, prefix: str = "") -> list[str]:
    given = settings.model_dump(mode="json", exclude_unset=True).items()
    return [f"--set={prefix}{key}={json.dumps(value, ensure_ascii=False)}" for key, value in given]


async def _read_lines(log: asyncio.StreamReader, take: Callable[[str], object]) -> None:
    unfinished = b""
    while data := await log.read(1 << 16):
        *lines, unfinished = (unfinished + data).split(b"\n")
        if len(unfinished) > _LONGEST_LINE_BYTES:
            lines, unfinished = [*lines, unfinished], b""
        for line in lines:
            take(line.decode(errors="replace"))
    if unfinished:
        take(unfinished.decode(errors="replace"))


def die_with_parent() -> None:
    """Has the kernel kill this rank with its parent. A frozen rank would not notice its exit."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


class LocalRanks:
    def __init__(
        self, role: Role, settings: WorkerSettings, ranks: range, flags: Sequence[str]
    ) -> None:
        """The first of `ranks` is this process."""
        self._children: dict[int, tuple[subprocess.Popen[Any], socket.socket]] = {}
        names = gpus.visible_gpus() if settings.may_use_gpu else []
        if 0 < len(names) < len(ranks):
            raise SetupError(
                f"{len(ranks)} ranks on this host each need a GPU, and it has {len(names)}. Lower "
                "tensor_parallel_size or pipeline_parallel_size, or set ranks_per_host."
            )
        for index, rank in enumerate(ranks[1:], start=1):
            command = [*SPLITSERVE, role, *as_flags(settings), *flags, f"--rank={rank}", "--port=0"]
            environment = os.environ | (gpus.env_starting_at(names, index) if names else {})
            with open_channel(environment) as (ours, options):
                self._children[rank] = subprocess.Popen(command, **options), ours

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.kill()

    def kill(self) -> None:
        for process, _ in self._children.values():
            process.kill()

    def check(self) -> None:
        """Raise if one has ended, with the reason that it gave."""
        for rank, (process, line) in self._children.items():
            if process.poll() is not None:
                message = [json.loads(each) for each in line.makefile("rb")]
                cause = f"Rank {rank} exited with status {process.returncode}."
                raise SetupError(message[-1].get("error", cause) if message else cause)
