"""One Chrome trace, joined from the pieces that torch wrote."""

import gzip
import re
import tempfile
from pathlib import Path

_EVENTS = re.compile(rb'"traceEvents"\s*:\s*\[')


class TraceFile:
    """It appears whole, or not at all."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.num_steps = 0
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self._pieces: list[Path] = []

    def new_piece(self) -> Path:
        self._folder = self._folder or tempfile.TemporaryDirectory(
            prefix=f".{self.path.name}.", dir=self.path.parent, ignore_cleanup_errors=True
        )
        self._pieces.append(Path(self._folder.name, f"{len(self._pieces)}.json"))
        return self._pieces[-1]

    def write(self) -> bool:
        """False if there is nothing to. It parses nothing, since that would hold the GIL."""
        if self._folder is None:
            return False
        with self._folder as folder:
            pieces = [piece for piece in self._pieces if piece.exists()]
            if not pieces:
                return False
            with gzip.open(joined := Path(folder, "joined"), "wb", compresslevel=1) as file:
                for piece in pieces:
                    head, events = _split(piece.read_bytes())
                    file.write((head if piece is pieces[0] else b",") + events)
                file.write(b"]}")
            joined.rename(self.path)
        return True


def _split(trace: bytes) -> tuple[bytes, bytes]:
    """All that comes before its events, and those."""
    start, name_at = _EVENTS.search(trace), trace.rfind(b'"traceName"')
    if start is None or name_at < start.end():
        raise OSError("torch wrote only part of a trace. The disk may be full")
    return trace[: start.end()], trace[start.end() : trace.rindex(b"]", 0, name_at)]
