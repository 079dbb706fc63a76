"""Installing, exporting for and starting OpenVINO GenAI.

It has an environment and a home of its own, where its telemetry is turned off. All of its code
runs in a network namespace that has only loopback.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from splitserve.core.utils.errors import SetupError
from splitserve.loadtest.targets.http_target import HttpTarget
from splitserve.models.config.checkpoint import Checkpoint

VERSION = "2026.4.1.0"
FOLDER = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "splitserve-openvino")

_PACKAGES = [f"openvino-genai=={VERSION}", "optimum-intel==2.2.0", "aiohttp"]
_BIN = FOLDER / "venv" / "bin"
_OFFLINE = ["unshare", "--map-root-user", "--net", "env", f"HOME={FOLDER}", "HF_HUB_OFFLINE=1"]


def export(checkpoint: Checkpoint) -> Path:
    """The model in OpenVINO's format, with its weights still in bfloat16."""
    _once(
        f"installed-{VERSION}",
        [sys.executable, "-m", "venv", _BIN.parent],
        [_BIN / "pip", "install", *_PACKAGES],
        [*_OFFLINE, _BIN / "opt_in_out", "--opt_out"],
    )
    folder = FOLDER / f"{Path(checkpoint.name).name}-{VERSION}"
    arguments = ["--model", checkpoint.folder, "--task", "text-generation-with-past", folder]
    _once(
        f"exported-{folder.name}",
        [*_OFFLINE, _BIN / "optimum-cli", "export", "openvino", *arguments],
    )
    return folder


@contextlib.contextmanager
def serve(model: Path, chunk_size: int) -> Iterator[HttpTarget]:
    server = [*_OFFLINE, _BIN / "python", "-P", Path(__file__).with_name("openvino_server.py")]
    with tempfile.TemporaryDirectory() as folder:
        socket = Path(folder, "socket")  # a path reaches into the namespace, where no port does
        command = [*server, model, str(chunk_size), socket]
        with subprocess.Popen(command, stdin=subprocess.PIPE) as process:  # it ends with its input
            while not socket.exists():
                if process.poll() is not None:
                    raise SetupError("OpenVINO's server did not start. Its message is above.")
                time.sleep(0.1)
            yield HttpTarget("http://openvino", unix_socket=socket)


def _once(step: str, *commands: list[str | Path]) -> None:
    if (FOLDER / step).exists():
        return
    print(f"Preparing OpenVINO in {FOLDER}: not yet {step}.", flush=True)
    FOLDER.mkdir(parents=True, exist_ok=True)
    for command in commands:
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            raise SetupError(f"{' '.join(map(str, command))} failed:\n{done.stderr[-2000:]}")
    (FOLDER / step).touch()
