"""A progress bar where standard error is a terminal, and only the notes elsewhere."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ggmlc.targets.base import Progress, Silent
from ggmlc.terminal import output

if TYPE_CHECKING:
    import rich.progress

_SPEED_PERIOD = 3600  # seconds. Calibration advances seldom and unevenly, so its speed is judged over a long time.


class _NotesOnly(Silent):
    def note(self, text: str) -> None:
        output.note(text)


class _Bar(_NotesOnly):
    def __init__(self, display: rich.progress.Progress) -> None:
        self._display = display
        self._task = display.add_task("Reading the model", total=None)

    def stage(self, title: str, total: int | None = None) -> None:
        self._display.remove_task(self._task)
        self._task = self._display.add_task(title, total=total)
        self._display.start()  # not earlier, because a download draws its own bar

    def advance(self, done: int) -> None:
        self._display.advance(self._task, done)

    def note(self, text: str) -> None:
        self._display.stop()
        super().note(text)


@contextmanager
def terminal_progress() -> Iterator[Progress]:
    if not sys.stderr.isatty():
        yield _NotesOnly()
        return
    from rich import progress
    from rich.console import Console

    columns = progress.TextColumn("{task.description}"), progress.BarColumn(), progress.TaskProgressColumn()
    times = progress.TimeElapsedColumn(), progress.TextColumn("left:"), progress.TimeRemainingColumn()
    display = progress.Progress(
        *columns, *times, console=Console(stderr=True), transient=True, speed_estimate_period=_SPEED_PERIOD
    )
    try:
        yield _Bar(display)
    finally:
        display.stop()
