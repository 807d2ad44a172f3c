"""`runs.start`: a run in the user's own script."""

import importlib
import os
import sys
from collections.abc import Iterable, Iterator
from dataclasses import replace
from types import TracebackType
from typing import Any

from toolkit import _startup
from toolkit._errors import ToolkitError, add_note, contextmanager
from toolkit.datasets._api import rank_from_environment
from toolkit.diagnostics._api import printable
from toolkit.params._api import tree_of, write_back
from toolkit.runs import _resume
from toolkit.runs._launch._lifetime import end_earlier_runs, last_to_the_end
from toolkit.runs._live._current import run_of_parent
from toolkit.runs._live._lifecycle import print_crash, recording
from toolkit.runs._live._opening import RunRequest, own_script
from toolkit.runs._live._output import protect_secrets
from toolkit.runs._live._run import Run
from toolkit.runs._participants._participant import Attempt

_BAD_INPUT = 2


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
    end_earlier_runs()
    session = _session(config, _under_command(request))
    run = session.__enter__()
    last_to_the_end(session, run)
    return run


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
