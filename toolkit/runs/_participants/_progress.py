"""Following the loop's progress: on a terminal, by the clock, and on disk."""

import contextlib
import itertools
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from typing import TYPE_CHECKING, Any, TypeVar

from toolkit._errors import ToolkitError, contextmanager
from toolkit.datasets import Batch
from toolkit.datasets._api import Stage
from toolkit.diagnostics._api import loops_of, mark_progress
from toolkit.runs._participants._participant import (
    Attempt,
    BatchEvent,
    CheckpointEvent,
    EndEvent,
    MetricsEvent,
    Participant,
)
from toolkit.runs._store._inputs import BatchLog
from toolkit.runs._store._metrics import Row, format_row
from toolkit.runs._store._positions import OPEN, LoaderPosition, PositionFile

if TYPE_CHECKING:
    from rich.progress import Progress

Item = TypeVar("Item")

_SECONDS_PER_REDRAW = 0.1
_EXCUSED_FACTOR = 20
_LEAST_EXCUSED_SECONDS = 30
# Tags cost about as much as a small batch does. After the first batches, a loop that does next to
# nothing with them goes without.
_BATCHES_ALWAYS_TAGGED = 1000
_SECONDS_WORTH_TAGS = 0.001
_MOST_BATCHES_TO_WARM_UP = 100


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


class StallError(ToolkitError, TimeoutError):
    """What the report of a run without progress shows. It is never raised in the program."""

    def __init__(self, seconds: float, remark: str = "") -> None:
        super().__init__(f"no progress for {seconds:.0f} s{remark}")


class StepTimer(Participant):
    """`on_change` is called when an excuse begins or ends. `models` may be beside the watched."""

    def __init__(self, attempt: Attempt, models: Iterable[Any] = ()) -> None:
        super().__init__(attempt)
        self._models = models
        self.on_change: Callable[[], None] = lambda: None
        self._has_limit = bool(attempt.record.stall)
        self._was_excused = True
        self._excuses = 0
        self._stages: dict[str, str] = {}
        self._open: set[str] = set()
        self._warm: set[str] = set()  # The loaders whose first batch is behind them.
        self._is_first = True
        self._was_training = False
        self._steps = 0
        self._first_step = self._last_step = 0.0

    def start(self) -> None:
        mark_progress()

    @property
    def usual(self) -> float:
        """The mean seconds of a step."""
        return (self._last_step - self._first_step) / max(self._steps - 1, 1)

    @property
    def is_excused(self) -> bool:
        """Whether the program is at something that may take far longer than a step."""
        is_between_loops = bool(self._stages) and not self._open
        is_evaluating = self._was_training and not self._is_training()
        return bool(self._excuses) or self._is_first or is_between_loops or is_evaluating

    @property
    def limit(self) -> float | None:
        """The seconds without progress that would be a stall just now."""
        seconds = self.attempt.record.stall
        if seconds and self.is_excused:
            return max(_EXCUSED_FACTOR * seconds, _LEAST_EXCUSED_SECONDS)
        return seconds

    @contextmanager
    def excused(self) -> Iterator[None]:
        """Allow the block the time of a checkpoint."""
        mark_progress()
        self._excuses += 1
        self._note_change()
        try:
            yield
        finally:
            mark_progress()
            self._excuses -= 1
            self._note_change()

    def batch(self, event: BatchEvent) -> None:
        name, stage = event.loader, event.stage
        before, self._stages[name] = self._stages.get(name), stage
        is_in_loop = before in OPEN and stage in OPEN
        if is_in_loop and name in self._warm and not (self._was_excused or self._has_limit):
            if before == "in use":  # The usual step, which changes nothing else.
                self._count_step()
            return
        (self._open.add if stage in OPEN else self._open.discard)(name)
        if before == "in use":
            self._warm.add(name)
            if stage != "abandoned":
                self._count_step()
        # Each iteration may start workers, and a loader's first batch may compile the model.
        starts = stage == "fetching" and before not in OPEN
        self._is_first = starts or name not in self._warm
        self._was_training = self._has_limit and self._is_training()
        self._note_change()

    def metrics(self, event: MetricsEvent) -> None:
        if self._stages:  # Batches count the steps.
            self.attempt.mute(self.metrics)
        else:
            self._count_step()
            self._is_first = self._steps < 2  # The first row may come before the first step.
            self._was_training = self._has_limit and self._is_training()
            self._note_change()

    def _note_change(self) -> None:
        if self._was_excused != self.is_excused:
            self._was_excused = not self._was_excused
            self.on_change()

    def _count_step(self) -> None:
        self._steps += 1
        self._last_step = time.monotonic()
        self._first_step = self._first_step or self._last_step

    def _is_training(self) -> bool:
        objects = [*self.attempt.watched.values(), *self._models]
        return any(getattr(thing, "training", None) is True for thing in objects)


class Positions(Participant):
    """Notes where the loaders are, which sequences they gave, and how long the loop waited."""

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._file = PositionFile(attempt.folder, attempt.rank, attempt.positions)
        self._open_stages: dict[str, Stage] = {}
        self._batches = itertools.count()
        self._last_asked: dict[str, float] = {}
        self._log = BatchLog(attempt.folder, is_kept=attempt.rank == 0)
        self._thread: int | None = threading.get_ident()
        self._first_step, self._last_stage = attempt.step, ""
        self._warm_up: int | None = 0  # Counts the first batches.
        self._began = self._waited = 0.0

    def waited(self, seconds: float, stage: Stage) -> None:
        """Hear how long a loader took to come to this stage."""
        now = time.perf_counter()
        self._waited += seconds
        if self._warm_up is not None and self._is_warming_up(self._warm_up, stage):
            self._began, self._waited = now, 0.0
        if threading.get_ident() == self._thread:
            self._file.timing = f"[{int((now - self._began) * 1e6)},{int(self._waited * 1e6)}]"
        elif stage == "in use":  # Whether the loop waits for that thread cannot be seen.
            self._thread, self._file.timing = None, "null"

    def _is_warming_up(self, count: int, stage: Stage) -> bool:
        """Leave out the first batch and the first logged step, which start workers and compile."""
        is_in_loop, self._last_stage = stage == self._last_stage == "in use", stage
        has_logged = self.attempt.step != self._first_step
        is_over = has_logged or count > _MOST_BATCHES_TO_WARM_UP
        self._warm_up = None if is_over and count else count + 1
        return count < 2 or (has_logged and is_in_loop)

    def batch(self, event: BatchEvent) -> None:
        name, address, stage, tags, _ = event
        last = self.attempt.positions.get(name)
        if stage in OPEN:
            self._open_stages[name] = stage
            if last is not None and last.address is address:
                # A stream's tags are known only once the batch is fetched.
                found = tags() if last.tags == [] else last.tags
            else:
                found = tags() if self._can_afford_tags(name) else None
            self._file.put(LoaderPosition(name, address, stage, found), self.attempt.step)
            if found and stage == "in use":
                self._log.add(name, address, found)
        elif last is not None:  # Its address may be that of a peek which failed inside the loop.
            self._file.put(last._replace(stage=stage), self.attempt.step)

    @contextmanager
    def peeking(self, event: BatchEvent) -> Iterator[None]:
        """The loop may peek while it has a batch in hand, which is noted again afterwards."""
        name = event.loader
        before = self.attempt.positions.get(
            name, LoaderPosition(name, event.address, "finished", None)
        )
        stage_before = self._open_stages.get(name, "fetching")
        self.batch(event)
        yield
        self._file.put(before, self.attempt.step)
        self._open_stages[name] = stage_before

    def checkpoint(self, event: CheckpointEvent) -> None:
        self._log.flush()

    def end(self, event: EndEvent) -> None:
        self._log.flush()
        # A loader cannot tell an exception from a `break`; the exception knows the loops it left.
        failed_in: Sequence[Mapping[str, Any]] = loops_of(event.error) if event.error else ()
        for position in list(self.attempt.positions.values()):
            if facts := next((f for f in failed_in if _describes(f, position)), None):
                stage = self._open_stages[position.loader]
                self._file.put(
                    position._replace(stage=stage, tags=facts.get("tags")), self.attempt.step
                )
            elif position.stage != "finished" and (event.error or not event.is_abrupt):
                self._file.put(position._replace(stage="abandoned"), self.attempt.step)
        # A rank that was stopped in a step has not ended by itself, and can be replayed.
        self._file.close(self.attempt.step, ended=not (event.is_abrupt and event.report is None))

    def _can_afford_tags(self, loader: str) -> bool:
        """Decide it for a loader's next batch, by how long its last one took."""
        now = time.perf_counter()
        took, self._last_asked[loader] = now - self._last_asked.get(loader, 0.0), now
        return next(self._batches) < _BATCHES_ALWAYS_TAGGED or took > _SECONDS_WORTH_TAGS


def _describes(facts: Mapping[str, Any], position: LoaderPosition) -> bool:
    return (
        position.stage != "finished"
        and position.address[:2] == (facts.get("epoch"), facts.get("batch"))
        and (not position.tags or list(position.tags) == facts.get("tags"))
    )
