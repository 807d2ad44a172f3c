"""Where each loader is, kept on disk so that it outlives a killed process."""

import json
import os
import time
from collections.abc import Sequence
from json.encoder import encode_basestring_ascii as _quoted
from pathlib import Path
from typing import Any, NamedTuple

from toolkit.datasets._api import BatchAddress, Stage
from toolkit.runs._store._folder import RunFolder


class LoaderPosition(NamedTuple):
    """The last batch that one loader touched. `tags` is None if they were not noted."""

    loader: str
    address: BatchAddress
    stage: Stage
    tags: Sequence[str] | None

    @classmethod
    def from_json(cls, fields: Sequence[Any]) -> "LoaderPosition":
        loader, address, stage, tags = fields
        return cls(loader, address_from_json(address), stage, tags)

    @property
    def is_open(self) -> bool:
        return self.stage in ("fetching", "in use")

    def __str__(self) -> str:
        return describe_batch(self.loader, self.address)


class RankPosition(NamedTuple):
    """One rank's loaders, the most recently moved last.

    Attributes:
        ended: When the rank ended, if it lived to say so.
        step: Its last logged step when a loader last moved, or when it ended.
    """

    loaders: list[LoaderPosition]
    ended: float | None = None
    step: int | None = None

    @property
    def batches(self) -> list[LoaderPosition]:
        """The batches that the rank had in hand, the latest first."""
        return [position for position in reversed(self.loaders) if position.is_open]

    @property
    def batch(self) -> LoaderPosition | None:
        """The batch that the rank was working on."""
        return next(iter(self.batches), None)


def describe_batch(loader: str, address: BatchAddress) -> str:
    rank = f" on rank {address.rank}" if address.world_size > 1 else ""
    return f"epoch {address.epoch}, batch {address.batch} of the loader {loader!r}{rank}"


def address_from_json(fields: Sequence[Any]) -> BatchAddress:
    epoch, batch, rank, world_size, history = fields
    return BatchAddress(epoch, batch, rank, world_size, tuple(map(tuple, history)))


class PositionFile:
    """One line, overwritten in place: a write to the page cache, with no rename and no sync.

    It is written twice for each batch, so only what has changed is encoded again.
    """

    def __init__(self, folder: RunFolder, rank: int) -> None:
        folder.positions.mkdir(parents=True, exist_ok=True)
        self.loaders: dict[str, LoaderPosition] = {}
        self._encoded: dict[str, tuple[str, str, str]] = {}  # Before the stage, it, and after it.
        self._file = _path(folder, rank).open("wb", buffering=0)
        self._width = 0

    def put(self, position: LoaderPosition, step: int) -> None:
        """Note where a loader is. One with a batch in hand becomes the latest."""
        key, address, stage, tags = position
        last = self.loaders.get(key)
        if last is not None and last.address is address and last.tags is tags:
            head, _, tail = self._encoded[key]
        else:
            epoch, batch, rank, world_size, history = address
            changes = json.dumps(history) if history else "[]"
            head = f'[{_quoted(key)},[{epoch},{batch},{rank},{world_size},{changes}],"'
            tail = '",null]' if tags is None else f'",[{",".join(map(_quoted, tags))}]]'
        if last is not None and position.is_open:
            del self.loaders[key], self._encoded[key]
        self.loaders[key], self._encoded[key] = position, (head, stage, tail)
        self._write("null", step)

    def close(self, step: int, *, ended: bool) -> None:
        self._write(repr(time.time()) if ended else "null", step)
        self._file.close()

    def _write(self, ended: str, step: int) -> None:
        loaders = ",".join(map("".join, self._encoded.values()))
        line = f"[[{loaders}],{ended},{step}]".encode().ljust(self._width)
        self._width = len(line)
        try:
            os.pwrite(self._file.fileno(), line, 0)
        except (OSError, ValueError):  # A note for the next crash must not be the cause of one.
            return


def read_position(folder: RunFolder, rank: int) -> RankPosition:
    try:
        loaders, *rest = json.loads(_path(folder, rank).read_bytes())
    except (OSError, ValueError):  # Nothing was written, or the disk was full.
        return RankPosition([])
    return RankPosition([LoaderPosition.from_json(fields) for fields in loaders], *rest)


def last_moved(folder: RunFolder, rank: int) -> float | None:
    try:
        return _path(folder, rank).stat().st_mtime
    except OSError:
        return None


def _path(folder: RunFolder, rank: int) -> Path:
    return folder.positions / f"rank{rank}.json"
