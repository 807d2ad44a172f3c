"""A run without a `with` block, which lasts until the program ends, in whichever way."""

import atexit
import builtins
import contextlib
import ctypes
import dis
import functools
import gc
import multiprocessing
import os
import shutil
import sys
import threading
import traceback
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any

from toolkit._errors import ResumeRefusedError
from toolkit._libraries import Patches, library_of
from toolkit.runs._live._lifecycle import UnseenExit, print_crash
from toolkit.runs._live._run import Run
from toolkit.runs._live._siblings import discard_if_idle
from toolkit.runs._participants._participant import Attempt

_EXITS = ((sys, "exit"), (builtins, "exit"), (builtins, "quit"))

_without_block: list["_Lifetime"] = []


def last_to_the_end(session: contextlib.AbstractContextManager[Run, bool], run: Run) -> None:
    """Leave the `session` when the program ends, unless a `with` block takes the run over."""
    run._block = _Lifetime(session, run)


def end_earlier_runs() -> None:
    """End this process's runs that have no `with` block, since another is about to start."""
    for earlier in list(_without_block):
        if earlier.process == os.getpid():
            earlier.__exit__(None, earlier.uncaught(), None)
            if earlier.attempt.record.observed and earlier.attempt.rank == 0:
                discard_if_idle(earlier.attempt.folder)


class _Lifetime:
    """Ends a run. Until a `with` block takes over, it watches for the ways a program ends."""

    def __init__(self, session: contextlib.AbstractContextManager[Run, bool], run: Run) -> None:
        self._session: contextlib.AbstractContextManager[Run, bool] | None = session
        self._run = run
        self._earlier_error = getattr(sys, "last_value", None)
        if self.attempt.record.observed:  # The run may have begun only for that error.
            self._earlier_error = None
        self._last_exit: tuple[SystemExit, TracebackType | None] | None = None
        self._frames: list[FrameType] = [frame for frame, _ in traceback.walk_stack(None)][-1:]
        self._watching = watching = Patches()
        # A cycle through the program's globals would keep its files from being flushed at exit.
        watching.on_undo(self._frames.clear)
        watching.replace(sys, "excepthook", functools.partial(self._on_uncaught, sys.excepthook))
        for owner, name in _EXITS:
            if original := getattr(owner, name, None):
                watching.replace(owner, name, functools.partial(self._on_exit_call, original))
        _hear_of_raised_exit(self._on_raised_exit, watching)
        self._thread_error: tuple[BaseException, int] | None = None  # With the step that it was at.
        if self.attempt.record.observed:
            self._watch_other_ends()
        atexit.register(self._at_exit)
        watching.on_undo(lambda: atexit.unregister(self._at_exit))
        if multiprocessing.parent_process() is not None:  # It runs no `atexit` functions.
            from multiprocessing.util import Finalize

            watching.on_undo(Finalize(None, self._at_exit, exitpriority=100).cancel)
        _without_block.append(self)
        watching.on_undo(lambda: _without_block.remove(self))

    def _watch_other_ends(self) -> None:
        hooks: list[tuple[object, str, Callable[..., None]]] = [
            (os, "_exit", self._on_hard_exit),
            (os, "execv", self._on_exec),
            (os, "execve", self._on_exec),
            (threading, "excepthook", self._on_thread_error),
        ]
        for owner, name, hook in hooks:
            self._watching.replace(owner, name, functools.partial(hook, getattr(owner, name)))

    @property
    def attempt(self) -> Attempt:
        return self._run._attempt

    @property
    def process(self) -> int:
        """It changes when a replay forks its trials from a program that is under way."""
        return self.attempt.process

    def __enter__(self) -> None:
        self._watching.undo()

    def __exit__(self, kind: object, error: BaseException | None, tb: TracebackType | None) -> bool:
        self._watching.undo()
        self._last_exit = self._thread_error = None
        session, self._session = self._session, None
        kind = None if error is None else type(error)
        return session is not None and session.__exit__(kind, error, tb)

    def uncaught(self) -> BaseException | None:
        error: BaseException | None = getattr(sys, "last_value", None)
        return None if error is self._earlier_error else error

    def _on_exit_call(self, original: Callable[..., object], *status: Any, **named: Any) -> None:
        """Python tells no hook the status with which it exits, nor from where."""
        try:
            original(*status, **named)
        except SystemExit as leaving:
            way = None
            for frame, line in traceback.walk_stack(sys._getframe(1)):
                way = TracebackType(way, frame, frame.f_lasti, line)
            self._last_exit = leaving, way
            raise

    def _on_raised_exit(self, leaving: SystemExit) -> None:
        if self._last_exit is None or self._last_exit[0] is not leaving:
            (frame,) = self._frames  # Python 3.11 keeps the traceback apart from the exception.
            last_line = TracebackType(None, frame, frame.f_lasti, frame.f_lineno)
            self._last_exit = leaving, leaving.__traceback__ or last_line

    @property
    def _may_end_here(self) -> bool:
        """Another thread leaves because the main one hangs, and to end the run might hang too."""
        return self.process == os.getpid() and threading.current_thread() is threading.main_thread()

    def _on_hard_exit(self, original: Callable[[int], object], status: int) -> None:
        """Programs end so where some library's thread would keep them from exiting."""
        is_ours = library_of(sys._getframe(1).f_code.co_filename) == "toolkit"
        try:
            if self._may_end_here and not is_ours and (status == 0 or sys.exception()):
                self._end(sys.exception() if status else None)
        finally:
            original(status)

    def _on_exec(self, original: Callable[..., object], path: Any, *args: Any, **kw: Any) -> None:
        """A program may start itself again, with other variables. That one then has the run."""
        if self._may_end_here and not self._run.replaying and shutil.which(str(path)):
            is_idle_resume = len(self.attempt.record.attempts) > 1 and not self.attempt.step
            undoing = ResumeRefusedError("The program has been replaced by another.")
            self.__exit__(None, undoing if is_idle_resume else None, None)
        original(path, *args, **kw)

    def _on_thread_error(self, original: Callable[..., object], failure: Any) -> None:
        """It is the run's failure if that thread trained, and no other takes over."""
        error, attempt = failure.exc_value, self.attempt
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_tb(failure.exc_traceback))
        may_train = attempt.thread in (None, threading.get_ident())
        if may_train and isinstance(error, Exception) and not all(map(library_of, files)):
            self._thread_error = error, attempt.step
        original(failure)

    def _on_uncaught(self, original: Callable[..., object], *details: Any) -> None:
        is_end = self.uncaught() is details[1] and not hasattr(sys, "ps1")
        if not (is_end and self._session and self.process == os.getpid()):
            original(*details)
        elif not self._end(details[1]):
            sys.excepthook(*details)

    def _at_exit(self) -> None:
        if self.process != os.getpid():
            return
        error = self.uncaught() or sys.exception()
        (frame,) = self._frames
        has_returned = dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")
        is_child = multiprocessing.parent_process() is not None
        if error is None and not (has_returned or is_child):
            leaving, way = self._last_exit or (UnseenExit(), None)
            error = leaving.with_traceback(way)
        if error is None and self._thread_error and self._thread_error[1] == self.attempt.step:
            error = self._thread_error[0]
        self._end(error)

    def _end(self, error: BaseException | None) -> bool:
        """End the run, and return whether all has been said that there is to say."""
        try:
            self.__exit__(None, error, None if error is None else error.__traceback__)
        except SystemExit as leaving:  # A stop, or a refusal.
            _exit_with(leaving.code if isinstance(leaving.code, int) else 1)
            return True
        except Exception as failure:  # The end itself has found it, such as a NaN.
            if not self.attempt.record.observed:  # That keeps the status that it has alone.
                _exit_with(1)
            if print_crash(self.attempt, failure):
                return True
            sys.__excepthook__(type(failure), failure, failure.__traceback__)
            return False
        return error is not None and print_crash(self.attempt, error)


def _hear_of_raised_exit(hear: Callable[[SystemExit], None], patches: Patches) -> None:
    """For `raise SystemExit(main())` Python calls no hook, but it does read the exception's `code`.

    A built-in class refuses `setattr`, so this does what that would do.
    """
    (attributes,) = gc.get_referents(vars(SystemExit))
    slot = attributes["code"]

    def read(leaving: SystemExit) -> object:
        if sys._getframe().f_back is None:  # The program is over, and Python itself asks.
            hear(leaving)
        return slot.__get__(leaving)

    def put(descriptor: object) -> None:
        attributes["code"] = descriptor
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))

    put(property(read, slot.__set__, slot.__delete__))
    patches.on_undo(functools.partial(put, slot))


def _exit_with(status: int) -> None:
    """Python's status is settled by now. C's `exit` can still change it, after all clean-up."""
    library = ctypes.CDLL(None)
    library["__cxa_atexit"](library._exit, ctypes.c_void_p(status), None)
