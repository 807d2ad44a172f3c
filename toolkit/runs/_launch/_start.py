"""`runs.start`: a run in the user's own script."""

import contextlib
import os
import shlex
import sys
from collections.abc import Iterable, Iterator
from types import TracebackType
from typing import Any

from toolkit import diagnostics
from toolkit._errors import ToolkitError, ToolkitTypeError, add_note, contextmanager
from toolkit.datasets._api import rank_from_environment
from toolkit.diagnostics._api import printable
from toolkit.params._api import tree_of, write_back
from toolkit.runs._live._current import run_of_parent
from toolkit.runs._live._lifecycle import print_crash, recording
from toolkit.runs._live._opening import own_script
from toolkit.runs._live._request import Request, Skipping
from toolkit.runs._live._run import Run
from toolkit.runs._replay._trial._server import serving_trials
from toolkit.runs._resume import _handover

_BAD_INPUT = 2
_imported_in = None
with contextlib.suppress(OSError):
    _imported_in = os.getcwd()


@contextmanager
def start(
    config: object = None,
    *,
    dir: str | os.PathLike[str] | None = None,
    seed: int | None = None,
    resume: bool = False,
    stall: float | None = None,
    stop_on_nan: bool = False,
    trackers: Iterable[str] = (),
    tensorboard: bool = False,
    tree: object = None,
) -> Iterator[Run]:
    """Make a run in your own script, and record in it what happens inside the `with` block.

    Args:
        config: The settings to record: a `Params` tree, a mapping, a dataclass, an
            `argparse.Namespace` or a `DictConfig`. Building from it is up to you.
        dir: The run's folder; by default a new one under `runs/`.
        seed: Seeds `random`, NumPy and, if it is imported, PyTorch; by default with 0.
        resume: Go on from the last checkpoint if `dir` already holds a run.
        stall: End the run with a report after this many seconds without progress.
        stop_on_nan: Raise an error from `run.log` for a value that is not finite.
        trackers: Names in `registry.TRACKERS` that the run is also sent to.
        tensorboard: The same as `trackers=["tensorboard"]`.
        tree: Another name for `config`.
    """
    if (config is None) == (tree is None):
        raise ToolkitTypeError(
            "runs.start needs one config: a tree such as params.of(train), a mapping, a dataclass, "
            "an argparse.Namespace or a DictConfig."
        )
    config = tree if config is None else config
    settings = tree_of(config)
    names = (trackers,) if isinstance(trackers, str) else tuple(trackers)
    names += ("tensorboard",) if tensorboard else ()
    request = Request(dir, seed, resume, names, stall, stop_on_nan or None)
    handover, started = _handover.receive(), None
    try:
        if earlier := handover or _resumed_by_parent():
            _handover.catch_up(settings, earlier)
            write_back(settings, config)
        if handover is None:
            session = recording(settings, request)
        elif handover.pipes is None:
            session = recording(settings, _resuming(handover, request))
        else:
            session = serving_trials(handover)
        with session as started:
            if handover is None:
                _note_starting_folder(started)
            yield started
    except BaseException as error:
        if handover and started is None and isinstance(error, ToolkitError):
            # The mistake is in the command that started this script, so end as a command does.
            print(f"error: {printable(str(error))}", file=sys.stderr)
            raise SystemExit(_BAD_INPUT) from None
        is_trial = handover is not None and handover.pipes is not None
        if started is not None and not is_trial and started._end and started._end.report:
            _report_if_uncaught(started, started._end.report, error)
        raise


def _note_starting_folder(run: Run) -> None:
    """The script or Hydra may have changed the folder, but its command works only in the first."""
    attempt = run._attempt
    if run.rank or not attempt.record["script"] or len(attempt.record["attempts"]) > 1:
        return
    # Python has made the script's path absolute. If it was typed so, our import is the earliest.
    file, typed = str(sys.modules["__main__"].__file__), os.sep + sys.argv[0]
    first = file.removesuffix(typed) if file.endswith(typed) else _imported_in
    if first and first != attempt.record["cwd"]:
        attempt.record["cwd"] = first
        attempt.folder.write(attempt.record)


def _resumed_by_parent() -> _handover.Handover | None:
    """A rank that Lightning has started needs the overrides that rank 0 was resumed with."""
    rank, _ = rank_from_environment()
    folder = run_of_parent(rank) if rank else None
    if folder is None or not any(attempt["overrides"] for attempt in folder.read()["attempts"]):
        return None
    return _handover.Handover(str(folder.path))


def _resuming(handover: _handover.Handover, scripts: Request) -> Request:
    """What `toolkit resume` was told wins over the script, and the rest is as the run remembers."""
    options: dict[str, Any] = handover.options
    return Request(
        handover.folder,
        resume=True,
        trackers=(*scripts.trackers, *options["trackers"]),
        stall=options["stall"],
        stop_on_nan=options["stop_on_nan"],
        overrides=tuple(handover.overrides),
        skipping=options["skipping"] and Skipping(*options["skipping"]),
    )


def _report_if_uncaught(run: Run, report: diagnostics.Report, error: BaseException) -> None:
    """The exception goes on to the user's code. If it ends their script, they get the report."""
    note = f"The report, with variables: toolkit report {shlex.quote(str(run._attempt.folder))}"
    add_note(error, note)
    if sys.excepthook is not sys.__excepthook__ or own_script() is None:
        return

    # It knows the exception by the note: a reference would keep all its frames' tensors alive.
    def hook(kind: type[BaseException], uncaught: BaseException, tb: TracebackType | None) -> None:
        if note in getattr(uncaught, "__notes__", ()):
            print_crash(run, report, uncaught)
        else:
            sys.__excepthook__(kind, uncaught, tb)

    sys.excepthook = hook
