"""What the adapters for trainers share: a training as a part of a run, and reaching into a trainer.

Where a trainer has no hook, an adapter overrides a method or assigns an attribute. An assignment to
a name that a new version has changed would do nothing, and the run would silently be another. So
each name is checked first.
"""

import functools
import json
import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from toolkit._errors import (
    ResumeRefusedError,
    ToolkitFileNotFoundError,
    ToolkitRuntimeError,
    contextmanager,
    warn,
)
from toolkit._files import write_atomically
from toolkit._integrations._torch_loader import AttachedLoader, why_not_attachable
from toolkit.datasets import Loader
from toolkit.datasets._api import handle_of
from toolkit.runs import Run
from toolkit.runs._api import (
    Attempt,
    CheckpointEvent,
    LoaderPosition,
    OptimizerSettings,
    Participant,
    attempt_of,
    parts_of,
)

_VERSION = 2  # Of what a checkpoint's state says of the trainings. The files below have their own.
_SUBFOLDER = "trainer"
_MOST_KEPT = 3
# Lists the files that are only symbolic links, as they were when the links were made.
_BORROWED = "borrowed.json"

Method = Callable[..., Any]


class _Trainings(Participant):
    """Notes in each checkpoint which trainings had begun, and whose files it has.

    Attributes:
        begun: The trainings' keys, in order.
        folders: The name of each one's output folder.
        finished: The last files of those that saved at their very end. Each checkpoint takes them
            along, so that a resume need not train them again.
        redone: The ids of the parameters that were trained again, for want of such files.
    """

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        checkpoint = attempt.resumed_from
        self.saved = checkpoint.state.get("trainings", {}) if checkpoint else {}
        if self.saved.get("version", 1) > _VERSION:
            raise ResumeRefusedError(f"The run's {checkpoint} is from a newer toolkit. Upgrade it.")
        self.begun: list[str] = list(self.saved.get("begun", ()))
        self.folders: dict[str, str] = dict(self.saved.get("folders", {}))
        self.finished: dict[str, Path] = {
            key: checkpoint.path / self._subfolder(key)
            for key in self.saved.get("finished", ())
            if checkpoint
        }
        self.last_files = checkpoint.path / _SUBFOLDER if checkpoint else None
        self.saving: str | None = None
        self.notes: Mapping[str, Any] = {}
        self.redone: set[int] = set()
        self._called: set[str] = set()

    def key_for(self, kind: str, folder: str) -> str:
        """Tell which training this is. A resumed program may skip those that are done."""
        alike = [key for key in self.begun if key.rpartition(", ")[0] == kind]
        waiting = [key for key in alike if key not in self._called]
        matching = [key for key in waiting if self.folders.get(key, folder) == folder]
        if waiting and not matching and len({self.folders.get(key) for key in alike}) > 1:
            raise ResumeRefusedError(
                f"The run has trained a {kind} in each of {[self.folders.get(k) for k in alike]}, "
                f"and cannot tell which of them the one in {folder!r} is. Give the trainers the "
                "output folders that they had, and let the program call each of them again."
            )
        key = (matching or waiting or [f"{kind}, {len(alike) + 1}"])[0]
        self._called.update(waiting[: waiting.index(key)] if waiting else (), [key])
        self.folders[key] = folder
        return key

    def checkpoint(self, event: CheckpointEvent) -> None:
        is_resumable = event.title.isdigit()
        event.state["trainings"] = {
            "version": _VERSION,
            "begun": self.begun,
            "folders": self.folders,
            "finished": list(self.finished) if is_resumable else [],
            "saved": self.saving,
            "notes": self.notes if self.saving else {},
        }
        if not (is_resumable and event.files and self.attempt.rank == 0):
            return
        folder = self.attempt.folder.checkpoints / event.title
        for key, files in self.finished.items():
            link(files, event.files, self._subfolder(key))
            self.finished[key] = folder / self._subfolder(key)
        self.last_files = folder / _SUBFOLDER if self.saving else None
        if self.saving is None and self.finished.keys() != set(self.begun):
            warn(
                "This checkpoint has no trainer's state, so the run cannot be resumed from it. "
                'Give it a name: run.checkpoint("mine").'
            )

    def close(self) -> None:
        del _trainings[self.attempt]

    def _subfolder(self, key: str) -> str:
        return f"{_SUBFOLDER}{self.begun.index(key) + 1}"


_trainings: dict[Attempt, _Trainings] = {}


class Training:
    """A program may train several times, and a checkpoint lies in only one of them.

    Attributes:
        files: The trainer's files in the run's checkpoint, if it has them.
        notes: What the adapter kept beside them.
        is_earlier: It lies before that checkpoint, so the run records none of it. With `files` it
            only loads its result; without, it runs again for what it leaves behind.
        settings: Its optimizers and schedules as they were built, which the adapter sets.
    """

    def __init__(self, run: Run, trainer: object, model: Any, folder: str) -> None:
        self.run, self.attempt = run, attempt_of(run)
        if (trainings := _trainings.get(self.attempt)) is None:
            trainings = _trainings[self.attempt] = _Trainings(self.attempt)
            self.attempt.join(trainings)
        kind = f"{type(trainer).__name__} of {type(model).__name__}"
        self._trainings, self._key = trainings, trainings.key_for(kind, Path(folder).name)
        self.files = trainings.finished.get(self._key)
        self.notes: Mapping[str, Any] = {}
        self.settings: list[OptimizerSettings] = []
        checkpoint = self.attempt.resumed_from
        goes_on = checkpoint is not None and trainings.saved.get("saved") == self._key
        self.is_earlier = self._key in trainings.begun and not goes_on
        if checkpoint is not None and goes_on:
            self.files, self.notes = checkpoint.path / _SUBFOLDER, trainings.saved.get("notes", {})
        if self.files is not None:
            check_links(self.files.parent)
        if self._key not in trainings.begun:
            trainings.begun.append(self._key)
        else:
            self._check_repeats(kind, {id(weight) for weight in model.parameters()})
        self._number = trainings.begun.index(self._key) + 1
        self._saved_step = checkpoint.step if checkpoint and goes_on else None
        self.losses = Losses(run, is_recorded=not self.is_earlier)
        # Saving at the next fetch, as for a loop of the user's, would miss the trainer's state.
        if stopping := parts_of(run).stopping:
            stopping.saves_watched = False
        _ = run.stopping  # Asking tells the run that the program saves for itself.

    def _check_repeats(self, kind: str, weights: set[int]) -> None:
        """Trained again, a model comes out otherwise. That is harmless if it is loaded over."""
        trainings, checkpoint = self._trainings, self.attempt.resumed_from
        if self.files is None:
            trainings.redone |= weights
        else:
            trainings.redone -= weights
        is_last_chance = not (self.is_earlier and trainings.saved.get("saved"))
        is_older = self.attempt.record.first_version < 3
        if trainings.redone and is_last_chance and not (is_older or self.run.replaying):
            raise ResumeRefusedError(
                f"A training began before the run's {checkpoint}, which does not have its last "
                "state, and training it again would give other weights. Let the program load what "
                "it made, and train it only `if run.last_checkpoint is None`. If that checkpoint "
                "is one of your own from the middle of a training, delete it."
            )
        if self.files is None:
            warn(
                f"The run's {checkpoint} has no state of this training ({kind}), which began "
                "before it. It is trained again, and the run records none of that."
            )

    def loader_name(self, stem: str) -> str:
        return stem if self._number == 1 else f"{stem}#{self._number}"

    def first_start(self, path: str | None) -> str | None:
        """Return the user's own checkpoint that this training began at, when the run was new.

        A script that looks for the newest in its output folder would find a later one by now.
        """
        note = self.attempt.folder.state / "attached" / f"training{self._number}.json"
        if note.exists():
            recorded: str | None = json.loads(note.read_bytes())["start"]
            return recorded
        if self.attempt.rank == 0 and not self.run.replaying:
            note.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(note, json.dumps({"version": 1, "start": path}))
        return path

    def apply_changes(self) -> None:
        """Once the trainer has loaded its optimizers, let the user's changed settings win."""
        if self.files is not None and not self.is_earlier:
            records = self.notes.get("optimizers") or [None] * len(self.settings)
            for built, then in zip(self.settings, records, strict=False):
                built.apply(then, overrides=self.attempt.overrides_since_checkpoint())

    @contextmanager
    def checkpoint(self, step: int, limit: int | None, notes: Mapping[str, Any]) -> Iterator[Path]:
        """Give the path for the trainer's files. At most the trainer's own `limit` are kept."""
        self.run.step = step
        keep = min(limit, _MOST_KEPT) if limit and limit > 0 else None
        self._trainings.saving = self._key
        self._trainings.notes = {"optimizers": [each.record for each in self.settings], **notes}
        try:
            with self.run.checkpoint(keep=keep, all_ranks=self.attempt.world_size > 1) as folder:
                yield folder / _SUBFOLDER
        finally:
            self._trainings.saving = None
        self._saved_step = step

    def finish(self, step: int) -> None:
        if step == self._saved_step and self._trainings.last_files is not None:
            self._trainings.finished[self._key] = self._trainings.last_files


class Losses:
    """Logs each step whose loss is not finite, and the first healthy one after it.

    A trainer logs seldom, and late. These rows tell the run which batch it was, and whether it
    lasts. Nothing here waits for a device: the run looks at each value when it has arrived.
    """

    def __init__(self, run: Run, *, is_recorded: bool) -> None:
        self._queue, self._is_recorded = parts_of(run).metrics, is_recorded
        self._sum: Any = None
        # Whether a loss was not finite: in the step that is arriving, and in the one before.
        self._is_bad = self._was_bad = False

    def add_batch(
        self, step: int, loss: Any, place: Sequence[LoaderPosition] | None = None
    ) -> None:
        """`loss` is the batch's share of its step's."""
        if self._is_recorded:
            loss = loss.detach().sum()
            self._sum = loss if self._sum is None else self._sum + loss
            self._queue.add(step, {"loss": loss}, loaders=place, wanted=self._is_first_bad)

    def end_step(self, step: int) -> None:
        if (total := self._sum) is not None:
            self._sum = None
            self._queue.add(step, {"loss": total}, wanted=self._is_recovery)

    def _is_first_bad(self, row: Mapping[str, float]) -> bool:
        is_first = not (self._is_bad or math.isfinite(row["loss"]))
        self._is_bad |= is_first
        return is_first

    def _is_recovery(self, row: Mapping[str, float]) -> bool:
        is_recovery = self._was_bad and not self._is_bad
        self._was_bad, self._is_bad = self._is_bad, False
        return is_recovery


def attached(
    run: Run, loader: Any, name: str, *, resumes: bool, tags: Sequence[str] | None = None
) -> Any:
    """Return a trainer's `DataLoader` attached to the run, or else as it is, with a warning."""
    if isinstance(loader, AttachedLoader):
        loader.handle.has_trainer = True
    elif reason := why_not_attachable(run, loader):
        warn(f"The run cannot see the batches of {name!r}: {reason}")
    else:
        return AttachedLoader(run, loader, name, resumes=resumes, has_trainer=True, tags=tags)
    return loader


def log_numbers(run: Run, step: int, values: Mapping[str, Any]) -> None:
    """A trainer's logs may hold text and tables too."""
    row = {name: value for name, value in values.items() if name != "step" and _is_number(value)}
    if row:
        run.log(step, **row)


def _is_number(value: Any) -> bool:
    return hasattr(value, "__float__") and math.prod(getattr(value, "shape", ())) == 1


@contextmanager
def whole_epoch(loader: Loader) -> Iterator[None]:
    """For an evaluation: in the block an iteration has all the data, and the loader stays put."""
    if loader.fixed_epoch is not None:
        yield
        return
    _ = loader.epoch  # By now a run has put it where it resumes.
    handle = handle_of(loader)
    state = handle.state()
    try:
        with changed(loader, fixed_epoch=1):
            yield
    finally:
        handle.restore(state, loop_was_over=True)


# Reaching into a trainer.


def assign(owner: object, **values: Any) -> None:
    for name, value in values.items():
        read(owner, name)
        setattr(owner, name, value)


@contextmanager
def changed(owner: object, **values: Any) -> Iterator[None]:
    before = {name: read(owner, name) for name in values}
    assign(owner, **values)
    try:
        yield
    finally:
        assign(owner, **before)


def override(owner: object, name: str, method: Method) -> None:
    """Override a method of an object or a class. It is given the old one first."""
    inherited = read(owner, name)

    @functools.wraps(inherited)
    def overriding(*args: Any, **kwargs: Any) -> Any:
        return method(inherited, *args, **kwargs)

    setattr(owner, name, overriding)


def read(owner: object, name: str) -> Any:
    try:
        return getattr(owner, name)
    except AttributeError:
        kind = getattr(owner, "__name__", type(owner).__name__)
        loaded = (sys.modules.get(each) for each in ("transformers", "lightning", "trl"))
        versions = ", ".join(f"{each.__name__} {each.__version__}" for each in loaded if each)
        raise ToolkitRuntimeError(
            f"The toolkit relies on {kind}.{name}, which this version of the trainer does not have "
            f"({versions}). Upgrade the toolkit, or install an earlier version of the trainer."
        ) from None


# A trainer's checkpoint becomes the run's too, without a second copy on the disk.


def link(source: Path, checkpoint: Path, name: str) -> None:
    """Give a file or a folder a name in a checkpoint. Hard links outlive the trainer's pruning."""
    borrowed = _borrowed(checkpoint)
    for file in _files(source):
        target = checkpoint / name / file.relative_to(source)
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(file.resolve(), target)
        except OSError:  # Another disk, or one without hard links.
            target.symlink_to(file.resolve())
            borrowed[str(target.relative_to(checkpoint))] = _fingerprint(file)
    if borrowed:
        (checkpoint / _BORROWED).write_text(json.dumps({"version": 1, "files": borrowed}))


def make_way(path: Path) -> None:
    """Before a trainer saves: writing into a linked file would change some run's checkpoint."""
    for file in _files(path):
        if file.stat().st_nlink > 1:
            file.unlink()


def check_links(checkpoint: Path) -> None:
    """Refuse files that the trainer, or another run with its folder, has replaced since."""
    for name, fingerprint in _borrowed(checkpoint).items():
        file = checkpoint / name
        if not file.exists() or _fingerprint(file) != fingerprint:
            raise _FileChangedError(
                f"The checkpoint {checkpoint} needs {file.resolve()}, which has been changed or "
                "deleted. It lies on another disk than the run, which could only point to it. Put "
                "it back, or delete that checkpoint to go on from an earlier one."
            )


class _FileChangedError(ResumeRefusedError, ToolkitFileNotFoundError):
    pass


def _borrowed(checkpoint: Path) -> dict[str, list[int]]:
    listing = checkpoint / _BORROWED
    return dict(json.loads(listing.read_bytes())["files"]) if listing.exists() else {}


def _files(path: Path) -> Iterator[Path]:
    return (file for file in [path, *path.rglob("*")] if file.is_file())


def _fingerprint(file: Path) -> list[int]:
    status = file.stat()
    return [status.st_size, status.st_mtime_ns]
