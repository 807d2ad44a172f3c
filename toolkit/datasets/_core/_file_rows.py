"""What tables, token files and tar shards share: rows that are numbered through several files."""

import itertools
import os
from abc import abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from toolkit._errors import contextmanager
from toolkit.datasets._base._errors import shown
from toolkit.datasets._base._spec import Array, Indices, PythonValues
from toolkit.datasets._bytes._paths import FilePath, absolute
from toolkit.datasets._core._rows import Location, Numbering, Padded, Rows, pad_frames, spans

_corpus_folder: ContextVar[str | None] = ContextVar("corpus_folder", default=None)


@contextmanager
def among_files(paths: Iterable[FilePath]) -> Iterator[None]:
    """A source that is built inside from some of `paths` gives the tags that one of all would."""
    token = _corpus_folder.set(_shared_folder([shown(absolute(path)) for path in paths]))
    try:
        yield
    finally:
        _corpus_folder.reset(token)


def corpus_folder() -> str | None:
    return _corpus_folder.get()


def short_names(paths: Sequence[FilePath], corpus: str | None = None) -> list[str]:
    """Name files without the folder that all share, so that moving the data changes no tag."""
    places = [shown(absolute(path)) for path in paths]
    shared = _shared_folder(places)
    if corpus is not None and shared.startswith(corpus):
        shared = corpus
    return [place.removeprefix(shared) for place in places]


class FileRows(Rows):
    """Tags are `FILE:ROW`, so they stay unique when an epoch opens only some of the files.

    Attributes:
        firsts: The index of each file's first row, and then the number of all rows.
    """

    def __init__(self, names: Sequence[str], counts: Sequence[int]) -> None:
        self.names = list(names)
        self.firsts: Indices = np.array([0, *itertools.accumulate(counts)], np.int64)
        self._prefixes = [f"{name}:" for name in short_names(self.names, corpus_folder())]

    def __len__(self) -> int:
        return int(self.firsts[-1])

    def tags(self, indices: Indices) -> list[str]:
        if len(self._prefixes) == 1:
            prefix = self._prefixes[0]
            return [f"{prefix}{row}" for row in indices.tolist()]
        numbers = self.file_numbers(indices)
        rows = zip(numbers.tolist(), (indices - self.firsts[numbers]).tolist(), strict=True)
        return [f"{self._prefixes[number]}{row}" for number, row in rows]

    def numbering(self) -> Numbering | None:
        return self.file_numbering() if type(self).tags is FileRows.tags else None

    def file_numbering(self) -> Numbering:
        return list(zip(self._prefixes, np.diff(self.firsts).tolist(), strict=True))

    def locate(self, index: int) -> list[Location]:
        number, row = self.file_and_row(index)
        return [Location(self.names[number], row)]

    def file_numbers(self, indices: Indices) -> Indices:
        return self.firsts.searchsorted(indices, "right") - 1

    def file_and_row(self, index: int) -> tuple[int, int]:
        number = int(self.firsts.searchsorted(index, "right")) - 1
        return number, index - int(self.firsts[number])


class EndToEndRows(FileRows):
    """Rows whose frames lie end to end, so that `concatenated` is the one way to read them."""

    @abstractmethod
    def concatenated(self, indices: Indices, keys: Collection[str]) -> dict[str, Padded]: ...

    def read(self, index: int) -> dict[str, Array]:
        return self.read_many(np.array([index]))[0]

    def read_many(self, indices: Indices) -> list[dict[str, Array]]:
        return self.read_keys(indices, self.spec)

    def read_keys(self, indices: Indices, keys: Collection[str]) -> list[dict[str, Array]]:
        seqs: list[dict[str, Array]] = [{} for _ in range(len(indices))]
        for key, (frames, lengths) in self.concatenated(indices, keys).items():
            if frames.dtype.hasobject:
                frames = frames.view(PythonValues)
            timed = self.spec[key].has_time
            for seq, (start, end) in zip(seqs, spans(lengths), strict=True):
                seq[key] = frames[start:end] if timed else frames[start, ...]
        return seqs

    def gather(self, indices: Indices, pad_values: Mapping[str, Any]) -> dict[str, Padded]:
        return {
            key: pad_frames(*joined, pad_values[key]) if self.spec[key].has_time else joined
            for key, joined in self.concatenated(indices, pad_values).items()
        }


def _shared_folder(places: list[str]) -> str:
    start = os.path.commonprefix(places)  # noqa: RUF071 (`commonpath` would spoil a URL)
    return start[: start.rfind("/") + 1]
