"""One replay, in a child process: the user's own loop, given only the batch that crashed."""

import ast
import contextlib
import json
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from toolkit import ToolkitError, diagnostics
from toolkit._files import write_atomically
from toolkit.datasets import DataError
from toolkit.diagnostics._api import print_report
from toolkit.runs._launch import _handover
from toolkit.runs._launch._handover import Trial
from toolkit.runs._launch._launch import saved_tree
from toolkit.runs._live._lifecycle import activated, is_clean_exit
from toolkit.runs._live._run import Run
from toolkit.runs._participants._continuity import Continuity
from toolkit.runs._replay._replay_loaders import ReplayKeeper, ReplayOver
from toolkit.runs._store._checkpoints import latest_checkpoint
from toolkit.runs._store._crash import headline, signature
from toolkit.runs._store._folder import RunFolder
from toolkit.runs._store._positions import read_position

_MAX_COPIED_BYTES = 16_000_000
# In the note that a dataset adds to an exception from the user's code.
_NOTED_SEQUENCE = re.compile(r"""^While .*?\bsequence ('(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")""")


class Notes:
    """What the parent learns of the trial. Saved at each change, since it may be killed."""

    def __init__(self, path: str) -> None:
        self._path = Path(path)
        self._facts: dict[str, Any] = {}

    def add(self, **facts: Any) -> None:
        self._facts |= facts
        write_atomically(self._path, json.dumps(self._facts))


@contextlib.contextmanager
def replaying(folder: RunFolder, trial: Trial) -> Iterator[Run]:
    """Run the block as a replay of the run in `folder`, then end the process."""
    notes = Notes(trial.result_file)
    checkpoint = latest_checkpoint(folder)
    continuity = Continuity(folder, trial.rank, checkpoint)
    states = checkpoint.progress.loaders if checkpoint else {}
    position = read_position(folder, trial.rank)
    keeper = ReplayKeeper(states, continuity, position, trial, notes.add)
    scratch = _scratch_copy(folder, Path(trial.result_file).with_name("run"))
    seed = folder.read()["seed"]
    run = Run(scratch, keeper, continuity, resumed_from=checkpoint, seed=seed, replaying=True)
    notes.add(started=True)
    try:
        with activated(run):
            yield run
    except (ReplayOver, KeyboardInterrupt):
        pass
    except BaseException as error:
        if not (is_clean_exit(error) or keeper.starved(error)):
            _crashed(error, notes, trial)
    notes.add(survived=True)
    raise SystemExit(0)


def _crashed(error: BaseException, notes: Notes, trial: Trial) -> NoReturn:
    report = diagnostics.capture(error)
    notes.add(signature=signature(report), headline=headline(report), read=_being_read(error))
    print_report(report)
    if trial.pdb:
        import pdb

        pdb.post_mortem(error.__traceback__)
    raise SystemExit(1)


def _being_read(error: BaseException) -> str | None:
    """Return the tag of the sequence that a dataset was reading when it raised `error`."""
    if isinstance(error, DataError) and error.tag is not None:
        return error.tag
    noted = filter(None, map(_NOTED_SEQUENCE.match, getattr(error, "__notes__", ())))
    return next((str(ast.literal_eval(match[1])) for match in noted), None)


def _scratch_copy(folder: RunFolder, path: Path) -> RunFolder:
    """Copy the run's small files, so that code which reads or writes `run.dir` harms nothing."""

    def skipped(parent: str, names: list[str]) -> list[str]:
        entries = (Path(parent, name) for name in names)
        return [
            entry.name
            for entry in entries
            if entry in (folder.checkpoints, folder.state, folder.earlier)
            or not (
                entry.is_dir() or (entry.is_file() and entry.stat().st_size < _MAX_COPIED_BYTES)
            )
        ]

    scratch = RunFolder(path)
    shutil.copytree(folder.path, path, ignore=skipped, copy_function=shutil.copyfile)
    scratch.checkpoints.symlink_to(folder.checkpoints)
    return scratch


def main() -> None:
    handover = _handover.receive()
    if handover is None or handover.trial is None:
        raise SystemExit("This module is started by `toolkit replay`.")
    folder = RunFolder(handover.folder)
    try:
        tree = saved_tree(folder)
    except ToolkitError as error:
        Notes(handover.trial.result_file).add(refusal=str(error))
        raise SystemExit(2) from None
    with replaying(folder, handover.trial):
        tree.Instantiate()


if __name__ == "__main__":
    main()
