"""Calling a tracker in a process of its own."""

import contextlib
import fcntl
import os
import pkgutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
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
sys.path[:] = sys.argv[5:]
from {__name__} import serve
serve(*sys.argv[1:5])
"""


class TrackerProcessError(Exception):
    """The text has the kind and the message of what the tracker raised."""


class TrackerProcess(Tracker):
    def __init__(self, kind: type[Tracker], lock: Path) -> None:
        self._connection, theirs = Pipe()
        arguments = (f"{kind.__module__}:{kind.__qualname__}", lock, theirs.fileno(), os.getpid())
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", _PROGRAM, *map(str, (*arguments, *sys.path))],
                stdin=subprocess.DEVNULL,
                stdout=2,  # Standard output is the program's own.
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


def serve(path: str, lock: str, descriptor: str, parent: str) -> None:
    threading.Thread(target=_end_after, args=[int(parent)], daemon=True).start()
    # That of a killed attempt may still be at work, and must not have the last word.
    with contextlib.suppress(OSError):
        fcntl.flock(os.open(lock, os.O_RDWR | os.O_CREAT, 0o666), fcntl.LOCK_EX)
    os.set_inheritable(int(descriptor), False)
    connection = Connection(int(descriptor))
    tracker = pkgutil.resolve_name(path)()
    is_open = False
    try:
        for method, arguments in iter(connection.recv, None):
            result = trouble = None
            try:
                result = getattr(tracker, method)(*arguments)
                is_open = method != "finish"
            except Exception as error:
                trouble = describe(error)
            connection.send((result, trouble))
    except (EOFError, OSError):  # The run was killed, and would stay "running" in the tracker.
        if is_open:
            tracker.finish("died", None)


def _end_after(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(1)
    time.sleep(_SECONDS_AS_AN_ORPHAN)
    os.killpg(os.getpid(), signal.SIGKILL)
