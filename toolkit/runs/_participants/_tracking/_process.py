"""Calling a tracker in a process of its own."""

import contextlib
import os
import pkgutil
import signal
import subprocess
import sys
from collections.abc import Sequence
from multiprocessing.connection import Connection, Pipe
from typing import Any

from toolkit.runs._participants._tracking._tracker import TrackedRow, TrackedRun, Tracker

_SECONDS_AS_AN_ORPHAN = 60
_SECONDS_TO_EXIT = 5
# A scheduler signals every process of a job, and this one must still report the stop. Not
# `multiprocessing`, which would run the user's script again.
_PROGRAM = f"""
import signal, sys
for name in ("SIGTERM", "SIGUSR1", "SIGUSR2"):
    signal.signal(getattr(signal, name), signal.SIG_IGN)
sys.path[:] = sys.argv[3:]
from {__name__} import serve
serve(sys.argv[1], int(sys.argv[2]))
"""


class TrackerProcessError(Exception):
    """The text has the kind and the message of what the tracker raised."""


class TrackerProcess(Tracker):
    def __init__(self, kind: type[Tracker]) -> None:
        self._connection, theirs = Pipe()
        path = f"{kind.__module__}:{kind.__qualname__}"
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, path, str(theirs.fileno()), *sys.path],
                stdin=subprocess.DEVNULL,
                stdout=sys.__stderr__,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )

    def start(self, run: TrackedRun) -> str | None:
        tracked_id: str | None = self._call("start", run)
        return tracked_id

    def log(self, rows: Sequence[TrackedRow]) -> None:
        self._call("log", rows)

    def finish(self, status: str, report: str | None) -> None:
        self._call("finish", status, report)

    def close(self, *, gently: bool) -> None:
        """End the process, and those that its library has started."""
        if gently:
            with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                self._connection.send(None)
                self._process.wait(_SECONDS_TO_EXIT)
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def _call(self, method: str, *arguments: object) -> Any:
        try:
            self._connection.send((method, arguments))
            result, trouble = self._connection.recv()
        except (EOFError, OSError):
            raise TrackerProcessError("its process has ended") from None
        if trouble:
            raise TrackerProcessError(trouble)
        return result


def describe(error: BaseException) -> str:
    is_described = isinstance(error, TrackerProcessError)
    return str(error) if is_described else f"{type(error).__name__}: {error}"


def serve(path: str, descriptor: int) -> None:
    os.set_inheritable(descriptor, False)
    connection = Connection(descriptor)
    tracker = pkgutil.resolve_name(path)()
    is_open = False
    try:
        for method, arguments in iter(connection.recv, None):
            try:
                answer = getattr(tracker, method)(*arguments), None
                is_open = method != "finish"
            except Exception as error:
                answer = None, describe(error)
            connection.send(answer)
    except (EOFError, OSError):  # The run was killed, and would stay "running" in the tracker.
        signal.alarm(_SECONDS_AS_AN_ORPHAN)
        if is_open:
            tracker.finish("died", None)
