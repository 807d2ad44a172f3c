"""Putting a run's folder back as it was before a resume.

Whether a resume is exact shows only once the program has built its objects and taken some steps. So
until its first checkpoint a resume keeps what it has replaced, and a refusal brings that back.
"""

import os
import shutil
import time
from pathlib import Path

from toolkit._run_record import Status, read_json, write_json
from toolkit.runs._store._checkpoints import remove_if_empty
from toolkit.runs._store._folder import RunFolder, discard
from toolkit.runs._store._metrics import size_of

_RANKS_SECONDS = 20


def begin(folder: RunFolder, earlier: Path, metrics_bytes: int) -> None:
    """Call it first. The resume then moves things to `earlier`, and cuts the metrics short."""
    commit(folder)
    kept = folder.undo / "state"
    kept.mkdir(parents=True)
    shutil.copy2(folder.record, folder.undo)
    for path in _state_entries(folder):
        if path in (folder.positions, folder.at_failure, folder.live):  # Of the last attempt only.
            path.rename(kept / path.name)
        elif path.is_dir():
            shutil.copytree(path, kept / path.name)
        else:
            shutil.copy2(path, kept)
    logs = [folder.steps, folder.tails, *folder.path.glob("output*.log")]
    sizes = {str(path.relative_to(folder.path)): size_of(path) for path in logs}
    sizes[folder.metrics.name] = min(metrics_bytes, size_of(folder.metrics))
    # A report takes the time of a killed attempt's end from these.
    times = {p.name: p.stat().st_mtime for p in (folder.metrics, folder.output(0)) if p.exists()}
    journal = {"earlier": earlier.name, "sizes": sizes, "times": times}
    write_json(_journal(folder), journal)


def discard_checkpoints(folder: RunFolder, paths: list[Path]) -> None:
    """They are deleted once the resume stands."""
    (kept := folder.undo / folder.checkpoints.name).mkdir()
    for path in paths:
        shutil.move(path, kept / path.name)


def commit(folder: RunFolder) -> None:
    """From here on the resume stands."""
    discard(_journal(folder))
    discard(folder.undo)


def is_possible(folder: RunFolder) -> bool:
    return _journal(folder).exists()


def is_due(folder: RunFolder) -> bool:
    """Tell whether a rank has refused the resume."""
    return bool(_refusals(folder))


def refuse(folder: RunFolder, rank: int) -> Status | None:
    """Return the status that the run will have again; None if it is too late."""
    try:
        status: Status = read_json(folder.undo / folder.record.name)["status"]
        (folder.undo / f"refused.{rank}").touch()
    except OSError:
        return None
    return "died" if status == "running" else status


def settle(folder: RunFolder, rank: int, world_size: int) -> None:
    """After a refusal, rank 0 undoes the resume once all ranks have stopped writing.

    The others wait for that, since a launcher kills all ranks when one exits.
    """
    deadline = time.monotonic() + _RANKS_SECONDS * (2 if rank else 1)
    while time.monotonic() < deadline and (refusals := _refusals(folder)):
        if rank == 0 and len(refusals) >= world_size:
            break
        time.sleep(0.02 + world_size / 2000)
    if rank == 0:
        undo_if_due(folder)


def undo_if_due(folder: RunFolder) -> None:
    """Hold the lock for it. After a kill it can be called again."""
    if not (is_due(folder) and is_possible(folder)):
        return
    journal = read_json(_journal(folder))
    earlier = folder.earlier / journal["earlier"]
    for name, size in journal["sizes"].items():
        if size_of(folder.path / name) > size:
            os.truncate(folder.path / name, size)
    if (later_rows := earlier / folder.metrics.name).exists():
        with later_rows.open("rb") as source, folder.metrics.open("ab") as target:
            shutil.copyfileobj(source, target)
    for name, moment in journal["times"].items():
        os.utime(folder.path / name, (moment, moment))
    if not (cleared := folder.undo / "cleared").exists():
        for path in [*_state_entries(folder), *folder.of_one_attempt()]:
            discard(path)
        cleared.touch()
    _move_entries(folder.undo / "state", folder.state)
    for path in (earlier / folder.checkpoints.name).glob("*"):
        discard(folder.checkpoints / path.name)  # A `best` that was made of an older checkpoint.
    _move_entries(earlier / folder.checkpoints.name, folder.checkpoints)
    _move_entries(folder.undo / folder.checkpoints.name, folder.checkpoints)
    _move_entries(earlier, folder.path, but=(folder.checkpoints.name, folder.metrics.name))
    shutil.copy2(folder.undo / folder.record.name, draft := folder.undo / "draft")
    draft.replace(folder.record)
    commit(folder)
    discard(earlier)
    for path in (folder.steps, folder.tails):
        if path.exists() and not size_of(path):
            path.unlink()
    remove_if_empty(folder.earlier)


def _journal(folder: RunFolder) -> Path:
    return folder.undo / "journal.json"


def _refusals(folder: RunFolder) -> list[Path]:
    try:
        return list(folder.undo.glob("refused.*"))
    except FileNotFoundError:
        return []


def _state_entries(folder: RunFolder) -> list[Path]:
    others = (folder.undo, folder.lock, folder.drafts, folder.reserve, folder.steps, folder.tails)
    return [path for path in folder.state.iterdir() if path not in others]


def _move_entries(source: Path, target: Path, but: tuple[str, ...] = ()) -> None:
    for path in list(source.glob("*")):
        if path.name not in but:
            shutil.move(path, target / path.name)
