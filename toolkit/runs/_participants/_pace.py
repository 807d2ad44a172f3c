"""How long a rank has gone without progress, and whether it has a reason."""

import time
from collections.abc import Callable, Iterator

from toolkit._errors import ToolkitError, contextmanager
from toolkit.diagnostics._api import mark_progress
from toolkit.runs._participants._participant import Attempt, BatchEvent, MetricsEvent, Participant
from toolkit.runs._participants._watched._watched import Watched

_EXCUSED_FACTOR = 20
_LEAST_EXCUSED_SECONDS = 30


class StallError(ToolkitError, TimeoutError):
    """What the report of a run without progress shows. It is never raised in the program."""

    def __init__(self, seconds: float, remark: str = "") -> None:
        super().__init__(f"no progress for {seconds:.0f} s{remark}")


class Pace(Participant):
    """`on_change` is called when an excuse begins or ends."""

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self.on_change: Callable[[], None] = lambda: None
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
        self._watched = self.attempt.find(Watched)
        self._has_limit = bool(self.attempt.record["stall"])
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
        seconds: float | None = self.attempt.record["stall"]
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
        mark_progress()
        name, stage = event.loader, event.stage
        before, self._stages[name] = self._stages.get(name), stage
        (self._open.add if stage in ("fetching", "in use") else self._open.discard)(name)
        if before == "in use":
            self._warm.add(name)
            if stage != "abandoned":
                self._count_step()
        # Each iteration may start workers, and a loader's first batch may compile the model.
        starts = stage == "fetching" and before not in ("fetching", "in use")
        self._is_first = starts or name not in self._warm
        self._was_training = self._has_limit and self._is_training()
        self._note_change()

    def metrics(self, event: MetricsEvent) -> None:
        if not self._stages:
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
        objects = list(self._watched.objects.values()) if self._watched else ()
        return any(getattr(thing, "training", None) is True for thing in objects)
