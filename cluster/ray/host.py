"""The Ray actor. It runs one command at a time on its node, which ends when the actor does."""

import asyncio
import contextlib
import os
import signal
import tempfile
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import ray

from ...core.utils.network import available_port
from ..process import SPLITSERVE, ChildProcess, Message

_MOST_UNREAD = 100_000  # messages. Beyond it, as while `up` is frozen, lines are dropped.


class Node(NamedTuple):
    """The node that an actor runs on."""

    id: str
    ip: str
    version: str
    """The version of splitserve there."""
    urls_folder: str
    """Where `write_urls` writes."""


class ProcessSpec(NamedTuple):
    arguments: Sequence[str]
    secrets: dict[str, str | None]
    """Environment variables. None removes one that the node has."""
    folder: str
    """The working directory, if the node has it."""
    needs_grace_period: bool


class Host:
    """Queues the command's output and messages. The last message has its `status` and `error`."""

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="splitserve-")
        self._messages = asyncio.Queue[Message]()
        self._child: ChildProcess | None = None
        self._running: asyncio.Task[None] | None = None

    async def locate(self) -> Node:
        node_id, ip = ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address()
        return Node(node_id, ip, version("splitserve"), self._folder.name)

    async def find_port(self, host: str, preferred: int) -> int:
        """A server that is restarted keeps its address, if it can."""
        with contextlib.suppress(Exception):
            return available_port(host, preferred)
        return available_port(host)

    async def write_urls(self, urls: dict[str, list[str]]) -> None:
        """Atomically replaces the file of addresses of each role."""
        for name, addresses in urls.items():  # not on a thread, so that calls stay in order
            _replace(Path(self._folder.name, name), "".join(f"{each}\n" for each in addresses))

    async def start(self, launch: ProcessSpec) -> None:
        await self.stop()
        variables = {**os.environ, **launch.secrets}
        environment = {name: value for name, value in variables.items() if value is not None}
        folder = launch.folder if os.access(launch.folder, os.X_OK) else None
        command = [*SPLITSERVE, *launch.arguments]
        self._child = ChildProcess(command, environment, launch.needs_grace_period, folder)
        self._messages = asyncio.Queue()
        self._running = asyncio.create_task(_run(self._child, self._messages))

    async def take_messages(self) -> list[Message] | None:
        """Waits for messages. None means that the actor was restarted, and has no command."""
        if self._child is None:
            return None
        queue = self._messages
        return [await queue.get(), *(queue.get_nowait() for _ in range(queue.qsize()))]

    async def drain(self) -> None:
        if self._child is not None:
            self._child.send_signal(signal.SIGTERM)

    async def stop(self) -> None:
        if self._running is not None:
            if not self._running.cancelling():
                self._running.cancel()
            await asyncio.wait([self._running])

    async def close(self) -> None:
        await self.stop()
        self._folder.cleanup()


def _replace(path: Path, text: str) -> None:
    (draft := path.with_suffix(".new")).write_text(text)
    draft.replace(path)


async def _run(child: ChildProcess, message: asyncio.Queue[Message]) -> None:
    def on_line(line: str, pid: int) -> None:
        if message.qsize() < _MOST_UNREAD:
            message.put_nowait({"line": line, "pid": pid})

    status = -signal.SIGKILL.value
    try:
        status = await child.run(on_line, message.put_nowait)
    except OSError as error:
        child.error = f"Cannot start a process: {error.strerror}."
    finally:
        message.put_nowait({"status": status, "error": child.error})
