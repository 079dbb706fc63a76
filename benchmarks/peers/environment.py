"""A peer's own Python environment and home, outside the project.

Only pip has the network. All else runs in namespaces of its own, which have only loopback and end
with this process, even if the peer is stopped at the time.
"""

import contextlib
import http.client
import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path

import psutil

from splitserve.core.utils.errors import SetupError
from splitserve.models.config.checkpoint import Checkpoint

Command = Sequence[str | Path]

_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "splitserve-peers")
_TORCH, _TORCH_INDEX = "torch==2.13.0", "https://download.pytorch.org/whl/cpu"
_TOOLS = {"setpriv": "util-linux", "unshare": "util-linux", "ip": "iproute2", "c++": "g++"}
_ISOLATED = [
    *("setpriv", "--pdeathsig", "KILL"),
    *("unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"),
    *("sh", "-c", 'ip link set lo up && exec "$@"', "sh"),
]
_START_TIMEOUT_S = 600


@dataclass(frozen=True)
class Launch:
    """What a peer is asked to serve."""

    checkpoint: Checkpoint
    chunk_size: int  # the most tokens in a step
    kv_tokens: int
    kv_gib: int  # room for those
    num_slots: int  # for a server that divides its KV among a fixed number of requests
    quantization: str | None


class Environment:
    def __init__(self, name: str, version: str, variables: Mapping[str, str] | None = None) -> None:
        self.name, self.version = name, version
        self.folder = _CACHE / f"{name}-{version}"
        self.bin = self.folder / "venv" / "bin"
        self._variables = {
            "HOME": str(self.folder),
            "PATH": f"{self.bin}:{os.environ.get('PATH', os.defpath)}",
            "HF_HUB_OFFLINE": "1",
            "DO_NOT_TRACK": "1",
            **(variables or {}),
        }

    @property
    def site_packages(self) -> Path:
        return next(self.bin.parent.glob("lib/python*/site-packages"))

    def once(self, step: str, do: Callable[[], object]) -> None:
        """A step that was cut short runs again."""
        if not (self.folder / f"{step}.done").exists():
            print(f"Preparing {self.name} in {self.folder}: {step}", flush=True)
            self.folder.mkdir(parents=True, exist_ok=True)
            do()
            (self.folder / f"{step}.done").touch()

    def create(self) -> None:
        """With torch for CPUs, since PyPI's brings gigabytes of CUDA."""
        for tool, package in _TOOLS.items():
            if not shutil.which(tool):
                raise SetupError(f"{self.name} needs the program {tool}. Install {package}.")

        def install_torch() -> None:
            _run([sys.executable, "-m", "venv", self.bin.parent])
            try:
                self.install("--no-deps", "--no-index", _TORCH)
            except SetupError:
                self.install("--no-deps", "--index-url", _TORCH_INDEX, _TORCH)

        self.once("torch", install_torch)

    def install(self, *arguments: str) -> None:
        self.pip("install", "--no-compile", *arguments)

    def install_for_text(self, name: str, version: str, *others: str) -> None:
        """Leaves out torch's media packages, which would bring a CUDA build of it."""
        self.install("--no-deps", f"{name}=={version}")
        (package,) = distributions(name=name, path=[str(self.site_packages)])
        left_out = re.compile("^torch(audio|vision|codec)|extra ==")
        self.install(*(n for n in package.requires or () if not left_out.search(n)), *others)

    def pip(self, *arguments: str | Path) -> None:
        _run([self.bin / "python", "-m", "pip", *arguments])

    def run(self, *command: str | Path) -> str:
        """Returns all that it printed."""
        return _run([*_ISOLATED, *command], self._variables)

    def model_path(self, checkpoint: Checkpoint, suffix: str = "") -> Path:
        return self.folder / f"{Path(checkpoint.name).name}-{checkpoint.sample()}{suffix}"

    @contextlib.contextmanager
    def serve(self, command: Command, **variables: str) -> Iterator[tuple[int, Path]]:
        """Yields a ready server's pid and socket, whose path is the command's last argument.

        A path reaches into the namespace, where no port does.
        """
        with tempfile.TemporaryDirectory() as folder, (self.folder / "log").open("w+") as log:
            path = Path(folder, "http.sock")
            process = subprocess.Popen(
                [*_ISOLATED, *command, path],
                env=self._variables | variables,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
            try:
                deadline_s = time.monotonic() + _START_TIMEOUT_S
                while not _is_healthy(path):
                    if process.poll() is not None or time.monotonic() > deadline_s:
                        log.seek(0)
                        raise SetupError(f"{self.name} did not start:\n{log.read()[-3000:]}")
                    time.sleep(0.05)
                yield process.pid, path
            finally:
                children = psutil.Process(process.pid).children() if process.poll() is None else []
                for child in children:  # the namespace ends with it, and `unshare` waits for that
                    child.kill()
                if not children:
                    process.kill()
                process.send_signal(signal.SIGCONT)
                process.wait()


def _is_healthy(path: Path) -> bool:
    with contextlib.closing(http.client.HTTPConnection("localhost")) as connection:
        connection.sock = socket.socket(socket.AF_UNIX)
        connection.sock.settimeout(1)
        try:
            connection.sock.connect(str(path))
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except (OSError, http.client.HTTPException):
            return False


def _run(command: Command, variables: Mapping[str, str] | None = None) -> str:
    done = subprocess.run(
        command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, check=False
    )
    output = done.stdout.decode(errors="replace")
    if done.returncode:
        raise SetupError(f"{shlex.join(map(str, command))} failed:\n{output[-3000:]}")
    return output
