"""Checkpoint folders, which appear only when they are complete."""

import contextlib
import json
import os
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from toolkit._errors import ToolkitRuntimeError, ToolkitValueError
from toolkit._files import write_atomically
from toolkit.runs._participants._random import RandomState
from toolkit.runs._store._folder import RunFolder, read_json

STATE_FILE = ".toolkit.json"
_RANKS_SECONDS = 1800


@dataclass(frozen=True)
class Progress:
    """How far a run had come: what a checkpoint records beside the user's files."""

    step: int
    metrics_bytes: int
    loaders: dict[str, Any]
    random: RandomState


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    time: float
    progress: Progress


def latest_checkpoint(folder: RunFolder) -> Checkpoint | None:
    """Return the checkpoint to go on from.

    A named one, such as "best", often holds less than a resume needs. It counts only if there is
    no other kind.
    """
    candidates = map(read_checkpoint, _numbered(folder)[-1:] or _complete(folder))
    return max(candidates, key=lambda checkpoint: checkpoint.time, default=None)


def read_checkpoint(path: Path) -> Checkpoint:
    state = read_json(path / STATE_FILE)
    return Checkpoint(path, state["time"], Progress(**state["progress"]))


def recover(folder: RunFolder) -> None:
    """Clear up after a kill: put back a checkpoint that was being replaced, and drop drafts."""
    for old in folder.drafts.glob("replaced/*"):
        if not (folder.checkpoints / old.name).exists():
            old.rename(folder.checkpoints / old.name)
    orphans = [p for p in folder.random.glob("*") if not (folder.checkpoints / p.name).exists()]
    for leftover in (folder.drafts, *orphans):
        shutil.rmtree(leftover, ignore_errors=True)


def check_request(name: object, keep: object) -> None:
    if name is not None and (
        not isinstance(name, str) or name[:1] in ("", ".") or "/" in name or name.isdigit()
    ):
        raise ToolkitValueError(
            f"A checkpoint's name must be a plain folder name, such as 'best'; found {name!r}. "
            "For numbered checkpoints, give no name."
        )
    if not isinstance(keep, int) or keep < 1:
        raise ToolkitValueError(f"keep must be a whole number of at least 1; found {keep!r}.")


@contextlib.contextmanager
def dropped_checkpoint() -> Iterator[Path]:
    """A folder to write to, for a process whose checkpoint is not wanted."""
    with tempfile.TemporaryDirectory(prefix="toolkit-checkpoint-") as scratch:
        yield Path(scratch)


class CheckpointWriter:
    """One rank's part in writing checkpoints. Rank 0 commits them."""

    def __init__(self, folder: RunFolder, rank: int, world_size: int, last_number: int) -> None:
        self._folder = folder
        self._rank = rank
        self._world_size = world_size
        self._last_number = last_number
        # Every rank counts alike, and so finds the same draft without asking.
        self._joint_drafts: Counter[str] = Counter()

    def folder_name(self, name: str | None) -> str:
        return name or f"{self._last_number + 1:06}"

    @contextlib.contextmanager
    def write(
        self, name: str | None, progress: Callable[[], Progress], *, keep: int, all_ranks: bool
    ) -> Iterator[Path]:
        title = self.folder_name(name)
        if self._rank == 0 or all_ranks:
            self._joint_drafts[title] += all_ranks
            draft = self._folder.drafts / f"{title}.{self._joint_drafts[title]}"
            files = draft / "files"
            files.mkdir(parents=True, exist_ok=True)
            try:
                yield files
                if all_ranks:
                    self._meet(draft)
                if self._rank == 0:
                    self._commit(files, title, progress())
                    self._prune(keep if name is None else None)
            finally:
                if self._rank == 0:
                    shutil.rmtree(draft, ignore_errors=True)
        else:
            with dropped_checkpoint() as scratch:
                yield scratch
        self._last_number += name is None

    def _meet(self, draft: Path) -> None:
        """Rank 0 waits for the others' files; they wait for it to take the draft away."""
        with contextlib.suppress(FileNotFoundError):  # Rank 0 has failed, and dropped the draft.
            (draft / f"rank{self._rank}").touch()
        deadline = time.monotonic() + _RANKS_SECONDS
        while draft.exists():
            if self._rank == 0 and len(list(draft.glob("rank*"))) == self._world_size:
                return
            if self._folder.crash_files():
                raise ToolkitRuntimeError("A checkpoint was given up, because another rank failed.")
            if time.monotonic() > deadline:
                raise ToolkitRuntimeError(
                    f"Rank {self._rank} waited {_RANKS_SECONDS} s for the other ranks to finish a "
                    "checkpoint. With all_ranks=True, every rank must call run.checkpoint()."
                )
            time.sleep(0.02)

    def _commit(self, files: Path, title: str, progress: Progress) -> None:
        state = {"time": time.time(), "progress": asdict(progress)}
        write_atomically(files / STATE_FILE, json.dumps(state))
        for path in [*files.rglob("*"), files, self._folder.metrics]:
            _flush_to_disk(path)
        final = self._folder.checkpoints / title
        final.parent.mkdir(exist_ok=True)
        # A folder cannot be renamed over another. `recover` undoes a kill between the two steps.
        replaced = self._folder.drafts / "replaced" / title
        if final.exists():
            replaced.parent.mkdir(exist_ok=True)
            final.rename(replaced)
        files.rename(final)
        _flush_to_disk(final.parent)
        shutil.rmtree(replaced, ignore_errors=True)

    def _prune(self, keep: int | None) -> None:
        for old in _numbered(self._folder)[:-keep] if keep else ():
            # Moved away first, so that a kill leaves no half-deleted checkpoint in sight.
            shutil.rmtree(old.rename(self._folder.drafts / f"{old.name}.pruned"))
            shutil.rmtree(self._folder.random / old.name, ignore_errors=True)


def _complete(folder: RunFolder) -> list[Path]:
    return [file.parent for file in folder.checkpoints.glob(f"*/{STATE_FILE}")]


def _numbered(folder: RunFolder) -> list[Path]:
    numbered = (path for path in _complete(folder) if path.name.isdigit())
    return sorted(numbered, key=lambda path: int(path.name))


def _flush_to_disk(path: Path) -> None:
    if path.is_symlink() or not (path.is_file() or path.is_dir()):
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
