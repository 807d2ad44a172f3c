"""Walking through the epochs as one rank."""

from collections.abc import Callable, Generator, Sequence
from typing import Any

from toolkit.datasets._loading import _lightning
from toolkit.datasets._loading._batch import Batch
from toolkit.datasets._loading._epoch import Step, Steps
from toolkit.datasets._loading._prefetching import Prefetching, prefetch
from toolkit.datasets._loading._source import BatchSource, make_batch
from toolkit.datasets._loading._state import Position
from toolkit.datasets._loading._supervision import Place, Stage
from toolkit.diagnostics._api import loop_context, mark_progress

Report = Callable[[Place, Stage, Callable[[], Sequence[str]]], None]


class _Progress:
    """The batch that an iteration is at, for the supervisor and for crash reports."""

    def __init__(self, source: BatchSource, report: Report | None, place: Place) -> None:
        self.place = place
        self._source = source
        self._report = report
        # None where the plan has them. Before the first batch there are none.
        self._tags: list[str] | None = []

    def at(self, place: Place, stage: Stage, tags: list[str] | None = None) -> None:
        self.place, self._tags = place, tags
        self.now(stage)

    def now(self, stage: Stage) -> None:
        mark_progress()
        if self._report:
            self._report(self.place, stage, self.tags)

    def tags(self) -> list[str]:
        return self._source.tags_for_report(self.place) if self._tags is None else self._tags

    def facts(self) -> dict[str, object]:
        return self._source.facts(self.place.epoch, self.place.batch, self.tags())


class Cursor:
    """A position, and the reading that is under way from it."""

    def __init__(
        self, source: BatchSource, rank: int, world_size: int, prefetching: Prefetching, epoch: int
    ) -> None:
        self.rank = rank
        self.world_size = world_size
        self.position = Position(epoch)
        # Whether the position was loaded, and no iteration has gone on from it yet.
        self.resumed = False
        # Whether the code that follows the user's loop has yet to run for this epoch.
        self.owes_empty_pass = False
        self._source = source
        self._prefetching = prefetching
        self._steps: Steps | None = None
        self._count: int | None = None  # Of the steps in the epoch that is being read.
        self._latest_iteration: object = None
        # The position before a batch that Lightning has fetched ahead, and not used yet.
        self._before_fetched_ahead: Position | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_steps": None, "_latest_iteration": None}

    @property
    def place(self) -> Place:
        """The place of the next batch."""
        epoch, step, _, history = self.position
        return Place(epoch, step, self.rank, self.world_size, history)

    @property
    def consumed(self) -> Position:
        """The position after the last batch that reached the user's loop."""
        return self._before_fetched_ahead or self.position

    def move_to(self, position: Position, *, resumed: bool = False) -> None:
        self._stop_reading()
        self.position, self._before_fetched_ahead = position, None
        self.resumed = self.owes_empty_pass = resumed

    def start(self, report: Report | None) -> Generator[Batch, None, None]:
        """Begin an iteration: the rest of this epoch, or the next epoch if nothing is left."""
        if self._before_fetched_ahead:
            self.move_to(self._before_fetched_ahead)
        place = self.place
        count = self._source.epoch(place.epoch).count(place)
        if count is not None and place.batch >= count and self._may_roll_over():
            self.move_to(Position(place.epoch + 1))
            return self.start(report)
        self._source.tell(self._source.epoch(place.epoch).losses(place))
        return self._iterate(_Progress(self._source, report, place))

    def _may_roll_over(self) -> bool:
        """Say whether an iteration that finds its epoch used up takes the next one."""
        return self.position.step > 0 and (not self.owes_empty_pass or _lightning.is_calling())

    def _iterate(self, progress: _Progress) -> Generator[Batch, None, None]:
        self._latest_iteration = progress
        try:
            with loop_context(progress.facts):
                yield from self._batches(progress)
        except GeneratorExit:
            if self._latest_iteration is progress:
                progress.now("abandoned")
            raise
        finally:
            # Reading in this process stays open, so that a stream need not be read again.
            if self._latest_iteration is progress and self._prefetching.num_workers:
                self._stop_reading()
        progress.now("finished")

    def _batches(self, progress: _Progress) -> Generator[Batch, None, None]:
        rolls_over = self._may_roll_over()
        self.resumed = self.owes_empty_pass = False
        fetched_ahead = _lightning.is_fetching_ahead()
        step = self._fetch(progress)
        if step is None and rolls_over:  # Only reading shows that a stream is used up.
            self.move_to(Position(self.position.epoch + 1))
            step = self._fetch(progress)
        number = self.position.epoch
        epoch = self._source.epoch(number)
        last: tuple[Place, list[str] | None] | None = None
        while step is not None:
            place, before = progress.place, self.position
            self.position = Position(number, place.batch + 1, step.done, place.history)
            self._before_fetched_ahead = before if fetched_ahead else None
            in_use, tags = last if fetched_ahead and last else (place, step.tags)
            progress.at(in_use, "in use", tags)
            last = place, step.tags
            self._source.tell(epoch.overshoot(step))
            yield make_batch(epoch, place, step)
            if self.position.epoch != number:  # By `set_epoch`, or by another iteration.
                return
            self._latest_iteration = progress
            step = self._fetch(progress)
        self.move_to(Position(number + 1))

    def _fetch(self, progress: _Progress) -> Step | None:
        place = self.place
        if self._steps is None:
            self._count = self._source.epoch(place.epoch).count(place)
        if self._count is None or place.batch < self._count:
            progress.at(place, "fetching")
        elif self._steps is None:
            return None
        try:
            self._steps = self._steps or self._read(place)
            return next(self._steps)
        except StopIteration as end:
            self._source.tell(end.value or {})
            return None
        except BaseException as error:
            self._stop_reading()
            self._source.note_place(error, place)
            raise

    def _read(self, place: Place) -> Steps:
        epoch = self._source.epoch(place.epoch)
        if not self._prefetching.num_workers:
            return epoch.steps(place)
        return prefetch(epoch, place, self._count, self._prefetching, str(self._source))

    def _stop_reading(self) -> None:
        steps, self._steps = self._steps, None
        if steps is not None:
            steps.close()
