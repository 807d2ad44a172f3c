"""Writing behind the loop, so that the program cannot tell.

While a thread writes, a mark stands in the run's folder. Whatever opens or lists a path under
`checkpoints/` waits for the marks to go: in this process, in its forks, and on the other ranks.
So a program that reads a checkpoint right after it has made it never gets the one before.
"""

import contextlib
import contextvars
import functools
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from toolkit._errors import add_note, contextmanager
from toolkit.runs._store._folder import RunFolder, discard, is_alive
from toolkit.runs._store._notices import RANK_LOST, notices

_OTHERS_SECONDS = 1800
# Python's audit events: those whose first or second argument is a path, and other programs' starts.
_ON_PATHS = {f"os.{name}" for name in ("link", "listdir", "mkdir", "remove", "rename", "scandir")}
_ON_PATHS |= {"open", "os.symlink", "shutil.copytree", "shutil.move", "shutil.rmtree"}
_EVENTS = _ON_PATHS | {"os.exec", "os.posix_spawn", "os.system", "subprocess.Popen"}

_guarded: list["Behind"] = []
_is_ours = contextvars.ContextVar("is_ours", default=False)


class Behind:
    """Does one rank's jobs in order. `waiting` surrounds each wait, which is no stall."""

    def __init__(
        self, folder: RunFolder, waiting: Callable[[], contextlib.AbstractContextManager[object]]
    ) -> None:
        self._folder, self._waiting, self._process = folder, waiting, os.getpid()
        self._marks = folder.live / "writing"
        self._thread: threading.Thread | None = None  # The last, which waits for the one before.
        self._failure: Exception | None = None

    @property
    def is_busy(self) -> bool:
        return self._thread is not None and self._thread.is_alive()

    def start(self, job: Callable[[], object]) -> None:
        before, mark = self._thread, self._marks / os.urandom(8).hex()

        def work() -> None:
            if before is not None:
                before.join()
            self._do(job)
            discard(mark)

        self.guard()
        try:
            self._marks.mkdir(parents=True, exist_ok=True)
            mark.touch()
            thread = threading.Thread(target=work, name="toolkit-checkpoint", daemon=True)
            thread.start()
            self._thread = thread
        except (OSError, RuntimeError):  # There is no room for a mark, or for a thread.
            work()

    def then(self, job: Callable[[], object]) -> None:
        """Do it once all before it are done: now, if they are."""
        (self.start if self.is_busy else self._do)(job)

    def wait(self) -> None:
        if self._thread is not None and self.is_busy:
            with self._waiting():
                self._thread.join()

    def check(self) -> None:
        """Raise what has gone wrong, once."""
        if (failure := self._failure) is not None:
            self._failure = None
            raise failure

    def wait_for_all(self) -> None:
        """Wait for what any rank is writing by now, but not for what it begins later."""
        self.wait()
        with ours():
            marks, deadline = list(self._marks.glob("*")), time.monotonic() + _OTHERS_SECONDS
        if not marks:
            return
        with self._waiting() if os.getpid() == self._process else contextlib.nullcontext():
            while any(mark.exists() for mark in marks) and time.monotonic() < deadline:
                if RANK_LOST in notices(self._folder) or not is_alive(self._folder):
                    break
                time.sleep(0.02)

    def guard(self) -> None:
        """From now on, make those wait who come to the checkpoints."""
        if self not in _guarded:
            _listen()
            self._places = [
                os.path.realpath(p) for p in (self._folder.checkpoints, self._folder.drafts)
            ]
            self._names = {os.path.basename(place) for place in self._places} | {"checkpoints"}
            _guarded.append(self)

    def close(self) -> None:
        if self in _guarded:
            _guarded.remove(self)

    def holds(self, path: object) -> bool:
        if not isinstance(path, str | bytes | os.PathLike):
            return False
        text = os.fsdecode(path)
        if not any(name in text for name in self._names):  # Spares a dataset's files the rest.
            return False
        # Not the whole path, which may lead on through a link to a checkpoint that was moved away.
        heads = (text[: text.rfind(name) + len(name)] for name in self._names if name in text)
        return any(os.path.realpath(head) in self._places for head in heads)

    def _do(self, job: Callable[[], object]) -> None:
        try:
            with ours():
                job()
        except Exception as error:
            add_note(error, f"While writing the last checkpoint of {self._folder}, behind the loop")
            self._failure = self._failure or error


@contextmanager
def ours() -> Iterator[None]:
    """For the writer's own work, which waits for no other."""
    token = _is_ours.set(True)
    try:
        yield
    finally:
        _is_ours.reset(token)


@functools.cache
def _listen() -> None:
    sys.addaudithook(_hear)


def _hear(event: str, arguments: tuple[Any, ...]) -> None:
    if event in _EVENTS and _guarded and not _is_ours.get():
        for behind in list(_guarded):
            if event not in _ON_PATHS:
                behind.wait()
            elif any(map(behind.holds, arguments[:2])):
                behind.wait_for_all()
