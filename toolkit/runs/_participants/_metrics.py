"""Writing rank 0's rows to `metrics.jsonl`, and noticing values that are not finite.

Each row is written exactly once, however often the run is resumed.
A resume cuts the file back to the checkpoint, and takes the later steps again. But what a program
logs between a checkpoint and its next batch, such as an evaluation, may not come again. Those rows
are the checkpoint's tail. A resume puts back each of them that the program does not log again.
"""

import contextlib
import json
import math
import os
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from toolkit._errors import ToolkitError, warn
from toolkit.datasets._api import BatchAddress
from toolkit.diagnostics._api import mark_as_late, printable
from toolkit.runs._participants._participant import (
    Attempt,
    BatchEvent,
    CheckpointEvent,
    EndEvent,
    MetricsEvent,
    Participant,
)
from toolkit.runs._store._metrics import (
    TIME,
    LineFile,
    is_of_gradients,
    losses_among,
    row_line,
    size_of,
    to_json_value,
)
from toolkit.runs._store._positions import (
    OPEN,
    Harm,
    LoaderPosition,
    NanNote,
    RankPosition,
    drop_nan_note,
    first_nan,
    nan_notes,
    save_nan_note,
    step_line,
)


class _Tail(NamedTuple):
    """It lasts while `loader` stays at `batch`, an epoch and a number, or the step at `step`."""

    id: str
    step: int
    loader: str | None
    batch: Sequence[int]

    def is_ended_by(self, position: LoaderPosition | BatchEvent) -> bool:
        return position.loader == self.loader and position.address[:2] != tuple(self.batch)

    def holds(self, event: MetricsEvent) -> bool:
        is_before_next_batch = self.loader and not any(map(self.is_ended_by, event.loaders))
        return bool(is_before_next_batch) or event.step <= self.step


class MetricsFile(Participant):
    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._rows = LineFile(attempt.folder.metrics)
        self._steps = LineFile(attempt.folder.steps)
        self._tail_rows = LineFile(attempt.folder.tails)
        self._tails: list[_Tail] = []
        self._resuming: dict[str, None] = {}  # Such loaders, in the order of their first batch.
        self._noted: dict[str, BatchAddress] = {}
        self._rows_by_loader: dict[str, int] = {}
        saved = attempt.resumed_from and attempt.resumed_from.state.get("tail")
        self._resumed = _Tail(*saved) if saved else None
        self._owed = self._read_tail(self._resumed) if self._resumed else []

    def batch(self, event: BatchEvent) -> None:
        if event.resumes and event.loader in self.attempt.positions:
            self._resuming[event.loader] = None
        if not (self._owed and self._resumed):
            self.attempt.mute(self.batch)
        elif event.resumes and event.stage == "fetching" and self._resumed.is_ended_by(event):
            self.attempt.step = max(self.attempt.step, self._owed[-1]["step"])

    def metrics(self, event: MetricsEvent) -> None:
        step, row = event.step, event.row
        if self._owed and self._resumed:
            names = [{*owed, TIME} for owed in self._owed]
            if not self._resumed.holds(event):
                self._put_back(len(self._owed))
            elif (own := {"step", *row, TIME}) in names:
                self._put_back(names.index(own))
                step = self._owed.pop(0)["step"]
                self.attempt.step = max(self.attempt.step, step)
        if self.attempt.rank > 0:
            return
        self._rows.write(line := row_line(step, row, event.time))
        if self._tails:
            self._tails = [tail for tail in self._tails if tail.holds(event)]
        if self._tails:
            self._tail_rows.write(f"[{json.dumps([tail.id for tail in self._tails])}, {line}]")
        # Note each loader that has moved since the last row, and last the one in use.
        positions = event.loaders
        if len(positions) > 1:
            main = RankPosition(positions).batch or positions[-1]
            positions = [*(position for position in positions if position is not main), main]
        for position in positions:
            loader, address, stage, _ = position
            if position is positions[-1] or self._noted.get(loader) != address:
                self._steps.write(step_line(event.step, position))
            self._noted[loader] = address
            self._rows_by_loader[loader] = self._rows_by_loader.get(loader, 0) + (stage in OPEN)

    def checkpoint(self, event: CheckpointEvent) -> None:
        if self._owed:
            self.attempt.step = max(self.attempt.step, self._owed[-1]["step"])
            event.state["step"] = self.attempt.step
            self._put_back(len(self._owed))
        event.state["metrics_bytes"] = size_of(self.attempt.folder.metrics)
        if self.attempt.record.observed:  # Its rows are its updates, and those all come again.
            return
        moves = self.attempt.positions
        # The loader that trains has a batch in hand, or had one for most rows, or came first.
        training = max(
            self._resuming,
            key=lambda name: (moves[name].stage == "in use", self._rows_by_loader.get(name, 0)),
            default=None,
        )
        batch = moves[training].address[:2] if training else ()
        tail = _Tail(os.urandom(4).hex(), self.attempt.step, training, batch)
        event.state["tail"] = tail
        # Nobody resumes from a checkpoint that a numbered one has followed.
        self._tails = [tail] if event.title.isdigit() else [*self._tails[:1], tail]

    def end(self, event: EndEvent) -> None:
        self._put_back(len(self._owed))

    def _put_back(self, count: int) -> None:
        rows, self._owed = self._owed[:count], self._owed[count:]
        for row in rows if self.attempt.rank == 0 else ():
            self._rows.append(row)

    def _read_tail(self, tail: _Tail) -> list[dict[str, Any]]:
        path = self.attempt.folder.tails
        lines = path.read_text().splitlines(keepends=True) if path.exists() else []
        rows = [json.loads(line)[1] for line in lines if tail.id in line and line.endswith("]\n")]
        if self.attempt.record.skipped:  # What was not finite came from the skipped sequences.
            return [row for row in rows if not any(isinstance(v, str) for v in row.values())]
        return rows


# A metric that has recovered before is noted again only if it then stays bad for so many rows.
_ROWS_WORTH_A_NOTE = 3
# A loss scaler that starts at 2**16 may skip 16 steps in a row.
_ROWS_THAT_LAST = 25
_SECONDS_THAT_LAST = 600  # For a loss that is logged rarely, such as once an epoch.


class NotFiniteError(ToolkitError, FloatingPointError):
    """Raised by `run.log`, or at the end of the run."""


@dataclass
class _Streak:
    """Rows of one metric that are all not finite. `note` describes the first."""

    note: NanNote
    rows: int = 0
    is_saved: bool = False
    began: float = field(default_factory=time.monotonic)

    @property
    def has_lasted(self) -> bool:
        is_old = time.monotonic() > self.began + _SECONDS_THAT_LAST
        return self.rows >= (_ROWS_WORTH_A_NOTE if is_old else _ROWS_THAT_LAST)


class NanWatch(Participant):
    """With `is_passive`, a loss that stays NaN fails the run only when the program has ended."""

    def __init__(self, attempt: Attempt, *, is_passive: bool = False) -> None:
        super().__init__(attempt)
        self._is_passive = is_passive
        self._were_finite: set[str] = set()
        self._noted: set[str] = set()
        self._longest_recovery: dict[str, int] = {}
        # Those that the checkpoint was taken in go on, or end if the run has been cured.
        self._streaks = {
            note.metric: _Streak(note, is_saved=True)
            for note in nan_notes(attempt.folder)
            if note.rank == attempt.rank and note.harm in (Harm.LASTING, Harm.PLACEHOLDER)
        }

    def metrics(self, event: MetricsEvent) -> None:
        bad: list[_Streak] = []
        for name, value in event.row.items():
            if isinstance(value, float) and not math.isfinite(value):
                bad.append(self._extend_streak(name, event))
            else:
                if name in self._streaks:
                    self._end_streak(self._streaks.pop(name))
                self._were_finite.add(name)
        stops = self.attempt.record.stop_on_nan
        for streak in bad if stops is not False else ():
            if stops and not is_of_gradients(streak.note.metric):
                raise self._failure(streak.note, ".")
            if streak.has_lasted and not self._is_passive and streak.note.metric in self._losses():
                raise self._failure(
                    streak.note,
                    f", and is still not finite at step {event.step}. If that is meant, give "
                    "--no-stop-on-nan, or stop_on_nan=False in a script.",
                )

    def finishing(self) -> None:
        for name in self._losses() if self.attempt.record.stop_on_nan is not False else ():
            streak = self._streaks.get(name)
            if streak and streak.rows > self._longest_recovery.get(name, 0):
                raise self._failure(streak.note, ", and was not finite again before the end.")

    def end(self, event: EndEvent) -> None:
        for streak in self._streaks.values():
            is_scalers = is_of_gradients(streak.note.metric) and not streak.has_lasted
            if is_scalers and event.status == "done" and len(self._streaks) == 1:
                drop_nan_note(self.attempt.folder, streak.note)
            else:
                self._save(streak)

    def _failure(self, note: NanNote, words: str) -> NotFiniteError:
        error = NotFiniteError(f"{note}{words}")
        if list(note.position.loaders) != list(self.attempt.positions.values()):
            mark_as_late(error)
        return error

    def _losses(self) -> list[str]:
        return losses_among({*self._were_finite, *self._streaks})

    def _extend_streak(self, name: str, event: MetricsEvent) -> _Streak:
        if (streak := self._streaks.get(name)) is None:
            value = event.row[name]
            is_placeholder = name not in self._were_finite and value == value
            is_placeholder &= name not in losses_among({*self._were_finite, *event.row})
            harm = Harm.PLACEHOLDER if is_placeholder else Harm.LASTING
            spelt, position = str(to_json_value(value)), RankPosition(list(event.loaders))
            note = NanNote(self.attempt.rank, event.step, name, spelt, time.time(), position, harm)
            streak = self._streaks[name] = _Streak(note)
        streak.rows += 1
        # A gradient's is noted at once, since it comes a step before the loss's and is nearer to
        # the cause. It is no news until it lasts.
        if is_of_gradients(name):
            self._save(streak)
            if streak.rows == _ROWS_THAT_LAST:
                self._warn(streak.note)
        elif name not in self._noted:
            self._noted.add(name)
            if streak.note.is_lasting and self._is_news():
                self._warn(streak.note)
            self._save(streak)
        elif streak.rows == _ROWS_WORTH_A_NOTE:
            self._save(streak)
        return streak

    def _end_streak(self, streak: _Streak) -> None:
        note, folder = streak.note, self.attempt.folder
        name = note.metric
        self._longest_recovery[name] = max(self._longest_recovery.get(name, 0), streak.rows)
        if not streak.is_saved:
            return
        was_cured = note.time < self.attempt.record.latest.started
        if was_cured or is_of_gradients(name) or note.harm == Harm.PLACEHOLDER:
            drop_nan_note(folder, note)
            return
        harm = Harm.PASSING_NAN if note.value == "NaN" else Harm.PASSING_INFINITY
        harm = harm if name in self._were_finite or streak.rows == 1 else Harm.PLACEHOLDER
        with contextlib.suppress(OSError):
            save_nan_note(folder, replace(note, harm=harm), replacing=note)

    def _save(self, streak: _Streak) -> None:
        if not streak.is_saved:
            streak.is_saved = True
            with contextlib.suppress(OSError):
                save_nan_note(self.attempt.folder, streak.note)

    def _is_news(self) -> bool:
        """Warn of the first, on whichever rank, and once more if that one proves harmless."""
        earlier = first_nan(self.attempt.folder)
        return earlier is None or earlier.harm > Harm.PASSING_NAN or is_of_gradients(earlier.metric)

    def _warn(self, note: NanNote) -> None:
        if not self.attempt.record.stop_on_nan:
            command = self.attempt.folder.command("replay", "--isolate")
            warn(printable(f"{note}. To find the cause: {command}"))
