"""When watched objects are saved and restored."""

import json
import shutil
import sys
import warnings
from pathlib import Path
from typing import Any

from toolkit._errors import ToolkitTypeError, ToolkitValueError, add_note
from toolkit._files import write_atomically
from toolkit._run_record import read_json
from toolkit.runs._participants._participant import (
    Attempt,
    BatchEvent,
    CheckpointEvent,
    EndEvent,
    Participant,
)
from toolkit.runs._participants._watched import _files, _sharded
from toolkit.runs._store._crash import lost_a_peer
from toolkit.runs._store._folder import RunFolder
from toolkit.runs._store._generators import copy_generators, to_json

_SUBFOLDER = "watched"
_STATE_FILE = "state.json"


class Watched(Participant):
    """`source` is the folder that objects are restored from; by default the checkpoint."""

    def __init__(self, attempt: Attempt) -> None:
        super().__init__(attempt)
        self.objects: dict[str, Any] = {}
        self.source = attempt.resumed_from.path if attempt.resumed_from else None
        self._before_batch: dict[str, Any] | None = None

    @property
    def is_sharded(self) -> bool:
        """Whether all ranks must save together."""
        return _sharded.is_sharded(self.objects)

    def add(self, objects: dict[str, Any]) -> None:
        for name, thing in objects.items():
            _check(name, thing)
        # The same object again, as from a call in each epoch, must not be turned back.
        new = {
            name: thing for name, thing in objects.items() if self.objects.get(name) is not thing
        }
        self.objects |= new
        if self.source is None:
            return
        folder = self.source / _SUBFOLDER
        together = _sharded.load(folder, self.objects, new)
        for name in (name for name in new if name not in together):
            try:
                found = _files.load(folder, name, new[name])
            except Exception as error:
                add_note(error, f"While restoring {name!r} from {self.source}")
                raise
            if not found:
                warnings.warn(
                    f"{self.source} holds nothing for the watched {name!r}, which starts afresh.",
                    stacklevel=3,
                )

    def batch(self, event: BatchEvent) -> None:
        if self.objects and event.stage == "fetching" and not self.attempt.replaying:
            self._before_batch = copy_generators()

    def checkpoint(self, event: CheckpointEvent) -> None:
        self.source = None  # An object that is watched from now on is newer than the source.
        if event.files is not None:
            self._save(event.files)

    def end(self, event: EndEvent) -> None:
        """Save what a replay needs to begin at the failing batch. Shards would need all ranks."""
        if event.is_abrupt:
            return
        if event.status != "crashed" or self._before_batch is None or self.is_sharded:
            return
        if event.report is not None and lost_a_peer(event.report):
            return
        folder = _at_failure(self.attempt.folder, self.attempt.rank)
        try:
            self._save(folder)
            state = {"step": self.attempt.step, "random": to_json(self._before_batch)}
            write_atomically(folder / _STATE_FILE, json.dumps(state))
        except Exception as error:  # After a device-side assert, no tensor can be read.
            shutil.rmtree(folder, ignore_errors=True)
            reason = str(error).partition("\n")[0]
            print(f"toolkit: the watched objects were not saved: {reason}", file=sys.stderr)

    def _save(self, parent: Path) -> None:
        if not self.objects:
            return
        folder = parent / _SUBFOLDER
        folder.mkdir(parents=True, exist_ok=True)
        together = _sharded.save(folder, self.objects)
        if self.attempt.rank == 0 or parent.is_relative_to(self.attempt.folder.at_failure):
            for name in (name for name in self.objects if name not in together):
                _files.save(folder, name, self.objects[name])


def saved_at_failure(folder: RunFolder, rank: int) -> tuple[Path, dict[str, Any]] | None:
    """Return the folder of the objects, and the `step` and `random` state before the last batch."""
    path = _at_failure(folder, rank)
    return (path, read_json(path / _STATE_FILE)) if (path / _STATE_FILE).exists() else None


def _at_failure(folder: RunFolder, rank: int) -> Path:
    return folder.at_failure / f"rank{rank}"


def _check(name: str, thing: object) -> None:
    if not name.isidentifier():
        raise ToolkitValueError(f"run.watch needs plain names, such as model=...; found {name!r}.")
    if not all(callable(getattr(thing, way, None)) for way in ("state_dict", "load_state_dict")):
        raise ToolkitTypeError(
            f"run.watch({name}=...) needs an object with state_dict() and load_state_dict(); "
            f"found {type(thing).__name__}. Wrap it in one, or save it in run.checkpoint()."
        )
