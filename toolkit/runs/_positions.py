"""Where each loader is, kept on disk so that it outlives a killed process."""

import json
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from toolkit.datasets._loading._supervision import Place, Stage
from toolkit.runs._folder import RunFolder

# The tags of a small batch are always noted. More are noted while they cost less than a share of
# the run's time, after a free allowance: only a loop that does next to nothing goes without.
_FEW_TAGS = 32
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
    def batches(self) -> list[Cursor]:
        """The batches that the rank had in hand, the latest first."""
        return [cursor for cursor in reversed(self.cursors) if cursor.is_open]

    @property
    def batch(self) -> Cursor | None:
        """The batch that the rank was working on."""
        return next(iter(self.batches), None)


class PositionFile:
    """One line, overwritten in place: a write to the page cache, with no rename and no sync.

    It is written twice for each batch, so only what has changed is encoded again.
    """

    def __init__(self, folder: RunFolder, rank: int) -> None:
        folder.positions.mkdir(parents=True, exist_ok=True)
        self.cursors: dict[str, Cursor] = {}
        self._encoded: dict[str, str] = {}
        self._last_tags: tuple[Sequence[str] | None, str] = None, "null"
        self._file = _path(folder, rank).open("wb", buffering=0)
        self._width = 0
        self._opened = time.perf_counter()
        self._spent_on_tags = 0.0
        self._are_few = True

    def affordable(self, tags: Callable[[], Sequence[str]]) -> Sequence[str] | None:
        started = time.perf_counter()
        budget = _TAG_ALLOWANCE_SECONDS + _TAG_TIME_SHARE * (started - self._opened)
        if self._spent_on_tags > budget and not self._are_few:
            return None
        found = tags()
        self._are_few = len(found) <= _FEW_TAGS
        if not self._are_few:
            # The first call may load an index. That is paid once, so it must not count in full.
            self._spent_on_tags += min(time.perf_counter() - started, _TAG_ALLOWANCE_SECONDS / 10)
        return found

    def put(self, cursor: Cursor) -> None:
        """Note where a loader is. An open cursor becomes the latest; another keeps its turn."""
        key, (epoch, batch, rank, world_size, history), stage, tags = cursor
        if cursor.is_open:
            self.cursors.pop(key, None)
            self._encoded.pop(key, None)
        if tags is not self._last_tags[0]:
            self._last_tags = tags, json.dumps(tags)
        place = f"[{epoch},{batch},{rank},{world_size},{json.dumps(history) if history else '[]'}]"
        self.cursors[key] = cursor
        self._encoded[key] = f'[{json.dumps(key)},{place},"{stage}",{self._last_tags[1]}]'
        self._write("null")

    def close(self) -> None:
        self._write(repr(time.time()))
        self._file.close()

    def _write(self, ended: str) -> None:
        line = f"[[{','.join(self._encoded.values())}],{ended}]".encode().ljust(self._width)
        self._width = len(line)
        try:
            os.pwrite(self._file.fileno(), line, 0)
        except (OSError, ValueError):  # A note for the next crash must not be the cause of one.
            return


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
