"""The actor. It runs one command at a time on its node, and that command ends when it does."""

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
from ..process import SPLITSERVE, Child, News

_MOST_UNREAD = 100_000  # lines and news. Beyond it, as while `up` is frozen, lines are dropped.


class Node(NamedTuple):
    """Where an actor is."""

    id: str
    ip: str
    version: str
    """Of splitserve."""
    urls_folder: str
    """Where `write_urls` writes."""


class Launch(NamedTuple):
    arguments: Sequence[str]
    secrets: dict[str, str | None]
    """Variables. None removes one that the node has."""
    folder: str
    """The working directory, if the node has it."""
    has_last_words: bool


class Host:
    """What the command prints and says becomes news. The last has its `status` and `error`."""

    def __init__(self) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="splitserve-")
        self._news = asyncio.Queue[News]()
        self._child: Child | None = None
        self._running: asyncio.Task[None] | None = None

    async def locate(self) -> Node:
        node_id, ip = ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address()
        return Node(node_id, ip, version("splitserve"), self._folder.name)

    async def find_port(self, host: str, favourite: int) -> int:
        """A server that is restarted keeps its address, if it can."""
        with contextlib.suppress(Exception):
            return available_port(host, favourite)
        return available_port(host)

    async def write_urls(self, urls: dict[str, list[str]]) -> None:
        """A file for each key."""
        for name, addresses in urls.items():  # not on a thread, so that calls stay in order
            _replace(Path(self._folder.name, name), "".join(f"{each}\n" for each in addresses))

    async def start(self, launch: Launch) -> None:
        await self.stop()
        variables = {**os.environ, **launch.secrets}
        environment = {name: value for name, value in variables.items() if value is not None}
        folder = launch.folder if os.access(launch.folder, os.X_OK) else None
        command = [*SPLITSERVE, *launch.arguments]
        self._child = Child(command, environment, launch.has_last_words, folder)
        self._news = asyncio.Queue()
        self._running = asyncio.create_task(_run(self._child, self._news))

    async def take_news(self) -> list[News] | None:
        """Waits for some. None means that this actor is a new one, with no command."""
        if self._child is None:
            return None
        queue = self._news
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
    """A reader sees the old file or the new, and never a part."""
    (draft := path.with_suffix(".new")).write_text(text)
    draft.replace(path)


async def _run(child: Child, news: asyncio.Queue[News]) -> None:
    def take_line(line: str, pid: int) -> None:
        if news.qsize() < _MOST_UNREAD:
            news.put_nowait({"line": line, "pid": pid})

    status = -signal.SIGKILL.value
    try:
        status = await child.run(take_line, news.put_nowait)
    except OSError as error:
        child.error = f"Cannot start a process: {error.strerror}."
    finally:
        news.put_nowait({"status": status, "error": child.error})
