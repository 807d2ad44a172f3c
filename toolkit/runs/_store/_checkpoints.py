"""Finding and reading checkpoint folders, and clearing up among them."""

import contextlib
import os
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from toolkit._run_record import read_json, write_json
from toolkit.runs._store._folder import RunFolder, discard

STATE_FILE = ".toolkit.json"
TRAINER = "trainer"  # An observed run's checkpoint that points to the `file` of its Trainer.
BEST = "best"
PARTS = ".ranks"
_OUR_FILES = {STATE_FILE, PARTS, "watched"}


class Score(NamedTuple):
    """What a checkpoint's weights gave, by the metric of `keep_best`. None is not finite."""

    metric: str
    mode: str
    value: float | None

    def is_like(self, other: "Score | None") -> bool:
        return other is not None and self[:2] == other[:2]

    def beats(self, other: "Score | None") -> bool:
        if self.value is None or other is None or other.value is None or not self.is_like(other):
            return self.value is not None
        return self.value < other.value if self.mode == "min" else self.value > other.value


@dataclass(frozen=True)
class Checkpoint:
    """`state` has the step, and what the run's participants recorded beside the user's files."""

    path: Path
    time: float
    state: dict[str, Any]

    @property
    def step(self) -> int:
        return int(self.state["step"])

    @property
    def score(self) -> Score | None:
        return Score(**self.state["score"]) if "score" in self.state else None

    def __str__(self) -> str:
        return f"checkpoint {self.path.name}"


def resumable_checkpoints(folder: RunFolder) -> list[Checkpoint]:
    """Return the checkpoints that a run can go on from, the newest first."""
    if numbered := _without_torn(numbered_paths(folder)):
        return [read_checkpoint(path) for path in reversed(numbered)]
    return sorted(map(read_checkpoint, complete_paths(folder)), key=lambda named: -named.time)


def latest_checkpoint(folder: RunFolder) -> Checkpoint | None:
    """Return the checkpoint to go on from.

    A named one, such as "best", often holds less than a resume needs. It counts only if there is
    no other kind.
    """
    paths = _without_torn(numbered_paths(folder))[-1:] or complete_paths(folder)
    return max(map(read_checkpoint, paths), key=lambda checkpoint: checkpoint.time, default=None)


def trainer_checkpoints(folder: RunFolder) -> list[Checkpoint]:
    """Return what an observed run can go on from. Its numbered ones are only for replays."""
    return [read_checkpoint(path) for path in complete_paths(folder) if path.name == TRAINER]


def own_files(checkpoint: Path) -> set[str]:
    """Return the names of what the program itself has put there."""
    return set(os.listdir(checkpoint)) - _OUR_FILES


def as_seen_by(checkpoint: Path, rank: int) -> Path:
    """Return the folder in which a rank finds its own file where another has one of that name."""
    own = checkpoint / PARTS / str(rank)
    return own if own.is_dir() else checkpoint


def read_checkpoint(path: Path) -> Checkpoint:
    state = read_json(path / STATE_FILE)
    return Checkpoint(path, state["time"], state["progress"])


def recover(folder: RunFolder) -> None:
    """Clear up after a kill: put back a checkpoint that was being replaced, and drop drafts."""
    for drafts in {folder.drafts, drafts_of(folder)}:
        for old in drafts.glob("replaced/*"):
            if not (folder.checkpoints / old.name).exists():
                old.rename(folder.checkpoints / old.name)
        discard(drafts)
    for part in folder.checkpoints.glob(f"{PARTS}/*/*"):
        if not own_files(part):
            discard(part)
            remove_if_empty(part.parent, part.parent.parent)
    for note in folder.random.glob("*"):
        if not (folder.checkpoints / note.name).exists():
            discard(note)


def checkpoints_after(folder: RunFolder, kept: Checkpoint | None) -> list[Path]:
    """Return those that are newer than `kept`, named ones too; without it, all."""
    return [
        p for p in complete_paths(folder) if kept is None or read_checkpoint(p).time > kept.time
    ]


def _without_torn(numbered: list[Path]) -> list[Path]:
    return numbered[:-1] if is_torn(numbered) else numbered


def is_torn(numbered: list[Path]) -> bool:
    """Tell whether the last lacks a rank that had files of its own in the one before."""
    if len(numbered) < 2:
        return False
    before, last = numbered[-2:]
    receipts = (before / PARTS).glob("*.json")
    missing = [receipt for receipt in receipts if not (last / PARTS / receipt.name).exists()]
    if not any(read_json(receipt)["has_own"] for receipt in missing):
        return False
    state = read_checkpoint(last).state
    is_same_size = state.get("ranks") == read_checkpoint(before).state.get("ranks")
    return is_same_size and not state.get("all_ranks")


def remove_if_empty(*folders: Path) -> None:
    for folder in folders:
        with contextlib.suppress(OSError):
            folder.rmdir()


def drafts_of(folder: RunFolder) -> Path:
    """Return a folder from which a rename reaches `checkpoints/`, which may be another disk."""
    checkpoints = folder.checkpoints
    is_elsewhere = checkpoints.is_symlink() or checkpoints.is_mount()
    return checkpoints / ".drafts" if is_elsewhere else folder.drafts


def complete_paths(folder: RunFolder) -> list[Path]:
    paths = (file.parent for file in folder.checkpoints.glob(f"*/{STATE_FILE}"))
    return [path for path in paths if path.name != TRAINER or _is_file_unchanged(path)]


def pointer_to(file: Path) -> dict[str, Any]:
    return {"file": str(file), "file_time": file.stat().st_mtime_ns}


def point_to(checkpoint: Checkpoint, file: Path) -> None:
    """The Trainer has saved that state again, and may have deleted the first file."""
    state = checkpoint.state | pointer_to(file)
    write_json(checkpoint.path / STATE_FILE, {"time": checkpoint.time, "progress": state})


def _is_file_unchanged(path: Path) -> bool:
    """The Trainer may since have pruned or replaced what a checkpoint points to."""
    try:
        state = read_checkpoint(path).state
        return "file" not in state or os.stat(state["file"]).st_mtime_ns == state["file_time"]
    except OSError:
        return False


def numbered_paths(folder: RunFolder) -> list[Path]:
    numbered = (path for path in complete_paths(folder) if path.name.isdigit())
    return sorted(numbered, key=lambda path: int(path.name))


def discard_out_of_sight(path: Path, folder: RunFolder) -> None:
    """Rename first, so that neither a kill nor a busy file leaves half of it under its name."""
    with contextlib.suppress(OSError):
        discard(path.rename(drafts_of(folder) / f"discarded.{os.urandom(4).hex()}"))


def link_files(source: Path, target: Path) -> None:
    """Give `target` what it lacks of `source`, by hard links where it can, which take no room."""
    inside = source.resolve()
    for path in [source, *source.rglob("*")]:
        there = target / path.relative_to(source)
        # What a link points to outside, such as a Trainer's file, may be gone tomorrow.
        is_borrowed = path.is_file() and not path.resolve().is_relative_to(inside)
        if path.is_symlink() and path != source and not is_borrowed:
            with contextlib.suppress(FileExistsError):
                there.symlink_to(os.readlink(path))
        elif path.is_dir():
            there.mkdir(parents=True, exist_ok=True)
        # An empty one was only a rank's claim to that name.
        elif not there.exists() or (path.stat().st_size and not there.stat().st_size):
            draft = there.with_name(f".{os.urandom(4).hex()}.tmp")
            try:
                os.link(path.resolve(), draft)
            except OSError:
                shutil.copy2(path, draft)
            draft.replace(there)
            draft.unlink(missing_ok=True)
