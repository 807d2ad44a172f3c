"""Noticing logged values that are not finite."""

import contextlib
import math
import shlex
import sys
import time
from dataclasses import dataclass, replace

from toolkit._errors import ToolkitError
from toolkit.diagnostics._api import printable
from toolkit.runs._participants._participant import Attempt, EndEvent, MetricsEvent, Participant
from toolkit.runs._store._metrics import to_json_value
from toolkit.runs._store._nan_note import Harm, NanNote, first_nan, save_nan_note
from toolkit.runs._store._positions import RankPosition

# A metric that has recovered before is noted again only if it then stays bad for so many rows.
_ROWS_THAT_LAST = 3


class NotFiniteError(ToolkitError, FloatingPointError):
    """Raised by `run.log` in a run that stops on NaN."""


@dataclass
class _Streak:
    """Rows of one metric that are all not finite. `note` describes the first."""

    note: NanNote
    rows: int = 0
    is_saved: bool = False


class NanWatch(Participant):
    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._were_finite: set[str] = set()
        self._noted: set[str] = set()
        self._streaks: dict[str, _Streak] = {}

    def metrics(self, event: MetricsEvent) -> None:
        bad = []
        for name, value in event.row.items():
            if isinstance(value, float) and not math.isfinite(value):
                bad.append(self._extend_streak(name, event))
            else:
                if name in self._streaks:
                    self._end_streak(self._streaks.pop(name))
                self._were_finite.add(name)
        if bad and self.attempt.record["stop_on_nan"]:
            raise NotFiniteError(f"{bad[0]}.")

    def end(self, event: EndEvent) -> None:
        for streak in self._streaks.values():
            self._save(streak)

    def _extend_streak(self, name: str, event: MetricsEvent) -> NanNote:
        if (streak := self._streaks.get(name)) is None:
            value = event.row[name]
            harm = Harm.LASTING if name in self._were_finite or value != value else Harm.PLACEHOLDER
            spelt, position = str(to_json_value(value)), RankPosition(list(event.loaders))
            note = NanNote(self.attempt.rank, event.step, name, spelt, time.time(), position, harm)
            streak = self._streaks[name] = _Streak(note)
        streak.rows += 1
        if name not in self._noted:
            self._noted.add(name)
            self._warn(streak.note)
            self._save(streak)
        elif streak.rows == _ROWS_THAT_LAST:
            self._save(streak)
        return streak.note

    def _end_streak(self, streak: _Streak) -> None:
        note = streak.note
        harm = Harm.PASSING_NAN if note.value == "NaN" else Harm.PASSING_INFINITY
        harm = harm if note.metric in self._were_finite or streak.rows == 1 else Harm.PLACEHOLDER
        if streak.is_saved:
            with contextlib.suppress(OSError):
                save_nan_note(self.attempt.folder, replace(note, harm=harm), replacing=note)

    def _save(self, streak: _Streak) -> None:
        if not streak.is_saved:
            streak.is_saved = True
            with contextlib.suppress(OSError):
                save_nan_note(self.attempt.folder, streak.note)

    def _warn(self, note: NanNote) -> None:
        """Warn of the first, on whichever rank, and once more if that one proves harmless."""
        folder = self.attempt.folder
        earlier = first_nan(folder)
        is_news = earlier is None or (earlier.harm > Harm.PASSING_NAN and note.value == "NaN")
        if is_news and not self.attempt.record["stop_on_nan"]:
            command = f"toolkit replay {shlex.quote(str(folder))} --isolate"
            advice = f"The run goes on. To find the cause: {command}"
            print(printable(f"warning: {note}. {advice}"), file=sys.stderr)
