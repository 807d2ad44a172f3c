"""Starting and ending an attempt."""

import contextlib
import os
import shlex
import signal
import sys
import threading
from collections.abc import Iterator

from toolkit import diagnostics
from toolkit._errors import contextmanager
from toolkit.datasets._api import rank_from_environment, supervised_by
from toolkit.diagnostics._api import is_installed, print_report
from toolkit.params import Params
from toolkit.runs._live._current import as_current
from toolkit.runs._live._opening import opened
from toolkit.runs._live._output import recorded_output
from toolkit.runs._live._request import Request
from toolkit.runs._live._run import Run
from toolkit.runs._participants._continuity import Continuity
from toolkit.runs._participants._ending import CrashReport, FinalStatus
from toolkit.runs._participants._loaders import Loaders
from toolkit.runs._participants._metrics_file import MetricsFile
from toolkit.runs._participants._nan import NanWatch
from toolkit.runs._participants._participant import Attempt, EndEvent, Participant
from toolkit.runs._participants._positions import Positions
from toolkit.runs._participants._progress import ProgressBar
from toolkit.runs._participants._trackers import Trackers
from toolkit.runs._participants._watched._watched import Watched
from toolkit.runs._store._checkpoints import read_checkpoint
from toolkit.runs._store._positions import read_position

# Who takes part in a live or resumed run. Each may rely on what those before it have done.
PARTICIPANTS: tuple[type[Participant], ...] = (
    Loaders,
    Positions,
    Continuity,
    MetricsFile,
    ProgressBar,
    CrashReport,
    FinalStatus,
    Watched,
    Trackers,
    NanWatch,  # Last, since it may end the run, and the row must be written first.
)


@contextmanager
def recording(tree: Params, request: Request, *, fatal: bool = False) -> Iterator[Run]:
    """Open the folder, run the block in it, and record how the block ended.

    `fatal` says that an exception in the block will end the process.
    """
    request.check()
    rank, world_size = rank_from_environment()
    with opened(tree, request, rank, world_size) as folder, recorded_output(folder.output(rank)):
        record = folder.read()
        # Rank 0 chose it, and may be writing the next one by now.
        title = record["attempts"][-1]["checkpoint"]
        checkpoint = read_checkpoint(folder.checkpoints / title) if title else None
        attempt = Attempt(folder, record, checkpoint, rank, world_size)
        attempt.participants = [kind(attempt) for kind in PARTICIPANTS]
        run = Run(attempt)
        with activated(run):
            try:
                start_participants(attempt)
                yield run
                run._logbook.flush()
            except BaseException as error:
                if os.getpid() == attempt.process:  # Not a forked child on its way out.
                    finish(run, _end_by(error, fatal))
                raise
            finish(run, EndEvent("done"))


@contextmanager
def activated(run: Run) -> Iterator[None]:
    """Make `run` the current one, which supervises all loaders and has reports for any death."""
    with contextlib.ExitStack() as stack:
        if not is_installed():
            diagnostics.install()
            stack.callback(diagnostics.uninstall)
        if loaders := run._attempt.find(Loaders):
            stack.enter_context(supervised_by(loaders))
        stack.enter_context(as_current(run))
        yield


def start_participants(attempt: Attempt) -> None:
    for participant in attempt.participants:
        participant.start()


def finish(run: Run, event: EndEvent) -> None:
    """Tell every participant of the end. None can replace the user's own exception."""
    attempt = run._attempt
    run._end = event
    with _sigterm_held() if attempt.world_size > 1 else contextlib.nullcontext():
        if event.error is not None:
            with contextlib.suppress(OSError):
                attempt.folder.reserve.unlink()
        run._logbook.salvage()
        for hear in attempt.hearing("end"):
            try:
                hear(event)
            except Exception as trouble:
                message = f"toolkit: cannot record the end of {attempt.folder}: {trouble}"
                print(message, file=sys.stderr)


def is_clean_exit(error: BaseException) -> bool:
    return isinstance(error, SystemExit) and error.code in (0, None)


def print_crash(run: Run, report: diagnostics.Report, error: BaseException) -> None:
    """Print the report, and the command to try next."""
    attempt = run._attempt
    folder = shlex.quote(str(attempt.folder))
    if isinstance(error, KeyboardInterrupt):
        advice = f"Interrupted. To go on from the last checkpoint: toolkit resume {folder}"
    elif read_position(attempt.folder, attempt.rank).batch:
        advice = f"To find the guilty sequence: toolkit replay {folder} --isolate"
    else:
        advice = f"The full report: toolkit report {folder}"
    print_report(report)
    print(f"\n{advice}", file=sys.stderr)


def _end_by(error: BaseException, fatal: bool) -> EndEvent:
    if is_clean_exit(error):
        return EndEvent("done")
    return EndEvent(
        "interrupted" if isinstance(error, KeyboardInterrupt) else "crashed", error, fatal
    )


@contextmanager
def _sigterm_held() -> Iterator[None]:
    """torchrun stops all ranks when one fails. The others are about to end, and to say why."""
    handler = signal.getsignal(signal.SIGTERM)
    if handler is None or threading.current_thread() is not threading.main_thread():
        yield
        return
    arrived: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: arrived.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, handler)
        if arrived:
            signal.raise_signal(signal.SIGTERM)
