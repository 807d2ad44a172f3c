"""A trial's own copy of the run's folder, so that what the program writes there harms nothing."""

import os
import shutil
import sys
from pathlib import Path
from typing import Any

from toolkit.runs._store._checkpoints import STATE_FILE, Checkpoint, read_checkpoint
from toolkit.runs._store._folder import RunFolder

_MAX_COPIED_BYTES = 16_000_000


def make_scratch(folder: RunFolder, start: Checkpoint | None, scratch: Path) -> None:
    """Copy the small files. Those of checkpoints that are too large to copy are linked."""
    links: dict[str, Path] = {}

    def copy(source: Path, target: Path, in_checkpoint: bool) -> None:
        if source.is_dir():
            is_checkpoint = source.parent == folder.checkpoints and (source / STATE_FILE).exists()
            if is_checkpoint and (start is None or read_checkpoint(source).time > start.time):
                return  # It did not exist yet.
            if source.is_symlink() and not (
                is_checkpoint or source in (folder.path, folder.checkpoints)
            ):
                target.mkdir()  # It may lead to a whole corpus, or in a circle.
                return
            target.mkdir()
            for entry in source.iterdir():
                if entry not in (folder.state, folder.earlier):
                    copy(entry, target / entry.name, in_checkpoint or is_checkpoint)
        elif not source.is_file():
            return
        elif source.stat().st_size < _MAX_COPIED_BYTES or source.parent == folder.checkpoints:
            shutil.copyfile(source, target)
        elif in_checkpoint:
            target.symlink_to(source)
            links[str(target)] = source

    copy(folder.path, scratch, False)
    if links:
        sys.addaudithook(lambda event, arguments: _copy_before_writing(links, event, arguments))


def _copy_before_writing(links: dict[str, Path], event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or isinstance(arguments[0], int):
        return
    path, _, flags = arguments
    if flags & (os.O_WRONLY | os.O_RDWR):
        path = os.path.abspath(os.fsdecode(path))
        if (source := links.pop(path, None)) and os.path.islink(path):
            os.unlink(path)
            shutil.copyfile(source, path)
