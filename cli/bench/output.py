"""What `splitserve bench` shows and writes."""

import logging
import os
import time
from pathlib import Path

from rich.console import Console
from rich.table import Table

from ...core.utils.errors import SetupError
from ...loadtest.load.records import RequestRecord
from ...loadtest.plan import Findings
from ...loadtest.report.tables import describe, notes, tables
from ...loadtest.runs import OnRecord
from ..common.progress import TerminalProgress

logger = logging.getLogger(__name__)

_WIDTH = 100
_LOG_INTERVAL_S = 10


class BenchProgress(TerminalProgress):
    def stage(self, what: str, total: int | None = None) -> OnRecord:
        for task in self.task_ids:
            self.remove_task(task)
        task = self.add_task(what, total=total, count=f"0/{total}" if total else "")
        num_ended, num_failed, logged_s = 0, 0, time.monotonic()
        if self.disable:
            logger.info("%s", what)

        def advance(record: RequestRecord) -> None:
            nonlocal num_ended, num_failed, logged_s
            num_ended += 1
            num_failed += not record.is_completed
            count = f"{num_ended}/{total}" + (f", {num_failed} failed" if num_failed else "")
            self.update(task, completed=num_ended, count=count)
            if self.disable and time.monotonic() > logged_s + _LOG_INTERVAL_S:
                logger.info("%s: %s", what, count)
                logged_s = time.monotonic()

        return advance

    def show(self, what: str, num_done: int, total: int) -> None:
        """For a stage of a few long parts. Call it as the stage starts, and as each part ends."""
        if not any(task.description == what for task in self.tasks):
            self.stage(what, total)
        elif self.disable and num_done < total:
            logger.info("%s: %d/%d", what, num_done, total)
        self.update(self.task_ids[0], completed=num_done, count=f"{num_done}/{total}")


def show_findings(findings: Findings) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    console.width = min(console.width, _WIDTH) if console.is_terminal else _WIDTH
    facts = Table.grid(padding=(0, 2))
    facts.add_column(style="bold")
    facts.add_column(overflow="fold")
    for name, fact in describe(findings).items():
        facts.add_row(name, _printable(fact))
    console.print("", facts)
    for header, rows, num_labels in tables(findings):
        table = Table(box=None, pad_edge=False)
        for index, name in enumerate(header):
            if index < num_labels:
                table.add_column(name, overflow="fold")
            else:
                table.add_column(name, justify="right", no_wrap=True)
        for row in rows:
            table.add_row(*map(_printable, row))
        console.print("", table)
    for index, note in enumerate(notes(findings)):
        console.print("\n" * (index == 0) + f"Note: {_printable(note)}", style="yellow")


def check_outputs(outputs: dict[str, Path | None], inputs: list[Path | None]) -> None:
    """Checks that the output files can be written, before a long test rather than after it."""
    taken = [path.resolve() for path in inputs if path is not None]
    for flag, path in outputs.items():
        if path is None:
            continue
        if path.resolve() in taken:
            raise SetupError(f"{flag} {path} would overwrite another of this command's files.")
        taken.append(path.resolve())
        is_new = not os.path.lexists(path)
        try:
            path.open("a").close()
        except OSError as error:
            raise SetupError(f"Cannot write {flag} {path}: {error.strerror}.") from None
        if is_new:
            path.unlink()


def write_output(path: Path, text: str) -> bool:
    try:
        path.write_text(text, "utf-8", errors="replace")
    except OSError as error:
        logger.error("Cannot write %s: %s.", path, error.strerror)
        return False
    logger.info("Wrote %s", path)
    return True


def _printable(text: str) -> str:
    """Replaces control characters, so that a server's text cannot control the terminal."""
    return "".join(character if character.isprintable() else "?" for character in text)
