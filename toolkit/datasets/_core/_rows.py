"""The one interface between sources, wrappers and the loader.

A corpus is `Rows` in storage order. An epoch is `Rows` too: a selection from a corpus, or a chain
or join of other epochs. So whoever holds an epoch can count it, measure it and fetch any part of
it, without knowing what it is made of. An epoch that can only be read in order is a `Stream`.
"""

import functools
import itertools
import zlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from toolkit.datasets._base._errors import note_tag, unless_excused
from toolkit.datasets._base._spec import Array, Indices, Seq, Spec
from toolkit.datasets._core._tags import encode_tags

_SHORT_ROW = 256  # Up to here, one mask for all rows costs less than a copy for each.
_TAGS_PER_STEP = 1024
_TAGS_IN_FINGERPRINT = 4096

Fingerprint = dict[str, str | int | float | bool | None]
# Tags that only count: each prefix, followed by the numbers from 0 up to its count.
Numbering = list[tuple[str, int]]
# Each sequence with the share of the epoch that is done after it, or None where that is unknown.
Progressing = Iterator[tuple[Seq, float | None]]


class Padded(NamedTuple):
    """One key of several sequences. A key without a time axis is stacked, and has lengths of 1."""

    values: Array
    lengths: Indices


class Location(NamedTuple):
    """Where a sequence lies: as in "a.parquet, row 7" or "a.txt, line 8", or just a file.

    Rows count from 0 and lines from 1, as the tools that show them do.
    """

    file: str
    number: int | None = None
    unit: str = "row"

    def __str__(self) -> str:
        return self.file if self.number is None else f"{self.file}, {self.unit} {self.number}"


class Rows(ABC):
    """Numbered sequences that never change. Can be pickled, and used after a fork.

    Arrays that are returned belong to the caller: they are writable, and never reused.
    """

    spec: Mapping[str, Spec]
    # False behind a `map_seq`: `lengths` then gives those of its inputs, and `measure` the truth.
    exact_lengths: bool = True

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, index: int) -> dict[str, Array]:
        """Fetch one sequence, which fits `spec`, or raise a `DataError`."""

    @abstractmethod
    def tags(self, indices: Indices) -> list[str]:
        """Name some sequences, without reading their data."""

    @abstractmethod
    def lengths(self, key: str) -> Indices:
        """Return every sequence's length. Reads the data only where no index holds them."""

    def sort_lengths(self) -> Indices:
        """Return what `sorted`, `laplace` and the like sort by."""
        return self.lengths("data" if "data" in self.spec else min(self.spec))

    def tag_array(self) -> Array:
        """Return all tags as UTF-8 in one fixed-width array, for joining and filtering in bulk."""
        return encode_tags(each_tag(self))

    def numbering(self) -> Numbering | None:
        """Describe all tags without making them, if they only count."""
        return None

    def content_hashes(self) -> Array | None:
        """Hash each row, if tags only count and the rows are as the user stored them.

        No option of the dataset changes these hashes, and they never change: splits rest on them.
        """
        return None

    def read_many(self, indices: Indices) -> list[dict[str, Array]]:
        """Fetch several sequences. A source with a quick `gather` may use `read_by_gathering`."""
        return [read_noting_tag(self, index) for index in indices.tolist()]

    def gather(self, indices: Indices, pad_values: Mapping[str, Any]) -> dict[str, Padded]:
        """Fetch the keys in `pad_values` of several sequences, each padded to its longest."""
        return pad_keys(self.read_many(indices), self.spec, pad_values)

    def concatenated(self, indices: Indices, keys: Collection[str]) -> dict[str, Padded]:
        """Like `gather`, but with the frames of all sequences end to end, and no padding."""
        blanks = {key: "" if self.spec[key].dtype.hasobject else 0 for key in keys}
        return {
            key: Padded(values[np.arange(values.shape[1]) < lengths[:, None]], lengths)
            if self.spec[key].has_time
            else Padded(values, lengths)
            for key, (values, lengths) in self.gather(indices, blanks).items()
        }

    def unwrapped(self, indices: Indices) -> tuple["Rows", Indices]:
        """Return the rows that some sequences are gathered from unchanged, and their numbers."""
        return self, indices

    def chained_with(self, others: Sequence["Rows"]) -> "Rows | None":
        """Return these rows followed by `others`, if the source can gather from all at once."""
        return None

    def locate(self, index: int) -> list[Location]:
        """Say where a sequence lies, for a person; in several places if it is put together."""
        return []

    def rng_keys(self, indices: Indices) -> Indices:
        """Return what seeds each sequence's `rng`: its place in the unsharded order."""
        return indices

    def identities(self, indices: Indices) -> Indices:
        """Return numbers that stand for the same stored sequences in every epoch, for caching."""
        return indices

    def fingerprint(self) -> Fingerprint:
        """Tell this corpus from another, from its index alone.

        Loaders save these fields in their states: changing one refuses users' checkpoints.
        """
        return {**tags_fingerprint(self), "lengths": digest(self.sort_lengths())}

    def __repr__(self) -> str:
        return f"<{type(self).__name__}>"


@dataclass(frozen=True)
class Stream:
    """An epoch that can only be read in order.

    `open()` starts it anew. `count` is None if unknown or infinite.
    """

    spec: Mapping[str, Spec]
    open: Callable[[], Progressing]
    count: int | None = None

    def map(self, change: Callable[[Seq], dict[str, Array]], spec: Mapping[str, Spec]) -> "Stream":
        return Stream(spec, functools.partial(self._open_mapped, change), self.count)

    def _open_mapped(self, change: Callable[[Seq], dict[str, Array]]) -> Progressing:
        return ((Seq(seq.tag, change(seq)), done) for seq, done in self.open())


def sort_key(spec: Mapping[str, Spec]) -> str:
    """Return the key whose length counts: "data", else the first by name with a time axis."""
    timed = [key for key in spec if spec[key].has_time] or list(spec)
    return "data" if "data" in timed else min(timed)


def pad(arrays: Sequence[Array], spec: Spec, value: Any) -> Padded:
    """Stack one key of several sequences."""
    if not spec.has_time:
        return Padded(np.stack(arrays), np.ones(len(arrays), np.int64))
    lengths = np.fromiter(map(len, arrays), np.int64, len(arrays))
    values = np.full((len(arrays), lengths.max(), *arrays[0].shape[1:]), value, spec.dtype)
    if values.ndim == 2 and values.shape[1] <= _SHORT_ROW:
        values[np.arange(values.shape[1]) < lengths[:, None]] = np.concatenate(arrays)
        return Padded(values, lengths)
    for row, array in zip(values, arrays, strict=True):
        row[: len(array)] = array
    return Padded(values, lengths)


def pad_frames(frames: Array, lengths: Indices, value: Any) -> Padded:
    """Like `pad`, for sequences that lie end to end."""
    count = len(lengths)
    shape = (count, int(lengths.max(initial=0)), *frames.shape[1:])
    if len(frames) == count * shape[1]:
        return Padded(frames.reshape(shape), lengths)
    values = np.full(shape, value, frames.dtype)
    if values.size < _SHORT_ROW * count:
        values[np.arange(shape[1]) < lengths[:, None]] = frames
    else:
        for row, (start, end) in zip(values, spans(lengths), strict=True):
            row[: end - start] = frames[start:end]
    return Padded(values, lengths)


def spans(lengths: Indices) -> Iterator[tuple[int, int]]:
    return itertools.pairwise([0, *lengths.cumsum().tolist()])


def pad_keys(
    seqs: Sequence[Mapping[str, Array]], spec: Mapping[str, Spec], values: Mapping[str, Any]
) -> dict[str, Padded]:
    return {key: pad([seq[key] for seq in seqs], spec[key], values[key]) for key in values}


def read_noting_tag(rows: Rows, index: int) -> dict[str, Array]:
    """Read a sequence. Whatever that raises gets its tag, for `tag_being_read`."""
    try:
        return rows.read(index)
    except Exception as error:
        note_tag(error, rows.tags(np.array([index]))[0])
        raise


def read_by_gathering(rows: Rows, indices: Indices) -> list[dict[str, Array]]:
    """Do `Rows.read_many` through a `gather` of the source's own."""
    if any(spec.dtype.hasobject for spec in rows.spec.values()):
        return Rows.read_many(rows, indices)
    seqs: list[dict[str, Array]] = [{} for _ in range(len(indices))]
    for key, (values, lengths) in rows.gather(indices, dict.fromkeys(rows.spec, 0)).items():
        if rows.spec[key].has_time:
            count, longest, *frame_shape = values.shape
            frames, start = values.reshape(count * longest, *frame_shape), 0
            for seq, length in zip(seqs, lengths.tolist(), strict=True):
                seq[key] = frames[start : start + length]
                start += longest
        else:
            for at, seq in enumerate(seqs):
                seq[key] = values[at, ...]
    return seqs


def fill_padding(values: Array, lengths: Indices, value: Any) -> None:
    values[np.arange(values.shape[1]) >= lengths[:, None]] = value


def iterate(epoch: Rows | Stream) -> Generator[tuple[Seq, float | None], None, None]:
    if isinstance(epoch, Stream):
        yield from epoch.open()
        return
    count = len(epoch)
    for index, tag in enumerate(each_tag(epoch)):
        if (arrays := unless_excused(read_noting_tag, epoch, index)) is not None:
            yield Seq(tag, arrays), (index + 1) / count


def each_tag(rows: Rows) -> Iterator[str]:
    for start in range(0, len(rows), _TAGS_PER_STEP):
        yield from rows.tags(np.arange(start, min(start + _TAGS_PER_STEP, len(rows))))


def count_of(epoch: Rows | Stream) -> int | None:
    return epoch.count if isinstance(epoch, Stream) else len(epoch)


def measure(rows: Rows) -> dict[str, Indices]:
    """Read every sequence once, and return the lengths of all keys."""
    lengths = {key: np.ones(len(rows), np.int64) for key in rows.spec}
    timed = [key for key, spec in rows.spec.items() if spec.has_time]
    for index in range(len(rows) if timed else 0):
        seq = unless_excused(read_noting_tag, rows, index)
        for key in timed:
            lengths[key][index] = 0 if seq is None else len(seq[key])
    return lengths


def tags_fingerprint(rows: Rows) -> Fingerprint:
    count = len(rows)
    sample = np.linspace(0, count - 1, min(count, _TAGS_IN_FINGERPRINT)).astype(np.int64)
    return {"count": count, "tags": digest("\n".join(rows.tags(sample)))}


def digest(value: Array | str) -> str:
    data = value.encode() if isinstance(value, str) else np.ascontiguousarray(value).data
    return f"{zlib.crc32(data):08x}"
