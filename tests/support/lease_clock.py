"""A virtual clock for a worker process's leases. The test and the worker share it through files."""

import asyncio
import functools
import os
from pathlib import Path
from types import SimpleNamespace

_POLL_S = 0.01


class LeaseClock:
    def __init__(self, folder):
        self._folder = Path(folder)

    def environment(self):
        """A worker that is started in it uses this clock."""
        code = f"import lease_clock; lease_clock.LeaseClock({str(self._folder)!r}).install()"
        (self._folder / "sitecustomize.py").write_text(code)
        return {"PYTHONPATH": f"{self._folder}{os.pathsep}{Path(__file__).parent}"}

    def install(self):
        from splitserve.context_server.leases import Leases

        Leases.__init__ = functools.partialmethod(Leases.__init__, get_clock=lambda: self)

    def time(self):
        return self._read("now")

    def advance(self, seconds):
        self._write("now", self.time() + seconds)

    def last_renewal(self):
        """When a lease was last granted or renewed."""
        return self._read("renewal")

    def call_later(self, delay_s, callback, *arguments):
        self._write("renewal", now := self.time())

        async def call_when_due():
            while self.time() < now + delay_s:  # noqa: ASYNC110
                await asyncio.sleep(_POLL_S)
            callback(*arguments)

        task = asyncio.create_task(call_when_due())
        return SimpleNamespace(cancel=task.cancel, when=lambda: now + delay_s)

    def _read(self, name):
        path = self._folder / name
        return float(path.read_text()) if path.exists() else 0.0

    def _write(self, name, seconds):
        (unfinished := self._folder / f"{name}.tmp").write_text(repr(seconds))
        unfinished.replace(self._folder / name)
