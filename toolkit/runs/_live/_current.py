"""Which run is in progress: in its own process, in its workers, and where there is none."""

import atexit
import contextlib
import json
import multiprocessing
import os
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any

from toolkit.runs._live._run import Run
from toolkit.runs._participants._continuity import Continuity
from toolkit.runs._participants._loaders import LoaderKeeper
from toolkit.runs._store._checkpoints import latest_checkpoint
from toolkit.runs._store._folder import RunFolder

# Describes the run to spawned workers, which inherit no objects.
_VARIABLE = "TOOLKIT_RUN"

_active: list[Run] = []


def current() -> Run:
    """Return the run in progress. Outside one, it is a throwaway in a temporary folder."""
    if not _active:
        is_worker = multiprocessing.current_process().name != "MainProcess"
        _active.append(_parents_run() if is_worker and _VARIABLE in os.environ else _throwaway())
    return _active[-1]


@contextlib.contextmanager
def as_current(run: Run) -> Iterator[None]:
    outer = os.getenv(_VARIABLE)
    facts = {"rank": run.rank, "seed": run.seed, "replaying": run.replaying}
    os.environ[_VARIABLE] = json.dumps([str(run.dir), run._process, facts])
    _active.append(run)
    try:
        yield
    finally:
        _active.remove(run)
        os.environ.pop(_VARIABLE, None)
        if outer is not None:
            os.environ[_VARIABLE] = outer


class _Throwaway(Run):
    @property
    def last_checkpoint(self) -> None:
        """Always None: calling `train` twice in a notebook must not resume the first call."""

    def _check_process(self, method: str) -> None:
        """Any process may write to it, since nothing is kept."""


def _throwaway() -> Run:
    folder = RunFolder(tempfile.mkdtemp(prefix="toolkit-run-"))
    atexit.register(shutil.rmtree, folder.path, ignore_errors=True)
    return _without_loaders(_Throwaway, folder)


def _parents_run() -> Run:
    path, process, facts = json.loads(os.environ[_VARIABLE])
    folder = RunFolder(path)
    run = _without_loaders(Run, folder, resumed_from=latest_checkpoint(folder), **facts)
    run._process = process
    return run


def _without_loaders(kind: type[Run], folder: RunFolder, **facts: Any) -> Run:
    continuity = Continuity(folder, 0, None)
    return kind(folder, LoaderKeeper({}, None, continuity), continuity, **facts)
