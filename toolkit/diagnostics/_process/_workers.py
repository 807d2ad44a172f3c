"""A worker's report on its way to the parent process."""

from __future__ import annotations

import os
from types import TracebackType

from toolkit.diagnostics._capture._capture import capture_traceback
from toolkit.diagnostics._report import WorkerText


class WorkerTraceback(Exception):
    """The made-up cause of an exception from a worker, so that any traceback shows its values."""

    __module__ = "builtins"  # Python's own traceback then prints the bare name.

    def __init__(self, text: WorkerText) -> None:
        super().__init__()
        self.tb = text

    def __str__(self) -> str:
        return self.tb

    def __reduce__(self) -> tuple[object, ...]:
        return Exception, (str(self.tb),)


def attach_worker_text(error: BaseException, text: WorkerText) -> None:
    """In the parent: make the worker's report the cause, even of a frozen exception."""
    vars(BaseException)["__cause__"].__set__(error, WorkerTraceback(text))


def worker_text(
    error: BaseException, traceback: TracebackType | None, origin: str = ""
) -> WorkerText:
    """Capture an exception in a worker, while its frames are still there."""
    report = capture_traceback(error, traceback)
    text = WorkerText(f'\n"""\n{report.text()}"""')
    text.report = report
    text.origin = origin or f"in worker process {os.getpid()}"
    text.notes_sent = len(report._chain[-1]["notes"])
    return text
