"""One replay, in a child process: the user's own loop, given only the batch that crashed."""

import contextlib
import json
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NoReturn

from toolkit import ToolkitError, diagnostics
from toolkit._files import write_atomically
from toolkit.datasets import Batch, Loader
from toolkit.datasets._loading._supervision import Place
from toolkit.diagnostics._output import print_report
from toolkit.runs import _handover
from toolkit.runs._checkpoints import latest_checkpoint
from toolkit.runs._continuity import RandomContinuity
from toolkit.runs._crash import headline, signature
from toolkit.runs._folder import RunFolder
from toolkit.runs._handover import Trial
from toolkit.runs._launch import saved_tree
from toolkit.runs._lifecycle import activated, is_clean_exit
from toolkit.runs._loaders import LoaderKeeper
from toolkit.runs._positions import Position, read_position
from toolkit.runs._run import Run

_MAX_COPIED_BYTES = 16_000_000


class ReplayOver(BaseException):
    """The batch after the crash was asked for. `except Exception` in a loop must not catch it."""


class Notes:
    """What the parent learns of the trial. Saved at each change, since it may be killed."""

    def __init__(self, path: str) -> None:
        self._path = Path(path)
        self._facts: dict[str, Any] = {}

    def add(self, **facts: Any) -> None:
        self._facts |= facts
        write_atomically(self._path, json.dumps(self._facts))


class ReplayKeeper(LoaderKeeper):
    """Gives the crashed loader its batch, and every other loader one batch per iteration."""

    def __init__(
        self,
        saved: Mapping[str, Any],
        continuity: RandomContinuity,
        position: Position,
        trial: Trial,
        notes: Notes,
    ) -> None:
        super().__init__(saved, None, continuity)
        self._target = position.batch
        self._last_places = {cursor.loader: cursor.place for cursor in position.cursors}
        self._trial = trial
        self._notes = notes

    def adopt(self, loader: Loader) -> None:
        is_new = loader not in self._keys
        super().adopt(loader)
        place = self._last_places.get(self._keys[loader])
        if is_new and self._target and place and loader.fixed_epoch is None:
            loader.set_epoch(place.epoch)

    def substitute(self, loader: Loader) -> Iterator[Batch] | None:
        if loader.fixed_epoch is None:
            self._continuity.batch_requested()
        if self._target is None:
            return None
        key = self._keys[loader]
        if key != self._target.loader:
            return self._one_batch(loader, key)
        return self._crashed_batches(loader, self._target.place)

    def _crashed_batches(self, loader: Loader, crashed: Place) -> Iterator[Batch]:
        for place in loader._places_up_to(crashed, self._trial.last):
            if loader.fixed_epoch is None:
                loader.set_epoch(place.epoch)
            self._notes.add(reached=True)
            if place == crashed:
                self._notes.add(tags=loader._tags_at(place))
            batch = loader._fetch(place, self._trial.rows if place == crashed else None)
            with loader._in_use(batch):
                yield batch
        raise ReplayOver

    def _one_batch(self, loader: Loader, key: str) -> Iterator[Batch]:
        epoch = loader.epoch
        place = self._last_places.get(key)
        if place is None or place.epoch != epoch:
            place = Place(epoch, batch=0, rank=0, world_size=1)
        batch = loader._fetch(place)
        with loader._in_use(batch):
            yield batch
        if loader.fixed_epoch is None:
            loader.set_epoch(epoch + 1)


@contextlib.contextmanager
def replaying(folder: RunFolder, trial: Trial) -> Iterator[Run]:
    """Run the block as a replay of the run in `folder`, then end the process."""
    notes = Notes(trial.result_file)
    checkpoint = latest_checkpoint(folder)
    continuity = RandomContinuity(folder, trial.rank, checkpoint)
    states = checkpoint.progress.loaders if checkpoint else {}
    keeper = ReplayKeeper(states, continuity, read_position(folder, trial.rank), trial, notes)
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
        if not is_clean_exit(error):
            _crashed(error, notes, trial)
    notes.add(survived=True)
    raise SystemExit(0)


def _crashed(error: BaseException, notes: Notes, trial: Trial) -> NoReturn:
    report = diagnostics.capture(error)
    notes.add(signature=signature(report), headline=headline(report))
    print_report(report)
    if trial.pdb:
        import pdb

        pdb.post_mortem(error.__traceback__)
    raise SystemExit(1)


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
