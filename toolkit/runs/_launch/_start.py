"""`runs.start`: a run in the user's own script."""

import atexit
import builtins
import contextlib
import ctypes
import dis
import functools
import importlib
import multiprocessing
import os
import shutil
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from types import FrameType, TracebackType
from typing import Any

from toolkit import _startup
from toolkit._errors import ResumeRefusedError, ToolkitError, add_note, contextmanager
from toolkit._libraries import Patches, library_of
from toolkit.datasets._api import rank_from_environment
from toolkit.diagnostics._api import printable
from toolkit.params._api import tree_of, write_back
from toolkit.runs import _resume
from toolkit.runs._live._current import run_of_parent
from toolkit.runs._live._lifecycle import UnseenExit, print_crash, recording
from toolkit.runs._live._opening import RunRequest, own_script
from toolkit.runs._live._output import protect_secrets
from toolkit.runs._live._run import Run
from toolkit.runs._live._siblings import discard_if_idle
from toolkit.runs._participants._participant import Attempt

_BAD_INPUT = 2
_EXITS = ((sys, "exit"), (builtins, "exit"), (builtins, "quit"))

_without_block: list["_Lifetime"] = []


def start(
    config: object,
    *,
    dir: str | os.PathLike[str] | None = None,
    seed: int | None = None,
    resume: bool = False,
    stall: float | None = None,
    stop_on_nan: bool | None = None,
    trackers: Iterable[str] = (),
) -> Run:
    """Make a run in your own script.

    As `with runs.start(...) as run:` it lasts for the block. Otherwise it lasts until the program
    ends, or starts another run. An exception passes as it is, with a note that says where its
    report is. If it ends the script, that report is printed in place of the traceback.

    The run is resumed or replayed by starting the script again. The script must still make the same
    config, and this run must be the first that it starts; a job of a Hydra multirun is started by
    itself. Overrides are written into `config`, and one is refused if the script has already copied
    the value into a variable or an optimizer.

    The run keeps a copy of the script and of each module that it imports from outside the installed
    libraries, so you can go on editing. Compiled modules, files above 1 MB and those past 10 MB in
    all have only a digest, and what only other ranks or spawned workers import is not seen. Of the
    environment it keeps the variables that your code reads or names. A credential is `<hidden>` in
    every file.

    Args:
        config: The settings to record: a `Params` tree, a mapping, a dataclass, an
            `argparse.Namespace` or a `DictConfig`. Building from it is up to you.
        dir: The run's folder; by default a new one under `runs/`. A run is never overwritten.
        seed: Seeds `random`, NumPy, PyTorch, and every loader's shuffle and augmentation. By
            default a generator that the program has seeded stays as it is, and the others get 0.
        resume: Go on from the last checkpoint if `dir` already holds a run. Settings that the
            script has changed are recorded.
        stall: End the run with a report after this many seconds without progress.
        stop_on_nan: By default the run fails once its loss stays NaN or infinite. With True it
            fails at the first logged value that is not finite, other than a gradient's, and with
            False never.
        trackers: Names in `registry.TRACKERS` that the run is also sent to.
    """
    names = (trackers,) if isinstance(trackers, str) else tuple(trackers)
    request = RunRequest(dir, seed, resume, names, stall, stop_on_nan, is_from_script=True)
    for earlier in list(_without_block):
        if earlier.process == os.getpid():
            earlier.__exit__(None, earlier.uncaught(), None)
            if earlier.attempt.record.observed and earlier.attempt.rank == 0:
                discard_if_idle(earlier.attempt.folder)
    session = _session(config, _under_command(request))
    run = session.__enter__()
    last_to_the_end(session, run)
    return run


def last_to_the_end(session: contextlib.AbstractContextManager[Run, bool], run: Run) -> None:
    """Leave the `session` when the program ends, unless a `with` block takes the run over."""
    run._block = _Lifetime(session, run)


def trial_server() -> Any:
    return importlib.import_module("toolkit.replay._trial._trial")


def _under_command(request: RunRequest) -> RunRequest:
    """Under `toolkit run --`, that command's options hold where the program gives none."""
    orders = _startup.read_orders()
    if not (orders and "options" in orders and (orders["owner"] or [0])[0] in (0, os.getpid())):
        return request
    _startup.take_ownership(dir=None, is_driver=False)  # It is for one run.
    dir = request.dir or (orders["dir"] if orders["is_named"] else None)
    return replace(request, dir=dir).with_options(orders["options"])


@contextmanager
def _session(config: object, request: RunRequest) -> Iterator[Run]:
    settings = tree_of(config)
    handover, started = _resume.receive(), None
    try:
        if earlier := handover or _resumed_by_parent():
            if earlier.pipes is not None:
                trial_server().find_run_again(earlier)
            protect_secrets(settings, earlier.overrides, request.dir)
            _resume.catch_up(settings, earlier)
            write_back(settings, config)
        if handover is None:
            session = recording(settings, request)
        elif handover.pipes is None:
            # What `toolkit resume` was not told is as the run remembers, not as the script says.
            given = tuple(handover.overrides)
            request = RunRequest(handover.folder, trackers=request.trackers, overrides=given)
            session = recording(settings, request.with_options(handover.options))
        else:
            session = trial_server().serving_trials(handover)
        with session as started:
            yield started
    except BaseException as error:
        end = started._attempt.end if started else None
        is_refused = started is None or (end is not None and end.is_refused)
        if handover and is_refused and isinstance(error, ToolkitError):
            # The mistake is in the command that started this script, so end as a command does.
            print(f"error: {printable(str(error))}", file=sys.stderr)
            raise SystemExit(_BAD_INPUT) from None
        if started and end and end.report:
            _report_if_uncaught(started._attempt, error)
        raise


def _resumed_by_parent() -> _resume.Handover | None:
    """A rank that Lightning has started needs the overrides that rank 0 was resumed with."""
    rank, _ = rank_from_environment()
    folder = run_of_parent(rank) if rank else None
    if folder is None or not any(attempt.overrides for attempt in folder.read().attempts):
        return None
    return _resume.Handover(str(folder.path))


def _report_if_uncaught(attempt: Attempt, error: BaseException) -> None:
    """The exception goes on to the user's code. If it ends their script, they get the report."""
    note = f"The report, with variables: {attempt.folder.command('report')}"
    add_note(error, note)
    if sys.excepthook is not sys.__excepthook__ or own_script() is None:
        return

    # It knows the exception by the note: a reference would keep all its frames' tensors alive.
    def hook(kind: type[BaseException], uncaught: BaseException, tb: TracebackType | None) -> None:
        if note in getattr(uncaught, "__notes__", ()):
            print_crash(attempt, uncaught)
        else:
            sys.__excepthook__(kind, uncaught, tb)

    sys.excepthook = hook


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


def _exit_with(status: int) -> None:
    """Python's status is settled by now. C's `exit` can still change it, after all clean-up."""
    library = ctypes.CDLL(None)
    library["__cxa_atexit"](library._exit, ctypes.c_void_p(status), None)
