"""Making a trainer's checkpoint the run's too, without a second copy on the disk."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

from toolkit._errors import ToolkitFileNotFoundError

# Lists the files that are only symbolic links, as they were when the links were made.
_BORROWED = "borrowed.json"
_VERSION = 1


def link(source: Path, target: Path) -> None:
    """Give a file or a folder a second name. Hard links outlive the trainer's own pruning."""
    borrowed = {}
    for file in _files(source):
        name = target / file.relative_to(source)
        name.parent.mkdir(parents=True, exist_ok=True)
        try:
            os.link(file.resolve(), name)
        except OSError:  # Another disk, or one without hard links.
            name.symlink_to(file.resolve())
            borrowed[str(name.relative_to(target.parent))] = _fingerprint(file)
    if borrowed:
        (target.parent / _BORROWED).write_text(json.dumps({"version": _VERSION, "files": borrowed}))


def check_links(target: Path) -> None:
    """Refuse files that the trainer, or another run with its folder, has replaced since."""
    listing = target.parent / _BORROWED
    files = json.loads(listing.read_bytes())["files"] if listing.exists() else {}
    for name, fingerprint in files.items():
        file = target.parent / name
        if not file.exists() or _fingerprint(file) != fingerprint:
            raise ToolkitFileNotFoundError(
                f"The checkpoint {target.parent} needs {file.resolve()}, which has been changed or "
                "deleted. It lies on another disk than the run, which could only point to it. Put "
                "it back, or delete that checkpoint to go on from an earlier one."
            )


def make_way(path: Path) -> None:
    """Before a trainer saves: writing into a linked file would change some run's checkpoint."""
    for file in _files(path):
        if file.stat().st_nlink > 1:
            file.unlink()


def _files(path: Path) -> Iterator[Path]:
    return (file for file in [path, *path.rglob("*")] if file.is_file())


def _fingerprint(file: Path) -> list[int]:
    status = file.stat()
    return [status.st_size, status.st_mtime_ns]
