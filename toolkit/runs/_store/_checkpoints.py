"""Checkpoint folders, which appear only when they are complete."""

import contextlib
import errno
import json
import os
import shutil
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toolkit._errors import ToolkitValueError, contextmanager
from toolkit._files import write_atomically
from toolkit._run_record import read_json
from toolkit.runs._store._folder import RunFolder
from toolkit.runs._store._nan_note import first_nan
from toolkit.runs._store._notices import RANK_LOST, RankLostError, notices

STATE_FILE = ".toolkit.json"
_RANKS_SECONDS = 1800
# Some network and FUSE file systems cannot sync a folder, or a file that is open only to read.
_CANNOT_SYNC = (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS, errno.EBADF, errno.EACCES, errno.EPERM)


@dataclass(frozen=True)
class Checkpoint:
    """`state` has the step, and what the run's participants recorded beside the user's files."""

    path: Path
    time: float
    state: dict[str, Any]

    @property
    def step(self) -> int:
        return int(self.state["step"])

    def __str__(self) -> str:
        return f"checkpoint {self.path.name}"


def resumable_checkpoints(folder: RunFolder) -> list[Checkpoint]:
    """Return the checkpoints that a run can go on from, the newest first."""
    if numbered := _numbered(folder):
        return [read_checkpoint(path) for path in reversed(numbered)]
    return sorted(map(read_checkpoint, _complete(folder)), key=lambda named: -named.time)


def latest_checkpoint(folder: RunFolder) -> Checkpoint | None:
    """Return the checkpoint to go on from.

    A named one, such as "best", often holds less than a resume needs. It counts only if there is
    no other kind.
    """
    candidates = map(read_checkpoint, _numbered(folder)[-1:] or _complete(folder))
    return max(candidates, key=lambda checkpoint: checkpoint.time, default=None)


def read_checkpoint(path: Path) -> Checkpoint:
    state = read_json(path / STATE_FILE)
    return Checkpoint(path, state["time"], state["progress"])


def recover(folder: RunFolder) -> None:
    """Clear up after a kill: put back a checkpoint that was being replaced, and drop drafts."""
    for drafts in {folder.drafts, _drafts(folder)}:
        for old in drafts.glob("replaced/*"):
            if not (folder.checkpoints / old.name).exists():
                old.rename(folder.checkpoints / old.name)
        _discard(drafts)
    for note in folder.random.glob("*"):
        if not (folder.checkpoints / note.name).exists():
            _discard(note)


def set_aside_after(folder: RunFolder, kept: Checkpoint | None, destination: Path) -> None:
    """Move every checkpoint that is newer than `kept` away, so that the run goes on from that."""
    for checkpoint in map(read_checkpoint, _complete(folder)):
        if kept is None or checkpoint.time > kept.time:
            destination.mkdir(parents=True, exist_ok=True)
            shutil.move(checkpoint.path, destination / checkpoint.path.name)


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


class CheckpointWriter:
    """One rank's part in writing checkpoints. Rank 0 commits them."""

    def __init__(
        self, folder: RunFolder, rank: int, world_size: int, resumed_from: Checkpoint | None
    ) -> None:
        self._folder = folder
        self._rank = rank
        self.world_size = world_size
        name = resumed_from.path.name if resumed_from else ""
        self._last_number = int(name) if name.isdigit() else 0
        # Every rank counts alike, and so finds the same draft without asking.
        self._joint_drafts: Counter[str] = Counter()

    def next_title(self, name: str | None) -> str:
        """Return the name of the next checkpoint's folder."""
        return name or f"{self._last_number + 1:06}"

    def count(self, title: str) -> None:
        """Note that a checkpoint is complete, whichever rank has written it."""
        self._last_number += title.isdigit()

    @contextmanager
    def write(
        self, title: str, state: dict[str, Any], *, keep: int, all_ranks: bool
    ) -> Iterator[Path]:
        """Give a draft, and commit it with `state` as that is when the block ends."""
        self._joint_drafts[title] += all_ranks
        draft = _drafts(self._folder) / f"{title}.{self._joint_drafts[title]}"
        files = draft / "files"
        files.mkdir(parents=True, exist_ok=True)
        try:
            yield files
            if all_ranks:
                self._meet(draft)
            if self._rank == 0:
                self._commit(files, title, state)
                if title.isdigit():
                    self._prune(keep)
        finally:
            if self._rank == 0:
                _discard_out_of_sight(draft, self._folder)

    def _meet(self, draft: Path) -> None:
        """Rank 0 waits for the others' files; they wait for it to take the draft away."""
        with contextlib.suppress(FileNotFoundError):  # Rank 0 has failed, and dropped the draft.
            (draft / f"rank{self._rank}").touch()
        deadline = time.monotonic() + _RANKS_SECONDS
        while draft.exists():
            if self._rank == 0 and len(list(draft.glob("rank*"))) == self.world_size:
                return
            if self._folder.crash_files() or RANK_LOST in notices(self._folder):
                raise RankLostError("A checkpoint was given up, because another rank failed.")
            if time.monotonic() > deadline:
                raise RankLostError(
                    f"Rank {self._rank} waited {_RANKS_SECONDS} s for the other ranks to finish a "
                    "checkpoint. With all_ranks=True, every rank must call run.checkpoint()."
                )
            time.sleep(0.02)

    def _commit(self, files: Path, title: str, state: dict[str, Any]) -> None:
        write_atomically(files / STATE_FILE, json.dumps({"time": time.time(), "progress": state}))
        for path in [*files.rglob("*"), files, self._folder.metrics]:
            _flush_to_disk(path)
        final = self._folder.checkpoints / title
        final.parent.mkdir(exist_ok=True)
        # A folder cannot be renamed over another. `recover` undoes a kill between the two steps.
        replaced = _drafts(self._folder) / "replaced" / title
        if os.path.lexists(final):
            replaced.parent.mkdir(exist_ok=True)
            final.rename(replaced)
        files.rename(final)
        _flush_to_disk(final.parent)
        _discard_out_of_sight(replaced, self._folder)

    def _prune(self, keep: int) -> None:
        with contextlib.suppress(OSError, ToolkitValueError):  # Housekeeping never ends a run.
            nan = first_nan(self._folder)
            for old in _numbered(self._folder)[:-keep]:
                # NaN may have been in the weights before it was logged, so all of these are kept.
                if nan is None or read_checkpoint(old).time > nan.time:
                    _discard_out_of_sight(old, self._folder)
                    _discard(self._folder.random / old.name)


def _drafts(folder: RunFolder) -> Path:
    """Return a folder from which a rename reaches `checkpoints/`, which may be another disk."""
    checkpoints = folder.checkpoints
    is_elsewhere = checkpoints.is_symlink() or checkpoints.is_mount()
    return checkpoints / ".drafts" if is_elsewhere else folder.drafts


def _complete(folder: RunFolder) -> list[Path]:
    return [file.parent for file in folder.checkpoints.glob(f"*/{STATE_FILE}")]


def _numbered(folder: RunFolder) -> list[Path]:
    numbered = (path for path in _complete(folder) if path.name.isdigit())
    return sorted(numbered, key=lambda path: int(path.name))


def _discard_out_of_sight(path: Path, folder: RunFolder) -> None:
    """Rename first, so that neither a kill nor a busy file leaves half of it under its name."""
    with contextlib.suppress(OSError):
        _discard(path.rename(_drafts(folder) / f"discarded.{os.urandom(4).hex()}"))


def _discard(path: Path) -> None:
    """Delete what can be. Of a link, only the link goes: its target is the user's."""
    with contextlib.suppress(OSError):
        path.unlink() if path.is_symlink() else shutil.rmtree(path, ignore_errors=True)


def _flush_to_disk(path: Path) -> None:
    if path.is_symlink() or not (path.is_file() or path.is_dir()):
        return
    try:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _CANNOT_SYNC:
            raise
