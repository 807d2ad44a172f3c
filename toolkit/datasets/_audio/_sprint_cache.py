"""Features and alignments from the cache archives of the speech recognizer RASR (Sprint).

An alignment has an allophone state for each frame, which is tied to a label.
"""

import functools
import struct
import zlib
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from typing import Any, Unpack

import numpy as np

from toolkit._errors import ToolkitTypeError, ToolkitValueError
from toolkit.datasets._base._errors import DataError, blaming, shown
from toolkit.datasets._base._options import with_plain_paths
from toolkit.datasets._base._run_seed import run_version
from toolkit.datasets._base._spec import Array, Indices, Spec
from toolkit.datasets._bytes._content import read_lines, read_numbered_lines, require_no_bomb
from toolkit.datasets._bytes._files import PinnedFile, fetch_ahead, pin_files
from toolkit.datasets._bytes._paths import FilePath, beside, has_suffix
from toolkit.datasets._core._rows import Location, Rows
from toolkit.datasets._core._tags import TagIndex, decode_tags, encode_tags
from toolkit.datasets._dataset import Dataset, DatasetOptions
from toolkit.datasets._text._drawing import count_each
from toolkit.datasets._text._vocabulary import read_symbol_list
from toolkit.registry._api import check_arguments

_START = b"\x0e\0\0\0flow-alignment"
_HEADER = struct.Struct(f"<{len(_START)}s4x8sI")  # The type, the encoding, the number of frames.
_WEIGHTED = 1 << 31  # In the place of that number, together with a version.
_FULL_WEIGHTS = {1: b"\xff\xff", 2: struct.pack("<f", 1)}
# A state's id is its allophone's line, with the number of the state above these bits.
_ALLOPHONE_BITS = 26
_MOST_STATES = 1 << (32 - _ALLOPHONE_BITS)
_NO_LABEL = -1


class Labeling:
    """The label of each allophone state. The arguments are the keys of `allophone_labeling`."""

    def __init__(
        self,
        *,
        silence_phone: str,
        allophone_file: FilePath,
        phoneme_file: FilePath | None = None,
        state_tying_file: FilePath | None = None,
        verbose_out: Any = None,
    ) -> None:
        lines = read_numbered_lines(allophone_file)
        self._allophones = [line for _, line in lines if not line.startswith("#")]
        if (silence := f"{silence_phone}{{#+#}}@i@f") not in self._allophones:
            problem = f"expected the allophone {silence!r}, found none. Check silence_phone."
            raise DataError(problem, file=allophone_file)
        names = None
        if state_tying_file:
            self._file = shown(state_tying_file)
            self._labels, count = self._tied(state_tying_file)
        elif phoneme_file:
            self._file = shown(phoneme_file)
            names, ids = read_symbol_list(phoneme_file, characters=False)
            phones = [ids.get(each.partition("{")[0], _NO_LABEL) for each in self._allophones]
            self._labels, count = np.broadcast_to(phones, (6, len(phones))), len(names)
        else:
            raise ToolkitTypeError("allophone_labeling needs a state_tying_file or a phoneme_file.")
        dtype = np.int8 if count < 1 << 7 else np.int16 if count < 1 << 15 else np.int32
        self.spec = Spec(dtype, (None,), count, names)

    def parse(self, content: bytes) -> Array:
        states, allophones = np.divmod(_read_states(content), 1 << _ALLOPHONE_BITS)
        if (highest := allophones.max(initial=0)) >= len(self._allophones):
            raise DataError(
                f"it has the allophone number {highest}, but allophone_file lists only "
                f"{len(self._allophones)}. Use the file that the alignment was made with."
            )
        most = len(self._labels) - 1
        labels = np.where(states > most, _NO_LABEL, self._labels[states.clip(max=most), allophones])
        if len(untied := np.flatnonzero(labels == _NO_LABEL)):
            state = f"{self._allophones[allophones[untied[0]]]}.{states[untied[0]]}"
            raise DataError(
                f"frame {untied[0]} is {state!r}, for which {self._file!r} has no label."
            )
        return labels.astype(self.spec.dtype)

    def _tied(self, path: FilePath) -> tuple[Indices, int]:
        numbers = {name: number for number, name in enumerate(self._allophones)}
        tying = {}
        for line, text in read_numbered_lines(path):
            name, *rest = text.split()
            allophone, _, state = name.rpartition(".")
            label = rest[0] if len(rest) == 1 else ""
            are_numbers = all(each.isdecimal() and len(each) < 10 for each in (state, label))
            if not are_numbers or int(state) >= _MOST_STATES:
                problem = f"expected 'ALLOPHONE.STATE LABEL', found {text!r:.100}."
                raise DataError(problem, file=self._file, line=line)
            tying[int(state), allophone] = int(label)
        if not tying:
            raise DataError("expected a state in each line, found an empty file.", file=self._file)
        labels = np.full((max(tying)[0] + 1, len(self._allophones)), _NO_LABEL)
        for (number, allophone), tied in tying.items():
            if allophone in numbers:
                labels[number, numbers[allophone]] = tied
        return labels, max(tying.values()) + 1


def _read_states(content: bytes) -> Indices:
    if not content:
        return np.empty(0, np.int64)
    if not content.startswith(_START):
        raise DataError(f"expected an alignment, found an entry {content[4:18]!r}.")
    try:
        _, encoding, size = _HEADER.unpack_from(content)
        if encoding not in (b"ALIGNRLE", b"AALPHRLE"):
            raise DataError(f"expected the encoding ALIGNRLE or AALPHRLE, found {encoding!r}.")
        if size < _WEIGHTED:
            return np.array(_plain(content, size), np.int64)
        return np.array(_weighted(content, _FULL_WEIGHTS[size - _WEIGHTED]), np.int64)
    except (struct.error, KeyError, StopIteration):
        raise DataError("its alignment is truncated or damaged.") from None


def _plain(content: bytes, size: int) -> list[int]:
    """A signed byte n is followed by n states, by one that lasts -n frames, or if 0 by a time."""
    states: list[int] = []
    at = _HEADER.size
    while len(states) < size:
        (run,) = struct.unpack_from("b", content, at)
        numbers = struct.unpack_from(f"<{max(run, 1)}I", content, at + 1)
        at += 1 + 4 * len(numbers)
        if run:
            states += numbers * max(-run, 1)
        elif numbers[0] != len(states):
            raise _not_one_per_frame(len(states))
    if len(states) > size:
        raise DataError(f"its alignment promises {size} frames, but has {len(states)}.")
    return states


def _weighted(content: bytes, full_weight: bytes) -> list[int]:
    """Each frame has twice its number of states, plus 1 if a time follows; then weighted states."""
    rest = iter(content[_HEADER.size :])
    states: list[int] = []
    for frame in range(_packed(rest)):
        count, has_time = divmod(_packed(rest), 2)
        if count != 1 or (has_time and _packed(rest) != frame):
            raise _not_one_per_frame(frame)
        states.append(_packed(rest))
        if bytes([next(rest) for _ in full_weight]) != full_weight:
            raise _not_one_per_frame(frame)
    return states


def _packed(rest: Iterator[int]) -> int:
    """Read seven bits from each byte, lowest first, until a byte lacks its top bit."""
    number = 0
    for shift in range(0, 35, 7):
        number |= ((byte := next(rest)) & 0x7F) << shift
        if byte < 0x80:
            return number
    raise DataError("its alignment is damaged: a number has more than 32 bits.")


def _not_one_per_frame(frame: int) -> DataError:
    return DataError(
        f"expected one state of weight 1 in each frame, but frame {frame} has none, several or a "
        "lower weight. Soft alignments cannot be read as labels."
    )


_Entry = tuple[str, int, int]  # A tag, its offset, and the size of its uncompressed content.

_MAGIC = b"SP_ARC1\0"
_FIRST_ENTRY = len(_MAGIC) + 1  # After a byte that says whether there is a table.
_U32 = struct.Struct("<I")
_U64 = struct.Struct("<Q")
_TABLE_ROW = struct.Struct("<QII")  # Offset, size, compressed size.
_ENTRY_HEADER = struct.Struct("<II4x")  # Size, compressed size.
_ENTRY_MARK = struct.Struct("<II")  # A fixed number, and the size of the name that follows.
_ENTRY_START = 0xAA55AA55
_FEATURES = b"\x0a\0\0\0vector-f32"
_FIRST_FRAME = len(_FEATURES) + _U32.size
_ZLIB_OR_GZIP = zlib.MAX_WBITS | 32


class SprintCacheDataset(Dataset):
    """Caches of RASR (Sprint): features as float32 `(frames, dim)`, alignments as labels.

    The key "data" gives the tags and their order; other keys are joined to it by tag. Orders
    sort by the size of its entries.

    A `.bundle`'s lines are relative to itself, and entries may be compressed. An alignment gives
    each frame its tied state or its phoneme. A frame with no state, several, or a weight below 1 is
    an error.

    Args:
        data: For each key, `{"filename": PATH}`: an archive, or a `.bundle` that lists archives.
            An alignment also needs `allophone_labeling`, a dict of `silence_phone`,
            `allophone_file`, and `state_tying_file` or `phoneme_file`.
    """

    files: Mapping[str, FilePath]

    @classmethod
    def _options_for_files(cls, paths: list[str]) -> dict[str, Any] | None:
        return {"data": {"data": {"filename": paths[0]}}} if len(paths) == 1 else None

    def __init__(
        self, data: Mapping[str, Mapping[str, Any]], **options: Unpack[DatasetOptions]
    ) -> None:
        super().__init__(**options)
        if not isinstance(data, Mapping) or "data" not in data:
            raise ToolkitValueError(
                f"Dataset {self.name!r}: data needs the key 'data', as in "
                f"{{'data': {{'filename': 'features.cache'}}}}; found {data!r}."
            )
        data = with_plain_paths(data)
        caches = {key: self._open(key, entry) for key, entry in data.items()}
        self.files = {key: entry["filename"] for key, entry in data.items()}
        self._corpus = _CacheRows(caches)

    def _open(self, key: str, entry: Mapping[str, Any]) -> "_Cache":
        who = f"Dataset {self.name!r}, key {key!r}"
        known = {"filename", "data_type", "allophone_labeling"}
        if not isinstance(entry, Mapping) or "filename" not in entry or entry.keys() - known:
            raise ToolkitValueError(f"{who}: expected {{'filename': PATH}}, found {entry!r}.")
        options = entry.get("allophone_labeling")
        is_alignment = key == "classes" or (options and key != "data")
        kind = entry.get("data_type") or ("align" if is_alignment else "feat")
        if (kind, bool(options)) not in (("feat", False), ("align", True)):
            raise ToolkitValueError(
                f"{who}: expected data_type='align' with allophone_labeling, or data_type='feat' "
                f"without it; found {kind!r} {'with' if options else 'without'} it."
            )
        labeling = None
        if options:
            check_arguments(Labeling, (), options, label="allophone_labeling")
            with blaming(dataset=self.name, key=key):
                labeling = Labeling(**options)
        return _Cache(entry["filename"], labeling, dataset=self.name, key=key)


class _Cache:
    """The entries of one key, in one archive or a bundle of them."""

    def __init__(
        self, path: FilePath, labeling: Labeling | None, *, dataset: str, key: str
    ) -> None:
        self.place: dict[str, Any] = {"dataset": dataset, "key": key, "file": shown(path)}
        paths = [path]
        if has_suffix(path, ".bundle"):
            names = dict.fromkeys(read_lines(path, dataset=dataset))
            paths = [beside(path, name) for name in names]
        self._files = pin_files(paths, dataset=dataset)
        fetch_ahead(self._files)
        tags, table = [encode_tags([])], [np.empty((0, 3), np.int64)]
        for number, file in enumerate(self._files):
            entries = _read_entries(file)
            tags.append(encode_tags(tag for tag, _, _ in entries))
            rows = [(number, offset, size) for _, offset, size in entries]
            table.append(np.array(rows, np.int64).reshape(-1, 3))
        self.tags: Array = np.concatenate(tags)
        self._table = np.concatenate(table)
        # A tag that was written again keeps its first place and gets its last entry.
        last = TagIndex(self.tags).find(self.tags)
        if run_version() >= 3:
            self._require_equal_copies(last)
        self.keep(last[np.sort(np.unique(last, return_index=True)[1])])
        self._labeling = labeling
        self._dim = 0 if labeling else self._find_dim()
        self.spec = labeling.spec if labeling else Spec(np.float32, (None, self._dim))

    @property
    def sizes(self) -> Indices:
        return self._table[:, 2]

    def keep(self, indices: Indices) -> None:
        self.tags, self._table = self.tags[indices], self._table[indices]

    def read(self, index: int) -> Array:
        with self._blaming(index):
            if self._labeling:
                return self._labeling.parse(self._content(index))
            return _parse_features(self._content(index), self._dim)

    @functools.cached_property
    def lengths(self) -> Indices:
        if not self._labeling:
            frame = _frame(self._dim).itemsize
            return np.asarray((self.sizes - _FIRST_FRAME).clip(min=0) // frame)
        return count_each(len(self.tags), lambda index: len(self.read(index)))

    def file_of(self, index: int) -> str:
        return self._files[int(self._table[index, 0])].name

    def _require_equal_copies(self, last: Indices) -> None:
        """Nothing says which of two archives has the newer entry."""
        for index in np.flatnonzero(self._table[:, 0] != self._table[last, 0]).tolist():
            with self._blaming(index):
                if self._content(index) != self._content(last[index]):
                    raise DataError(
                        f"{self.file_of(last[index])!r} has other data under the same tag. Remove "
                        "one of the two from the bundle, or give each a dataset of its own."
                    )

    def _find_dim(self) -> int:
        for index in range(len(self.tags)):
            with self._blaming(index):
                if (dim := _feature_dim(self._content(index))) is not None:
                    return dim
        raise DataError("expected features, found no entry with any frames.", **self.place)

    def _content(self, index: int) -> bytes:
        number, offset, size = self._table[index].tolist()
        return _read_content(self._files[number], offset, size)

    def _blaming(self, index: int) -> AbstractContextManager[None]:
        return blaming(**{**self.place, "file": self.file_of(index)}, tag=self.tags[index].decode())


class _CacheRows(Rows):
    def __init__(self, caches: Mapping[str, _Cache]) -> None:
        self.spec = {key: cache.spec for key, cache in caches.items()}
        self._caches = caches
        self._main = caches["data"]
        for cache in caches.values():
            if cache is not self._main:
                _places(self._main, of=cache)
                cache.keep(_places(cache, of=self._main))

    def __len__(self) -> int:
        return len(self._main.tags)

    def read(self, index: int) -> dict[str, Array]:
        return {key: cache.read(index) for key, cache in self._caches.items()}

    def tags(self, indices: Indices) -> list[str]:
        return decode_tags(self._main.tags[indices])

    def tag_array(self) -> Array:
        return self._main.tags

    def lengths(self, key: str) -> Indices:
        return self._caches[key].lengths

    def locate(self, index: int) -> list[Location]:
        return [Location(cache.file_of(index)) for cache in self._caches.values()]

    def sort_lengths(self) -> Indices:
        return self._main.sizes


def _places(cache: _Cache, *, of: _Cache) -> Indices:
    """Return where `cache` has each tag of the other one."""
    other = repr(of.place["file"])
    return TagIndex(cache.tags).require(of.tags, of=other, within="this cache", **cache.place)


def _read_entries(file: PinnedFile) -> list[_Entry]:
    if (start := file.head(_FIRST_ENTRY))[:-1] != _MAGIC:
        raise file.error(f"expected a Sprint cache, which starts with {_MAGIC!r}; found {start!r}.")
    with file.opened() as descriptor:
        try:
            entries = list(_table(file, descriptor) if start[-1] else _scan(file, descriptor))
        except (struct.error, ValueError):
            problem = "its table cannot be read. The file is truncated or damaged."
            raise file.error(problem) from None
    return [(tag, at, size) for tag, at, size in entries if tag and not tag.endswith(".attribs")]


def _table(file: PinnedFile, descriptor: int) -> Iterator[_Entry]:
    (start,) = _U64.unpack(file.read(descriptor, file.size - _U64.size, _U64.size))
    if not _FIRST_ENTRY <= start < file.size:
        raise ValueError(start)
    table = file.read(descriptor, start, file.size - start)
    at = _U32.size
    for _ in range(_U32.unpack_from(table)[0]):
        name_end = at + _U32.size + _U32.unpack_from(table, at)[0]
        offset, size, _ = _TABLE_ROW.unpack_from(table, name_end)
        if offset >= start:
            raise ValueError(offset)
        yield table[at + _U32.size : name_end].decode(), offset, size
        at = name_end + _TABLE_ROW.size


def _scan(file: PinnedFile, descriptor: int) -> Iterator[_Entry]:
    """Walk from entry to entry, in an archive whose writer left no table."""
    at = _FIRST_ENTRY
    while at < file.size:
        mark, name_size = _ENTRY_MARK.unpack(file.read(descriptor, at, _ENTRY_MARK.size))
        if mark != _ENTRY_START:
            raise ValueError(mark)
        name = file.read(descriptor, at + _ENTRY_MARK.size, name_size).decode()
        at += _ENTRY_MARK.size + name_size
        size, compressed = _ENTRY_HEADER.unpack(file.read(descriptor, at, _ENTRY_HEADER.size))
        yield name, at, size
        at += _ENTRY_HEADER.size + (compressed or size) + _U32.size


def _read_content(file: PinnedFile, offset: int, listed_size: int) -> bytes:
    with file.opened() as descriptor:
        size, compressed = _ENTRY_HEADER.unpack(file.read(descriptor, offset, _ENTRY_HEADER.size))
        content = file.read(descriptor, offset + _ENTRY_HEADER.size, compressed or size)
    require_no_bomb(listed_size, len(content))
    try:
        if compressed:  # With a limit, since damaged data can unpack to any size.
            unpacker = zlib.decompressobj(_ZLIB_OR_GZIP)
            content = unpacker.decompress(content, listed_size + 1)
            if not unpacker.eof:
                raise zlib.error("it does not end where it should")
    except zlib.error as error:
        raise DataError(f"its compressed data is damaged ({error}).") from None
    if len(content) != listed_size:
        raise DataError(
            f"the table promises {listed_size} bytes, but the entry has {len(content)}."
        )
    return content


def _feature_dim(content: bytes) -> int | None:
    if content and not content.startswith(_FEATURES):
        raise DataError(f"expected features (vector-f32), found an entry {content[4:18]!r}.")
    first = content[_FIRST_FRAME : _FIRST_FRAME + _U32.size]
    dim = int.from_bytes(first, "little")
    if dim * 4 > len(content):
        raise DataError(f"a frame promises {dim} features, but the entry has {len(content)} bytes.")
    return dim if first else None


def _parse_features(content: bytes, dim: int) -> Array:
    if (found := _feature_dim(content)) not in (None, dim):
        raise DataError(f"expected {dim} features per frame, as in the first entry; found {found}.")
    count = int.from_bytes(content[len(_FEATURES) : _FIRST_FRAME], "little")
    body, frame = content[_FIRST_FRAME:], _frame(dim)
    if len(body) != count * frame.itemsize or (np.frombuffer(body, frame)["dim"] != dim).any():
        raise DataError(
            f"expected {count} frames of {dim} features, which take {count * frame.itemsize} "
            f"bytes; found {len(body)} bytes, or frames of another size."
        )
    return np.frombuffer(body, frame)["values"].astype(np.float32, order="C")


def _frame(dim: int) -> np.dtype[np.void]:
    return np.dtype([("dim", "<u4"), ("values", "<f4", (dim,)), ("times", "<f8", (2,))])
