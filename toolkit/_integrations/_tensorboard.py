"""TensorBoard's event files, in the run's own folder."""

import functools
import json
import socket
import textwrap
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from toolkit.runs import TrackedRow, TrackedRun, Tracker
from toolkit.runs._api import RunFolder


class TensorBoard(Tracker):
    """Writes the records itself: `SummaryWriter.flush` leaves out what is still in its queue."""

    requires = ("tensorboardX",)
    is_local = True

    def start(self, run: TrackedRun) -> None:
        from tensorboardX import RecordWriter, summary
        from tensorboardX.proto.event_pb2 import SessionLog

        folder = RunFolder(run.dir).tensorboard
        folder.mkdir(exist_ok=True)
        self._file = RecordWriter(str(_next_file(folder)))
        self._step = run.step or 0
        self._write(0, time.time(), file_version="brain.Event:2")
        # Readers drop what earlier files have from this step on.
        restart = SessionLog(status=SessionLog.START)
        self._write(0 if run.step is None else run.step + 1, time.time(), session_log=restart)
        columns = {key: _column(value) for key, value in run.settings.items()}
        # Every event has a step. These wait for one that the run really has.
        self._waiting = [summary.hparams(columns, {})[1]]
        self._file.flush()

    def log(self, rows: Sequence[TrackedRow]) -> None:
        for row in rows:
            self._step = row.step
            self._write_waiting()
            for name, value in row.values.items():
                scalar = _scalar(name)
                scalar.value[0].simple_value = value
                self._write(row.step, row.time, summary=scalar)
        self._file.flush()

    def finish(self, status: str, report: str | None) -> None:
        from tensorboardX import summary

        self._waiting.append(summary.text("status", status))
        if report:  # Indented, it is a block of code to the Markdown reader.
            self._waiting.append(summary.text("crash", textwrap.indent(report, "    ")))
        self._write_waiting()
        self._file.close()

    def _write_waiting(self) -> None:
        while self._waiting:
            self._write(self._step, time.time(), summary=self._waiting.pop(0))

    def _write(self, step: int, moment: float, **content: Any) -> None:
        from tensorboardX.proto.event_pb2 import Event

        self._file.write(Event(step=step, wall_time=moment, **content).SerializeToString())


@functools.cache
def _scalar(name: str) -> Any:
    """Made once and without its value: tensorboardX logs a line for each odd name and each NaN."""
    from tensorboardX import summary

    return summary.scalar(name, 0.0)


def _column(value: Any) -> str | float:
    """TensorBoard keeps numbers as floats, which would round a long seed or refuse it."""
    is_exact = isinstance(value, str | float) or (isinstance(value, int) and abs(value) <= 2**53)
    return value if is_exact else json.dumps(value)


def _next_file(folder: Path) -> Path:
    """TensorBoard reads files in the order of their names, so no two may be of the same second."""
    stem = "events.out.tfevents"
    taken = (path.name.split(".")[3] for path in folder.glob(f"{stem}.*"))
    second = max([int(time.time()), *(int(text) + 1 for text in taken if text.isdecimal())])
    return folder / f"{stem}.{second}.{socket.gethostname()}"
