"""The ranks that a host's first rank starts beside itself. None outlives it."""

import ctypes
import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Sequence
from typing import Self

from ..core.config.settings import Role, WorkerSettings
from ..core.utils import gpus
from ..core.utils.errors import SetupError
from .lifeline import open_channel
from .process import SPLITSERVE, as_flags

_PR_SET_PDEATHSIG = 1


def die_with_parent() -> None:
    """For such a rank. If it is frozen, it would not notice its lifeline."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


class LocalRanks:
    def __init__(
        self, role: Role, settings: WorkerSettings, ranks: range, flags: Sequence[str]
    ) -> None:
        """The first of `ranks` is this process."""
        self._children: dict[int, tuple[subprocess.Popen[bytes], socket.socket]] = {}
        names = gpus.visible_gpus() if settings.may_use_gpu else []
        if 0 < len(names) < len(ranks):
            raise SetupError(
                f"{len(ranks)} ranks on this host each need a GPU, and it has {len(names)}. Lower "
                "tensor_parallel_size or pipeline_parallel_size, or set ranks_per_host."
            )
        for index, rank in enumerate(ranks[1:], start=1):
            command = [*SPLITSERVE, role, *as_flags(settings), *flags, f"--rank={rank}", "--port=0"]
            environment = os.environ | (gpus.starting_at(names, index) if names else {})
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
                news = [json.loads(each) for each in line.makefile("rb")]
                cause = f"Rank {rank} exited with status {process.returncode}."
                raise SetupError(news[-1].get("error", cause) if news else cause)
