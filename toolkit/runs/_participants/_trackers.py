"""Trackers, and sending them rank 0's settings, metrics and end apart from the training loop."""

import contextlib
import fcntl
import importlib.util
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
from typing import Any, ClassVar, NamedTuple
from urllib.parse import quote

from toolkit import params, registry
from toolkit._errors import ToolkitTypeError
from toolkit._extras import require
from toolkit._logging import log
from toolkit._run_record import read_json, write_json
from toolkit._secrets import hide_known, redact
from toolkit._supervisor import exit_with_parent
from toolkit.diagnostics._api import printable
from toolkit.runs._participants._participant import (
    Attempt,
    CheckpointEvent,
    EndEvent,
    MetricsEvent,
    Participant,
)
from toolkit.runs._participants._stopping import seconds_from_environment
from toolkit.runs._store._metrics import TIME, parse_row, size_of

_ROWS_AT_ONCE = 1000
_PAUSE_SECONDS = 1
_LONGEST_PAUSE_SECONDS = 60
_WAIT_VARIABLE = "TOOLKIT_TRACKER_WAIT"
_SILENT_SECONDS = 5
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


class TrackedRun(NamedTuple):
    """A run, as a tracker sees it.

    Attributes:
        dir: The run's folder.
        settings: JSON values by dotted key, with secrets hidden.
        id: Random letters and digits, which stay the same when the run is resumed.
        step: The step that the run goes on from. Rows sent for later steps no longer hold. None if
            the tracker is about to get all rows from the first.
    """

    dir: Path
    settings: dict[str, Any]
    id: str
    step: int | None


class TrackedRow(NamedTuple):
    """One `run.log` call.

    Attributes:
        step: Its step.
        time: When it was logged, in seconds since 1970.
        values: The metrics, by name.
    """

    step: int
    time: float
    values: dict[str, float]


class Tracker:
    """Sends a run somewhere. Register a subclass in `registry.TRACKERS`.

    An installed package can offer one through the entry-point group `toolkit.trackers`.

    It is built without arguments, on rank 0, and its methods are called one at a time on a thread
    of their own. Each is optional, and may be slow. If `start` or `log` raises there is a warning,
    and the call is made again for as long as the run lasts. At its end a run waits up to 60 seconds
    for its trackers, or `TOOLKIT_TRACKER_WAIT` seconds; its exit status stays the same.

    A resume continues the same tracked run, and first sends the rows that it lacks: all of them,
    to a tracker that is new. A refused resume and a replay send nothing. After a kill or a failed
    call, some rows may arrive twice.

    The built-in trackers:

    - `tensorboard` has the texts `status` and `crash`. A checkpoint waits for its files, so they
      have every step before it, also after `kill -9`.
    - `mlflow` has the tag `toolkit.status` and the artifact `crash.txt`; `stopped` and
      `interrupted` are `KILLED`. A setting that a resume changes is the tag `resumed.KEY`. A name
      that MLflow would refuse gets `_` and a short hash, and a setting is cut at 5,000 characters.
      What a server refuses is named in a warning, and all else is sent.
    - `wandb` has `toolkit.status` in its summary, and the file `crash.txt`; all but `done` have
      exit code 1. The axis of its charts is `step`. It confirms uploads only at the end, so after
      a kill all rows since the last orderly end are sent again. It records no console output,
      command line, packages or git state.

    If the training process alone is killed, the last two get the status `died`.

    Attributes:
        requires: Modules without which a run is refused before it starts.
        own_process: Call it in another process, where its library cannot draw from the run's
            random generators or hold a lock during a fork. The class must be importable.
        is_local: It only writes files, so a checkpoint waits until it has all rows.
        queues_rows: `log` returns before the upload. Rows then count as delivered only once
            `finish` has returned, and a resume sends the others again.
    """

    requires: ClassVar[tuple[str, ...]] = ()
    own_process: ClassVar[bool] = False
    is_local: ClassVar[bool] = False
    queues_rows: ClassVar[bool] = False

    def start(self, run: TrackedRun) -> str | None:
        """Go on with the tracked run `run.id`, or make it if there is none.

        If the service chooses its own id, return that. It is `run.id` after a resume.
        """
        return None

    def log(self, rows: Sequence[TrackedRow]) -> None:
        """Take up to 1,000 rows. Once it returns, they count as delivered, unless `queues_rows`."""

    def finish(self, status: str, report: str | None) -> None:
        """Take the final status, and the text of the crash report if there is one."""


def check_trackers(names: tuple[str, ...]) -> None:
    """Refuse, before a folder is made, a tracker that is unknown or not installed."""
    for name in names:
        _tracker_class(name)
        seconds_from_environment(_WAIT_VARIABLE)


class Trackers(Participant):
    """A resume may yet be refused, and what a tracker was told cannot be taken back.

    So after a resume the queues begin only with the first row, checkpoint or end.
    """

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self._queues: list[UploadQueue] = []
        self._has_begun, self._seconds = False, 0.0

    def start(self) -> None:
        attempt = self.attempt
        for name in attempt.record.trackers if attempt.rank == 0 else ():
            try:
                self._seconds = seconds_from_environment(_WAIT_VARIABLE)
                self._queues.append(UploadQueue(name, attempt))
            except Exception as error:  # Such as one that the run remembers from another machine.
                _warn(name, f"is left out: {describe(error)}")
        if len(attempt.record.attempts) == 1:
            self._begun()

    def metrics(self, event: MetricsEvent) -> None:
        self._begun()
        self.attempt.mute(self.metrics)

    def checkpoint(self, event: CheckpointEvent) -> None:
        for queue in self._begun():
            if queue.kind.is_local:
                queue.flush(self._seconds)

    def end(self, event: EndEvent) -> None:
        if not self._queues or (event.is_refused and not self._has_begun):
            return
        queues, self._queues = self._begun(), []
        report = hide_known(event.report.text()) if event.report else None
        deadline = time.monotonic() + self._seconds
        try:
            for queue in queues:
                queue.finish(event.status, report)
            for queue in queues:
                queue.wait(deadline)
        finally:
            for queue in queues:
                queue.dismiss()

    def close(self) -> None:
        for queue in self._queues:
            queue.cancel()

    def _begun(self) -> list["UploadQueue"]:
        if not self._has_begun:
            self._has_begun = True
            self._queues = [queue for queue in self._queues if queue.begin()]
        return self._queues


def _tracker_class(name: str) -> type[Tracker]:
    kind = registry.TRACKERS[name]
    if not (isinstance(kind, type) and issubclass(kind, Tracker)):
        raise ToolkitTypeError(
            f"The tracker {name!r} must be a subclass of runs.Tracker; found {kind!r}."
        )
    if kind.own_process and (kind.__module__ == "__main__" or "<locals>" in kind.__qualname__):
        raise ToolkitTypeError(
            f"The tracker {name!r} has own_process set, but another process cannot import it. "
            "Move the class to the top level of a module."
        )
    for module in kind.requires:
        # An import takes seconds, and on the tracker's thread it would not be safe with a fork.
        if not kind.own_process or importlib.util.find_spec(module) is None:
            require(module, purpose=f"The tracker {name!r}")
    return kind


class UploadQueue:
    """A thread that takes a run to one tracker.

    It reads the rows from `metrics.jsonl` and notes on disk how far it came. So a backlog takes
    next to no memory, and what a kill or an outage kept from the tracker is sent after a resume.
    """

    def __init__(self, name: str, attempt: Attempt) -> None:
        self.name, self.kind = name, _tracker_class(name)
        settings = params.load(attempt.folder.path).ToDict(flat=True)
        self._metrics = attempt.folder.metrics
        self._note = attempt.folder.state / "trackers" / f"{quote(name, safe='')}.json"
        noted: dict[str, Any] = {"id": os.urandom(8).hex(), "sent_bytes": 0}
        if self._note.exists():
            noted = read_json(self._note)
        # A resume has cut the file back to the checkpoint.
        self._sent_bytes: int = min(noted["sent_bytes"], size_of(self._metrics))
        step = attempt.step if self._sent_bytes else None
        self._run = TrackedRun(attempt.folder.path, settings, noted["id"], step)
        self._rows: list[TrackedRow] = []
        self._read_bytes = self._logged_bytes = self._sent_bytes
        self._is_started = self._is_dismissed = False
        self._trouble: str | None = None
        self._ending: tuple[str, str | None] | None = None
        self._wake = threading.Event()
        self._progress = threading.Condition()
        self._may_begin = threading.Event()
        # Started now, since no thread starts while Python exits, where a run may end.
        self._thread = threading.Thread(target=self._work, name=f"tracker {name}", daemon=True)
        self._thread.start()

    def begin(self) -> bool:
        """Tell whether the tracker could be made."""
        try:
            self._save_note()
            kind, lock = self.kind, self._note.with_suffix(".lock")
            self._tracker = TrackerProcess(kind, lock) if kind.own_process else kind()
        except Exception as error:
            self._is_dismissed = True
            _warn(self.name, f"is left out: {describe(error)}")
        self._may_begin.set()
        return not self._is_dismissed

    def cancel(self) -> None:
        """End the thread of one that has not begun."""
        self._is_dismissed = True
        self._may_begin.set()

    def flush(self, seconds: float) -> None:
        """Wait until the tracker has every row, or fails."""
        size = size_of(self._metrics)
        self._wake.set()
        with self._progress:
            self._progress.wait_for(lambda: self._logged_bytes >= size or self._trouble, seconds)

    def finish(self, status: str, report: str | None) -> None:
        self._ending = status, report
        self._wake.set()

    def wait(self, deadline: float) -> None:
        self._thread.join(min(_SILENT_SECONDS, deadline - time.monotonic()))
        if self._thread.is_alive() and (left := deadline - time.monotonic()) > 0:
            log.info("Waiting up to %.0f s for the tracker %r.", left, self.name)
            self._thread.join(left)

    def dismiss(self) -> None:
        """Stop for good, and say if the tracker lacks something."""
        with self._progress:
            self._is_dismissed = True
        is_over = not self._thread.is_alive()
        trouble = self._trouble if is_over else self._trouble or "it did not answer in time"
        if isinstance(self._tracker, TrackerProcess):
            self._tracker.close(gently=is_over)
        if trouble:
            _warn(self.name, f"did not get the whole run: {trouble}. A resume sends what it lacks.")

    def _work(self) -> None:
        self._may_begin.wait()
        if self._is_dismissed:
            return
        pause, has_warned = _PAUSE_SECONDS, False
        while self._ending is None:
            self._try_to_deliver()
            if self._trouble and not (has_warned or self._ending):
                has_warned = True
                _warn(self.name, f"failed: {self._trouble}. The run goes on, and keeps trying.")
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS) if self._trouble else _PAUSE_SECONDS
            self._wake.wait(pause)
            self._wake.clear()
        self._try_to_deliver()
        if self._is_started and not self._is_dismissed:
            try:
                self._tracker.finish(*self._ending)
                self._note_sent(self._logged_bytes)
            except BaseException as error:
                self._trouble = describe(error)

    def _try_to_deliver(self) -> None:
        try:
            self._deliver()
            self._trouble = None
        except BaseException as error:  # Also a library's `sys.exit`.
            self._trouble = describe(error)
        with self._progress:
            self._progress.notify_all()

    def _deliver(self) -> None:
        if not (self._is_started or self._is_dismissed):
            tracked_id = self._tracker.start(self._run)
            if tracked_id is not None:
                self._run = self._run._replace(id=str(tracked_id))
            self._is_started = True
            self._note_sent(self._sent_bytes)
        is_behind = True
        while is_behind and not self._is_dismissed:
            is_behind = self._read_rows()
            if self._rows:
                self._tracker.log(self._rows)
                self._rows = []
            if self._sent_bytes < self._read_bytes and not self.kind.queues_rows:
                self._note_sent(self._read_bytes)
            self._logged_bytes = self._read_bytes

    def _read_rows(self) -> bool:
        """Fill up the rows to send, and return whether more may be waiting."""
        with self._metrics.open("rb") as file:
            file.seek(self._read_bytes)
            while len(self._rows) < _ROWS_AT_ONCE:
                if not (line := file.readline()).endswith(b"\n"):
                    return False
                self._read_bytes += len(line)
                if row := parse_row(line):
                    moment = row.pop(TIME, None) or time.time()  # Older runs' rows have none.
                    self._rows.append(TrackedRow(int(row.pop("step", 0)), moment, row))
        return True

    def _note_sent(self, size: int) -> None:
        with self._progress:
            if not self._is_dismissed:  # The folder may belong to the next attempt by now.
                self._sent_bytes = size
                with contextlib.suppress(OSError):  # At worst, a resume sends rows twice.
                    self._save_note()

    def _save_note(self) -> None:
        write_json(self._note, {"id": self._run.id, "sent_bytes": self._sent_bytes})


def _warn(name: str, text: str) -> None:
    # Not a Python warning, which a filter could raise on the tracker's thread.
    log.warning("The tracker %r %s", name, printable(redact(text)))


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
    exit_with_parent(int(parent), _end_as_orphan)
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


def _end_as_orphan() -> None:
    time.sleep(_SECONDS_AS_AN_ORPHAN)
    os.killpg(os.getpid(), signal.SIGKILL)
