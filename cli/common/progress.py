"""Progress bars, such as those of workers that load their model."""

import logging
from collections.abc import Callable

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

logger = logging.getLogger(__name__)

_LOGGED_STEP = 0.5


class TerminalProgress(Progress):
    """Draws bars if stderr is a terminal. Otherwise `disable` is set, and subclasses log lines."""

    def __init__(self) -> None:
        console = Console(stderr=True)
        super().__init__(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=24),
            TextColumn("{task.fields[count]}"),
            TimeElapsedColumn(),
            console=console,
            transient=True,
            disable=not console.is_terminal,
            refresh_per_second=3,  # drawing delays a load test's reading of tokens
        )


class LoadProgress(TerminalProgress):
    def add_worker(self, description: str) -> Callable[[float], None]:
        """Returns the function that reports its progress, from 0 to 1."""
        task = self.add_task(description, total=1, count="")
        next_logged = 0.0

        def report(fraction: float) -> None:
            nonlocal next_logged
            self.update(task, completed=fraction)
            if self.disable and next_logged <= fraction < 1:
                logger.info("%s: %.0f%%", description, 100 * fraction)
                next_logged = fraction + _LOGGED_STEP

        report(0)
        return report
