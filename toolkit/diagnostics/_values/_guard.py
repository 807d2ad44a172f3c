"""Calling a program's `__repr__` and the like, which may raise, print or never return."""

from __future__ import annotations

import _thread
import contextlib
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

SECONDS_PER_CALL = 0.7
SECONDS_PER_REPORT = 2.5

_guarded_threads: set[int] = set()
_calls_in_progress: set[object] = set()


class Unavailable(Exception):
    """The call gave no text; the message says why."""


class _TimedOut(Unavailable):
    pass


class Guard:
    """Runs calls on a helper thread, and gives up on those that outlast the report's time."""

    def __init__(self, *, calls_program: bool = True) -> None:
        self.has_skipped = False
        self._calls_program = calls_program
        self._deadline = time.monotonic() + SECONDS_PER_REPORT
        self._helper: _Helper | None = None
        self._stuck_classes: set[int] = set()

    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def ask(self, function: Callable[[Any], object], value: object, *, vital: bool = False) -> str:
        """Like `call`, for the program's own code. A class that got stuck is not asked again."""
        if not self._calls_program or id(type(value)) in self._stuck_classes:
            self.has_skipped = True
            raise Unavailable("skipped")
        try:
            return self.call(function, value, vital=vital)
        except _TimedOut:
            self._stuck_classes.add(id(type(value)))
            raise

    def call(self, function: Callable[[Any], object], value: object, *, vital: bool = False) -> str:
        """Return the text of `function(value)`, or raise Unavailable.

        Where no thread can start (at shutdown, out of memory), only a `vital` call is made.
        """
        seconds = min(SECONDS_PER_CALL, self.seconds_left() + (1.0 if vital else 0.0))
        if seconds <= 0:
            raise Unavailable("skipped")
        self._helper = self._helper or _Helper.start()
        if self._helper is None:
            if not vital:
                raise Unavailable("skipped")
            outcome = _attempt(function, value)
        elif (finished := self._helper.run(function, value, seconds)) is None:
            self._helper = None
            raise _TimedOut("timed out")
        else:
            outcome = finished
        succeeded, text = outcome
        if not succeeded:
            raise Unavailable(text)
        return text

    def close(self) -> None:
        if self._helper:
            self._helper.stop()
            self._helper = None


def _attempt(function: Callable[[Any], object], value: object) -> tuple[bool, str]:
    try:
        return True, str.__str__(str(function(value)))  # A plain str, even from a subclass.
    except BaseException as error:
        return False, f"raised {type(error).__name__}"


class _Helper:
    """A bare thread: `threading` would list it, and would wait for a stuck one at exit."""

    def __init__(self) -> None:
        self._asked, self._answered = _thread.allocate_lock(), _thread.allocate_lock()
        self._asked.acquire()
        self._answered.acquire()
        self._job: tuple[Callable[[Any], object], object] | None = None
        self._outcome = (False, "")
        self._ident = _thread.start_new_thread(self._serve, ())

    @classmethod
    def start(cls) -> _Helper | None:
        if sys.is_finalizing() or _thread.get_ident() in _guarded_threads:
            return None
        try:
            return cls()
        except (RuntimeError, MemoryError):
            return None

    def run(
        self, function: Callable[[Any], object], value: object, seconds: float
    ) -> tuple[bool, str] | None:
        self._job = function, value
        _calls_in_progress.add(self)
        for stream in _STREAMS:
            stream.put_in_place()
        try:
            self._asked.release()
            if self._answered.acquire(timeout=seconds):
                return self._outcome
            self._interrupt()
            return None
        finally:
            self._job = None
            _calls_in_progress.discard(self)
            if not _calls_in_progress:
                for stream in _STREAMS:
                    stream.take_away()

    def stop(self) -> None:
        with contextlib.suppress(RuntimeError):
            self._asked.release()

    def _serve(self) -> None:
        ident = _thread.get_ident()
        _guarded_threads.add(ident)
        try:
            while self._asked.acquire() and self._job:
                self._outcome = _attempt(*self._job)
                self._answered.release()
        finally:
            _guarded_threads.discard(ident)

    def _interrupt(self) -> None:
        """End a busy loop, which would otherwise slow down a program that goes on."""
        self._job = None
        with contextlib.suppress(ImportError, AttributeError):
            import ctypes

            raise_in_thread = ctypes.pythonapi.PyThreadState_SetAsyncExc
            raise_in_thread(ctypes.c_ulong(self._ident), ctypes.py_object(SystemExit))
        self.stop()
        self._answered.acquire(timeout=0.05)


class _FilteredStream:
    """Stands in for stdout or stderr during a call, and drops only what helpers write."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._stream: Any = None

    def put_in_place(self) -> None:
        stream = getattr(sys, self._name, None)
        if stream is not self and stream is not None:
            self._stream = stream
            setattr(sys, self._name, self)

    def take_away(self) -> None:
        if getattr(sys, self._name, None) is self:
            setattr(sys, self._name, self._stream)

    def write(self, text: str) -> object:
        return len(text) if _thread.get_ident() in _guarded_threads else self._stream.write(text)

    def __getattr__(self, name: str) -> object:
        return getattr(self._stream, name)


# Never freed: `print` in another thread holds no reference of its own to the stream.
_STREAMS = _FilteredStream("stdout"), _FilteredStream("stderr")
