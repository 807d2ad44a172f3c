"""Noticing the first logged value that is not finite."""

import contextlib
import math
import shlex
import sys
import time

from toolkit._errors import ToolkitError
from toolkit.diagnostics._api import printable
from toolkit.runs._participants._participant import Attempt, MetricsEvent, Participant
from toolkit.runs._store._metrics import Row, to_json_value
from toolkit.runs._store._nan_note import NanNote, first_nan, save_nan_note
from toolkit.runs._store._positions import RankPosition


class NotFiniteError(ToolkitError, FloatingPointError):
    """Raised by `run.log` in a run that stops on NaN."""


def first_not_finite(row: Row) -> str | None:
    """Name a row's first metric that is NaN or infinite."""
    floats = ((name, value) for name, value in row.items() if isinstance(value, float))
    return next((name for name, value in floats if not math.isfinite(value)), None)


class NanWatch(Participant):
    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._is_noted = attempt.resumed_from is not None and first_nan(attempt.folder) is not None

    def metrics(self, event: MetricsEvent) -> None:
        attempt, stops = self.attempt, self.attempt.record["stop_on_nan"]
        if (self._is_noted and not stops) or (name := first_not_finite(event.row)) is None:
            return
        value, position = str(to_json_value(event.row[name])), RankPosition(list(event.loaders))
        note = NanNote(attempt.rank, event.step, name, value, time.time(), position)
        is_first = attempt.world_size == 1 or first_nan(attempt.folder) is None
        if not self._is_noted:
            self._is_noted = True
            with contextlib.suppress(OSError):
                save_nan_note(attempt.folder, note)
        if stops:
            raise NotFiniteError(f"{note}.")
        if is_first:
            command = f"toolkit replay {shlex.quote(str(attempt.folder))} --isolate"
            advice = f"The run goes on. To find the cause: {command}"
            print(printable(f"warning: {note}. {advice}"), file=sys.stderr)
