"""Starting and ending a run."""

import contextlib
import os
import shlex
import signal
import sys
import threading
import time
from collections.abc import Iterator
from types import TracebackType
from typing import Any

from toolkit import diagnostics
from toolkit._errors import ToolkitError, ToolkitTypeError, ToolkitValueError
from toolkit._extras import require
from toolkit.datasets._api import rank_from_environment, supervised_by
from toolkit.diagnostics._api import capture_fatal, is_installed, loops_of, print_report
from toolkit.params import Params
from toolkit.runs._launch import _handover
from toolkit.runs._live._current import as_current
from toolkit.runs._live._opening import Request, opened, own_script
from toolkit.runs._live._output import recorded_output
from toolkit.runs._live._run import Run
from toolkit.runs._participants._continuity import Continuity
from toolkit.runs._participants._loaders import LoaderKeeper
from toolkit.runs._participants._random import seed_all
from toolkit.runs._store._checkpoints import read_checkpoint
from toolkit.runs._store._crash import save_crash
from toolkit.runs._store._folder import RunFolder, Status
from toolkit.runs._store._positions import PositionFile, read_position

_MAX_SEED = 2**32 - 1


@contextlib.contextmanager
def start(
    tree: Params,
    *,
    dir: str | os.PathLike[str] | None = None,
    seed: int = 0,
    resume: bool = False,
    tensorboard: bool = False,
) -> Iterator[Run]:
    """Make a run in your own script, and record in it what happens inside the `with` block.

    Args:
        tree: The config to record. Building it, inside the block, is up to you.
        dir: The run's folder; by default a new one under `runs/`.
        seed: Seeds `random`, NumPy and, if it is imported, PyTorch.
        resume: Go on from the last checkpoint if `dir` already holds a run.
        tensorboard: Also write the metrics for TensorBoard. Needs tensorboardX.
    """
    if not isinstance(tree, Params):
        raise ToolkitTypeError(
            f"runs.start needs a tree such as params.of(train); found {type(tree).__name__}."
        )
    request = Request(dir, seed, resume, tensorboard)
    if handover := _handover.take(tree):
        if handover.trial is not None:
            from toolkit.runs._replay._trial import replaying

            with replaying(RunFolder(handover.folder), handover.trial) as run:
                yield run
            return
        request = Request(handover.folder, resume=True, overrides=tuple(handover.overrides))
    started = None
    try:
        with recording(tree, request) as started:
            yield started
    except BaseException as error:
        if started is not None and started._report is not None:
            _report_if_uncaught(started, started._report, error)
        raise


def _report_if_uncaught(run: Run, report: diagnostics.Report, error: BaseException) -> None:
    """The exception goes on to the user's code. If it ends their script, they get the report."""
    note = f"The report, with variables: toolkit report {shlex.quote(str(run._folder))}"
    error.add_note(note)
    if sys.excepthook is not sys.__excepthook__ or own_script() is None:
        return

    # It knows the exception by the note: a reference would keep all its frames' tensors alive.
    def hook(kind: type[BaseException], uncaught: BaseException, tb: TracebackType | None) -> None:
        if note in getattr(uncaught, "__notes__", ()):
            print_crash(run, report, uncaught)
        else:
            sys.__excepthook__(kind, uncaught, tb)

    sys.excepthook = hook


def print_crash(run: Run, report: diagnostics.Report, error: BaseException) -> None:
    """Print the report, and the command to try next."""
    folder = shlex.quote(str(run._folder))
    if isinstance(error, KeyboardInterrupt):
        advice = f"Interrupted. To go on from the last checkpoint: toolkit resume {folder}"
    elif read_position(run._folder, run.rank).batch:
        advice = f"To find the guilty sequence: toolkit replay {folder} --isolate"
    else:
        advice = f"The full report: toolkit report {folder}"
    print_report(report)
    print(f"\n{advice}", file=sys.stderr)


@contextlib.contextmanager
def activated(run: Run) -> Iterator[None]:
    """Make `run` the current one, with its seed, its loaders' keeper, and reports for any death."""
    with contextlib.ExitStack() as stack:
        if not is_installed():
            diagnostics.install()
            stack.callback(diagnostics.uninstall)
        stack.enter_context(supervised_by(run._loaders))
        stack.enter_context(as_current(run))
        stack.callback(run._bar.close)
        seed_all(run.seed)
        yield


@contextlib.contextmanager
def recording(tree: Params, request: Request, *, fatal: bool = False) -> Iterator[Run]:
    """Open the folder, run the block in it, and record how the block ended.

    `fatal` says that an exception in the block will end the process.
    """
    if not isinstance(request.seed, int) or not 0 <= request.seed <= _MAX_SEED:
        raise ToolkitValueError(f"The seed must be from 0 to {_MAX_SEED}; found {request.seed!r}.")
    if request.tensorboard:
        require("tensorboardX", purpose="TensorBoard output")
    rank, world_size = rank_from_environment()
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(opened(tree, request, rank, world_size))
        record = folder.read()
        # Rank 0 chose it, and may be writing the next one by now.
        title = record["attempts"][-1]["checkpoint"]
        checkpoint = read_checkpoint(folder.checkpoints / title) if title else None
        continuity = Continuity(folder, rank, checkpoint)
        states = checkpoint.progress.loaders if checkpoint else {}
        loaders = LoaderKeeper(states, PositionFile(folder, rank), continuity)
        run = Run(
            folder,
            loaders,
            continuity,
            resumed_from=checkpoint,
            rank=rank,
            world_size=world_size,
            seed=record["seed"],
        )
        if record["tensorboard"] and rank == 0:
            run._tensorboard = stack.enter_context(_tensorboard(folder, run.step))
        stack.enter_context(recorded_output(folder.output(rank)))
        stack.enter_context(activated(run))
        try:
            yield run
        except BaseException as error:
            if os.getpid() == run._process:  # Not a forked child on its way out.
                _finish(run, world_size, None if is_clean_exit(error) else error, fatal=fatal)
            raise
        _finish(run, world_size, None, fatal=fatal)


def is_clean_exit(error: BaseException) -> bool:
    return isinstance(error, SystemExit) and error.code in (0, None)


def _tensorboard(folder: RunFolder, step: int) -> Any:
    writer = require("tensorboardX", purpose="TensorBoard output").SummaryWriter
    return writer(str(folder.tensorboard), purge_step=step + 1, flush_secs=10)


def _finish(run: Run, world_size: int, error: BaseException | None, *, fatal: bool) -> None:
    folder = run._folder
    status: Status = "done"
    with _sigterm_held() if world_size > 1 else contextlib.nullcontext():
        try:
            if error is not None:
                folder.reserve.unlink(missing_ok=True)
            run._loaders.close(loops_of(error) if error else ())
            if error is not None:
                status = "interrupted" if isinstance(error, KeyboardInterrupt) else "crashed"
                _report_crash(run, world_size, error, fatal=fatal)
            if error is not None or (run.rank == 0 and not folder.crash_files()):
                record = folder.read()
                record["attempts"][-1]["ended"] = time.time()
                folder.write({**record, "status": status})
        except (OSError, ToolkitError) as trouble:  # It must not replace the user's own exception.
            print(f"toolkit: cannot record the end of {folder}: {trouble}", file=sys.stderr)


def _report_crash(run: Run, world_size: int, error: BaseException, *, fatal: bool) -> None:
    def keep(report: diagnostics.Report) -> None:
        run._report = report
        save_crash(run._folder, report, run.rank, world_size)

    keep(capture_fatal(error, error.__traceback__, keep) if fatal else diagnostics.capture(error))


@contextlib.contextmanager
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
