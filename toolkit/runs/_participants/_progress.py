"""The progress bar."""

import contextlib
import sys
import time
from collections.abc import Iterable, Iterator, Sized
from typing import TYPE_CHECKING, TypeVar

from toolkit.datasets import Batch
from toolkit.runs._participants._participant import Attempt, EndEvent, MetricsEvent, Participant
from toolkit.runs._store._metrics import Row, format_row

if TYPE_CHECKING:
    from rich.progress import Progress

Item = TypeVar("Item")

_SECONDS_PER_REDRAW = 0.1


class ProgressBar(Participant):
    """One line on a terminal, for the innermost loop that is being tracked."""

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._last_row: Row = {}
        self._display: Progress | None = None

    def metrics(self, event: MetricsEvent) -> None:
        self._last_row = event.row

    def end(self, event: EndEvent) -> None:
        self._close()

    def track(self, iterable: Iterable[Item]) -> Iterator[Item]:
        display = self._display = self._display or _new_display()
        task = display.add_task("", total=_length(iterable), status="", visible=False)
        display.start()
        drawn = 0.0
        try:
            for done, item in enumerate(iterable):
                # Drawn from here, not by a thread, which could hold a lock across a worker's fork.
                if time.monotonic() - drawn > _SECONDS_PER_REDRAW:
                    drawn = time.monotonic()
                    for other in display.tasks:
                        other.visible = other.id == task
                    batch = item if isinstance(item, Batch) else None
                    display.update(
                        task,
                        description=f"epoch {batch.epoch}" if batch else "",
                        completed=batch.index if batch else done,
                        status=format_row(self._last_row),
                        refresh=True,
                    )
                yield item
        finally:
            display.remove_task(task)
            if not display.tasks:
                self._close()

    def _close(self) -> None:
        if self._display is not None:
            self._display.stop()
            self._display = None


def _length(iterable: Iterable[object]) -> int | None:
    with contextlib.suppress(TypeError):  # A stream has `__len__`, and no length.
        return len(iterable) if isinstance(iterable, Sized) else None
    return None


def _new_display() -> "Progress":
    from rich import progress
    from rich.console import Console

    return progress.Progress(
        progress.TextColumn("{task.description}"),
        progress.BarColumn(bar_width=20),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.fields[status]}", markup=False),
        console=Console(stderr=True, soft_wrap=True),
        auto_refresh=False,
        transient=True,
        # Prints go above the bar. That is done through stderr, so never to a redirected stdout.
        redirect_stdout=sys.stdout.isatty(),
    )
