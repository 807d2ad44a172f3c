"""Where each loader is, kept on disk so that it outlives a killed process."""

import itertools
import json
import os
import time
from collections.abc import Sequence
from json.encoder import encode_basestring_ascii as _quoted
from pathlib import Path
from typing import Any, NamedTuple

from toolkit.datasets._api import Place, Stage
from toolkit.runs._store._folder import RunFolder

# Tags cost about as much as a small batch does. After the first batches, a loop that does next to
# nothing with them goes without.
_BATCHES_ALWAYS_TAGGED = 1000
_SECONDS_WORTH_TAGS = 0.001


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
        self._encoded: dict[str, tuple[str, str, str]] = {}  # Before the stage, it, and after it.
        self._file = _path(folder, rank).open("wb", buffering=0)
        self._width = 0
        self._batches = itertools.count()
        self._last_asked: dict[str, float] = {}

    def can_afford_tags(self, loader: str) -> bool:
        """Decide it for a loader's next batch, by how long its last one took."""
        now = time.perf_counter()
        took, self._last_asked[loader] = now - self._last_asked.get(loader, 0.0), now
        return next(self._batches) < _BATCHES_ALWAYS_TAGGED or took > _SECONDS_WORTH_TAGS

    def put(self, cursor: Cursor) -> None:
        """Note where a loader is. An open cursor becomes the latest; another keeps its turn."""
        key, place, stage, tags = cursor
        last = self.cursors.get(key)
        if last is not None and last.place is place and last.tags is tags:
            head, _, tail = self._encoded[key]
        else:
            epoch, batch, rank, world_size, history = place
            changes = json.dumps(history) if history else "[]"
            head = f'[{_quoted(key)},[{epoch},{batch},{rank},{world_size},{changes}],"'
            tail = '",null]' if tags is None else f'",[{",".join(map(_quoted, tags))}]]'
        if last is not None and cursor.is_open:
            del self.cursors[key], self._encoded[key]
        self.cursors[key], self._encoded[key] = cursor, (head, stage, tail)
        self._write("null")

    def close(self) -> None:
        self._write(repr(time.time()))
        self._file.close()

    def _write(self, ended: str) -> None:
        cursors = ",".join(map("".join, self._encoded.values()))
        line = f"[[{cursors}],{ended}]".encode().ljust(self._width)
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
