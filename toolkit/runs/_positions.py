"""Where each loader is, kept on disk so that it outlives a killed process."""

import contextlib
import json
import os
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from toolkit.datasets._loading._supervision import Place, Stage
from toolkit.runs._folder import RunFolder

# Tags are noted while they cost less than this share of the run's time, after a free allowance.
# Only a loop that does next to nothing with its batches goes without.
_TAG_TIME_SHARE = 0.01
_TAG_ALLOWANCE_SECONDS = 0.01


class Cursor(NamedTuple):
    """The last batch that one loader touched. `tags` is None if they were not noted."""

    loader: str
    place: Place
    stage: Stage
    tags: Sequence[str] | None

    @property
    def is_open(self) -> bool:
        return self.stage in ("fetching", "in use")


class Position(NamedTuple):
    """One rank's cursors, the most recently moved last, and when the rank ended, if it said so."""

    cursors: list[Cursor]
    ended: float | None = None

    @property
    def batch(self) -> Cursor | None:
        """The batch that the rank was working on."""
        return next((cursor for cursor in reversed(self.cursors) if cursor.is_open), None)


class PositionFile:
    """One line, overwritten in place: a write to the page cache, with no rename and no sync."""

    def __init__(self, folder: RunFolder, rank: int) -> None:
        folder.positions.mkdir(parents=True, exist_ok=True)
        self._file = _path(folder, rank).open("wb", buffering=0)
        self._width = 0
        self._opened = time.perf_counter()
        self._spent_on_tags = 0.0

    def affordable(self, tags: Callable[[], Sequence[str]]) -> Sequence[str] | None:
        started = time.perf_counter()
        budget = _TAG_ALLOWANCE_SECONDS + _TAG_TIME_SHARE * (started - self._opened)
        if self._spent_on_tags > budget:
            return None
        try:
            return tags()
        finally:
            # The first call may load an index. That is paid once, so it must not count in full.
            self._spent_on_tags += min(time.perf_counter() - started, _TAG_ALLOWANCE_SECONDS / 10)

    def write(self, cursors: Iterable[Cursor], ended: float | None = None) -> None:
        line = json.dumps([list(cursors), ended]).encode()
        self._width = max(self._width, len(line))
        # A note for the next crash must not be the cause of one, as on a full disk.
        with contextlib.suppress(OSError, ValueError):
            os.pwrite(self._file.fileno(), line.ljust(self._width), 0)

    def close(self) -> None:
        self._file.close()


def read_position(folder: RunFolder, rank: int) -> Position:
    try:
        cursors, ended = json.loads(_path(folder, rank).read_bytes())
    except (OSError, ValueError):  # Nothing was written, or the disk was full.
        return Position([])
    return Position([_cursor(*cursor) for cursor in cursors], ended)


def _cursor(loader: str, place: list[Any], stage: Stage, tags: list[str] | None) -> Cursor:
    epoch, batch, rank, world_size, history = place
    phases = tuple((ranks, steps) for ranks, steps in history)
    return Cursor(loader, Place(epoch, batch, rank, world_size, phases), stage, tags)


def _path(folder: RunFolder, rank: int) -> Path:
    return folder.positions / f"rank{rank}.json"
