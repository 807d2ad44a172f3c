"""What rank 0 was given, to compare runs by: `data.jsonl` and `batches.jsonl` in `.state/`."""

import contextlib
import json
import time
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from toolkit.datasets._api import BatchAddress, LoaderHandle, Sample, is_in_same_order
from toolkit.runs._store._folder import RunFolder
from toolkit.runs._store._metrics import LineFile

MOST_FILES = 100
_SECONDS_PER_WRITE = 1.0


class DataFile(NamedTuple):
    """A file that the run has read.

    Attributes:
        digest: None, like `size`, for a small file that holds a credential.
        modified: Its time, if the digest is only of some blocks.
    """

    size: int | None
    digest: str | None
    modified: int | None


class LoaderData(NamedTuple):
    """`tags` is a digest of all tags and lengths, where those are known without reading."""

    rows: int | None
    tags: str
    sample: Sample
    is_whole: bool

    @classmethod
    def of(
        cls, state: Mapping[str, Any], sample: Sample, *, is_whole: bool = False
    ) -> "LoaderData":
        dataset = state.get("dataset", {})
        tags = "".join(str(dataset.get(key, "")) for key in ("tags", "lengths"))
        return cls(dataset.get("count", state.get("size")), tags, sample, is_whole)


class Data(NamedTuple):
    """`variables` are those of the environment that the program has read, with each value."""

    files: dict[str, DataFile]
    loaders: dict[str, LoaderData]
    torch_seed: int | None
    variables: dict[str, list[str | None]]


def read_data(folder: RunFolder) -> Data:
    notes = list(json_lines(folder.data))
    variables: dict[str, list[str | None]] = {}
    for note in (note for note in notes if "variable" in note):
        values = variables.setdefault(note["variable"], [])
        values += [note["value"]] * (values[-1:] != [note["value"]])
    return Data(
        {n["file"]: DataFile(*map(n.get, DataFile._fields)) for n in notes if "file" in n},
        {n["loader"]: LoaderData(*map(n.get, LoaderData._fields)) for n in notes if "loader" in n},
        next((note["torch_seed"] for note in notes if "torch_seed" in note), None),
        variables,
    )


def is_as_in_run(folder: RunFolder, loader: str, handle: LoaderHandle) -> bool:
    """Tell whether a loader's rows are shown to lie where the run's sample of them did."""
    if (then := read_data(folder).loaders.get(loader)) is None or not then.sample:
        return False
    try:
        return is_in_same_order(then.sample, handle.source.stored_sample()[0])
    except Exception:  # Bad data fails in its turn, with its tag.
        return False


class BatchLog:
    """A checksum of each batch's tags. They are written together, which costs a step far less."""

    def __init__(self, folder: RunFolder, *, is_kept: bool) -> None:
        self._file, self._is_kept = LineFile(folder.batches), is_kept
        self._waiting: list[tuple[str, BatchAddress, Sequence[str]]] = []
        self._due = 0.0

    def add(self, loader: str, address: BatchAddress, tags: Sequence[str]) -> None:
        if self._is_kept:
            self._waiting.append((loader, address, tags))
            if time.monotonic() > self._due:
                self.flush()

    def flush(self) -> None:
        waiting, self._waiting, self._due = self._waiting, [], time.monotonic() + _SECONDS_PER_WRITE
        batches = [
            (loader, *address[:2], zlib.crc32("\n".join(tags).encode(errors="replace")))
            for loader, address, tags in waiting
        ]
        if batches:
            with contextlib.suppress(OSError):
                self._file.append(batches)


def read_batches(folder: RunFolder) -> dict[tuple[str, int, int], int]:
    """Return each batch's checksum by loader, epoch and number, in the order of their first use."""
    batches = (batch for line in json_lines(folder.batches) for batch in line)
    return {(loader, epoch, number): checksum for loader, epoch, number, checksum in batches}


def json_lines(path: Path) -> Iterator[Any]:
    with contextlib.suppress(FileNotFoundError), path.open("rb") as lines:
        for line in lines:
            with contextlib.suppress(ValueError):  # A power failure has cut it.
                yield json.loads(line)
