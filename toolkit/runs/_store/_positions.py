"""Which batch each loader was at: now, at each logged step, and when a value was not finite.

All of it is written as it happens, so that it outlives a killed process.
"""

import contextlib
import enum
import json
import os
import threading
import time
import weakref
import zlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from json.encoder import encode_basestring_ascii as _quoted
from pathlib import Path
from typing import Any, NamedTuple

from toolkit._run_record import read_json, write_json
from toolkit.datasets._api import BatchAddress, Stage
from toolkit.runs._store._folder import RunFolder

OPEN = ("fetching", "in use")  # The stages of a loader that has a batch in hand.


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
        return self.stage in OPEN

    def __str__(self) -> str:
        return describe_batch(self.loader, self.address)


class RankPosition(NamedTuple):
    """One rank's loaders, the most recently moved last.

    Attributes:
        ended: When the rank ended, if it lived to say so.
        step: Its last logged step when a loader last moved, or when it ended.
    """

    loaders: Sequence[LoaderPosition]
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


def _as_json(address: BatchAddress) -> str:
    """Several times as quick as `json.dumps`, and it is needed in each step."""
    epoch, batch, rank, world_size, history = address
    return f"[{epoch},{batch},{rank},{world_size},{json.dumps(history) if history else '[]'}]"


class PositionFile:
    """One line, overwritten in place: a write to the page cache, with no rename and no sync.

    It is written twice for each batch, so only what has changed is encoded again.
    """

    def __init__(self, folder: RunFolder, rank: int, loaders: dict[str, LoaderPosition]) -> None:
        folder.positions.mkdir(parents=True, exist_ok=True)
        self.loaders = loaders
        self._encoded: dict[str, tuple[str, str, str]] = {}  # Before the stage, it, and after it.
        # A thread that fetches ahead may be about to write at the end. Were the descriptor closed
        # then, its number could be the crash report's by that time.
        flags = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
        self._descriptor = os.open(_path(folder, rank), flags, 0o666)
        weakref.finalize(self, os.close, self._descriptor).atexit = False
        self._width, self._is_closed = 0, False
        self._lock = threading.RLock()  # A signal's handler may end the run inside `put`.
        self.timing = "null"

    def put(self, position: LoaderPosition, step: int) -> None:
        """Note where a loader is. One with a batch in hand becomes the latest."""
        key, address, stage, tags = position
        with self._lock:
            last = self.loaders.get(key)
            if last is not None and last.address is address and last.tags is tags:
                head, _, tail = self._encoded[key]
            else:
                head = f'[{_quoted(key)},{_as_json(address)},"'
                tail = '",null]' if tags is None else f'",[{",".join(map(_quoted, tags))}]]'
            if len(self.loaders) > 1 and last is not None and stage in OPEN:
                del self.loaders[key], self._encoded[key]
            self.loaders[key], self._encoded[key] = position, (head, stage, tail)
            if not self._is_closed:
                self._write("null", step)

    def close(self, step: int, *, ended: bool) -> None:
        with self._lock:
            was_closed, self._is_closed = self._is_closed, True
            if not was_closed:
                self._write(repr(time.time()) if ended else "null", step)

    def _write(self, ended: str, step: int) -> None:
        loaders = ",".join(map("".join, self._encoded.values()))
        line = f"[[{loaders}],{ended},{step},{self.timing}]".encode().ljust(self._width)
        self._width = len(line)
        try:
            os.pwrite(self._descriptor, line, 0)
        except OSError:  # A note for the next crash must not be the cause of one.
            return


def read_position(folder: RunFolder, rank: int) -> RankPosition:
    loaders, *rest = _read(folder, rank)[:3]
    return RankPosition([LoaderPosition.from_json(fields) for fields in loaders], *rest)


def read_timing(folder: RunFolder, rank: int) -> Sequence[int]:
    """Return the microseconds that a rank's loop took, and those in which it waited for batches."""
    return next(iter(_read(folder, rank)[3:]), None) or (0, 0)


def _read(folder: RunFolder, rank: int) -> list[Any]:
    try:
        return list(json.loads(_path(folder, rank).read_bytes()))
    except (OSError, ValueError):  # Nothing was written, or the disk was full.
        return [[]]


def last_moved(folder: RunFolder, rank: int) -> float | None:
    try:
        return _path(folder, rank).stat().st_mtime
    except OSError:
        return None


def _path(folder: RunFolder, rank: int) -> Path:
    return folder.positions / f"rank{rank}.json"


# `steps.jsonl`: which batch was the latest at each logged step.


def step_line(step: int, position: LoaderPosition) -> str:
    return f"[{step},{_quoted(position.loader)},{_as_json(position.address)}]"


def read_steps(folder: RunFolder) -> Iterator[tuple[int, str, BatchAddress]]:
    """Yield each step, loader and batch, in the order in which they were noted."""
    with contextlib.suppress(FileNotFoundError), folder.steps.open("rb") as lines:
        for step, loader, address in (json.loads(x) for x in lines if x.endswith(b"]]]\n")):
            yield step, loader, address_from_json(address)


def batches_at(folder: RunFolder, steps: Collection[int]) -> dict[int, tuple[str, BatchAddress]]:
    """Return each step's loader and batch. A resume repeats steps, so the last such line counts."""
    if not (steps and folder.steps.exists()):
        return {}
    starts = tuple(b"[%d," % step for step in steps)
    with folder.steps.open("rb") as lines:
        found = [json.loads(x) for x in lines if x.startswith(starts) and x.endswith(b"]]]\n")]
    return {step: (loader, address_from_json(address)) for step, loader, address in found}


# Logged values that were not finite, as each rank noted them.


class Harm(enum.IntEnum):
    """How a metric went on, the gravest first. A harmless value must not hide a later failure."""

    LASTING = 0
    PASSING_NAN = 1
    PASSING_INFINITY = 2
    PLACEHOLDER = 3  # It began that way, as `best = inf` does.


@dataclass(frozen=True)
class NanNote:
    """`value` is spelt as in `metrics.jsonl`."""

    rank: int
    step: int
    metric: str
    value: str
    time: float
    position: RankPosition
    harm: Harm

    @property
    def is_lasting(self) -> bool:
        return self.harm == Harm.LASTING

    def __str__(self) -> str:
        batch = f", in {self.position.batch}" if self.position.batch else ""
        return f"{self.metric} is {self.value} at step {self.step}{batch}"


def save_nan_note(folder: RunFolder, note: NanNote, replacing: NanNote | None = None) -> None:
    write_json(_nan_path(folder, note), {**vars(note), "position": note.position.loaders})
    if replacing is not None and replacing.harm != note.harm:
        _nan_path(folder, replacing).unlink(missing_ok=True)


def drop_nan_note(folder: RunFolder, note: NanNote) -> None:
    with contextlib.suppress(OSError):
        _nan_path(folder, note).unlink()


def nan_notes(folder: RunFolder) -> Iterator[NanNote]:
    """Yield the gravest first, and among those the earliest."""
    paths = folder.nan_notes.glob("[!.]*.json")
    for path in sorted(paths, key=lambda path: [*map(int, path.stem.split("_"))]):
        try:
            fields = read_json(path)
        except FileNotFoundError:  # The metric has just recovered.
            continue
        loaders = [LoaderPosition.from_json(loader) for loader in fields["position"]]
        position = RankPosition(loaders, step=fields["step"])
        yield NanNote(**{**fields, "position": position, "harm": Harm(fields["harm"])})


def first_nan(folder: RunFolder) -> NanNote | None:
    return next(nan_notes(folder), None)


def forget_nan_after(folder: RunFolder, moment: float) -> None:
    """Drop the notes of steps that a resume from a checkpoint of that moment runs again."""
    for path in folder.nan_notes.glob("[!.]*.json"):
        if read_json(path)["time"] > moment:
            path.unlink()


def _nan_path(folder: RunFolder, note: NanNote) -> Path:
    """The name sorts the notes, so that the first of many ranks' is found without reading."""
    is_no_loss, metric = "loss" not in note.metric.lower(), zlib.crc32(ascii(note.metric).encode())
    order = (note.harm, note.step, is_no_loss, note.rank, metric)
    return folder.nan_notes / f"{'_'.join(str(int(part)) for part in order)}.json"
