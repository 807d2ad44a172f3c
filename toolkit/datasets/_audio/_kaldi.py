"""Kaldi's data folders, whose files' lines start with the id of an utterance or a recording.

`feats.scp` lists matrices in archives, as `PATH:OFFSET`.
"""

import os
import re
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from toolkit.datasets._audio._recordings import OVERSHOOT, Folder, Utterance, UtteranceList, seconds
from toolkit.datasets._base._errors import DataError, MissingFileError, blame, blaming, shown
from toolkit.datasets._base._spec import Array, Spec
from toolkit.datasets._bytes._content import read_numbered_lines
from toolkit.datasets._bytes._files import PinnedFile, is_file, pin_files
from toolkit.datasets._bytes._media import Span
from toolkit.datasets._bytes._paths import absolute
from toolkit.datasets._core._tags import sample_tags

# After the offset, there may be a range of rows, or of rows and columns: [0:99] or [0:99,0:12].
_RANGE = r"(?:(\d{1,9}):(\d{1,9})|:)"
_SOURCE = re.compile(rf"(.*?)(?::(\d{{1,18}}))?(?:\[{_RANGE}(?:,{_RANGE})?\])?")
_KIND = re.compile(rb"\0B(FM|DM|CM|CM2|CM3) ")
_PLAIN_HEADER = struct.Struct("<xixi")  # Rows and columns, each after a byte with its size.
_COMPRESSED_HEADER = struct.Struct("<ffii")  # The least value, the range, rows and columns.
_ITEMS = {b"FM": "<f4", b"DM": "<f8", b"CM": "u1", b"CM2": "<u2", b"CM3": "u1"}
_LONGEST_HEADER = 6 + _COMPRESSED_HEADER.size
# Kaldi lets a range of rows pass the matrix's end by this many, since segments are rounded.
_ROWS_PAST_END = 3


class KaldiTable:
    """One such file. `rows` maps each id to its line's number and the rest of that line."""

    def __init__(self, folder: str, name: str) -> None:
        path = os.path.join(folder, name)
        self.name, self.file, self.exists = name, shown(path), is_file(path)
        self.rows: dict[str, tuple[int, str]] = {}
        for number, line in read_numbered_lines(path) if self.exists else ():
            key, *rest = line.split(maxsplit=1)
            if key in self.rows:
                first = self.rows[key][0]
                problem = f"expected each id once, found {key!r:.100} in line {first} too."
                raise DataError(problem, file=self.file, line=number)
            self.rows[key] = number, "".join(rest)

    def get(self, key: str) -> str | None:
        return self.rows[key][1] if key in self.rows else None

    def duration(self, key: str) -> float | None:
        if key not in self.rows:
            return None
        try:
            return seconds(self.rows[key][1], "a duration")
        except DataError as error:
            blame(error, file=self.file, line=self.rows[key][0])
            raise

    def require_all_in(self, other: "KaldiTable") -> None:
        """Catch a file that was cut short, whose corpus would otherwise just be smaller."""
        if missing := [key for key in self.rows if key not in other.rows]:
            raise DataError(
                f"expected every id of {self.name} here, but {len(missing)} of {len(self.rows)} "
                f"are missing: {sample_tags(missing)}. Kaldi's utils/fix_data_dir.sh removes them.",
                file=other.file,
            )


def is_kaldi_folder(folder: str) -> bool:
    return any(is_file(os.path.join(folder, name)) for name in ("wav.scp", "feats.scp"))


def read_kaldi_folder(folder: str, *, stored_features: bool) -> UtteranceList:
    """List the matrices of `feats.scp` if `stored_features`, and otherwise the audio."""
    sources = KaldiTable(folder, "feats.scp" if stored_features else "wav.scp")
    if not sources.exists:
        problem = "there is no such file. To read the features in feats.scp, pass audio=None."
        raise MissingFileError(problem, file=sources.file)
    segments, texts, speakers = (
        KaldiTable(folder, name) for name in ("segments", "text", "utt2spk")
    )
    has_segments = segments.exists and not stored_features
    listing = segments if has_segments else sources
    texts.require_all_in(listing)
    speakers.require_all_in(listing)
    if texts.exists:
        listing.require_all_in(texts)
    for number, source in sources.rows.values():
        if not source:
            problem = "expected an id and a path, found one word."
            raise DataError(problem, file=sources.file, line=number)
    entries, ends = [], KaldiTable(folder, "reco2dur")
    durations = ends if has_segments else KaldiTable(folder, "utt2dur")
    for tag, (line, rest) in listing.rows.items():
        try:
            if has_segments:
                source, span = _segment(rest, sources, ends)
            else:
                duration = durations.duration(tag) or ends.duration(tag)
                source, span = rest, Span(0, duration, is_whole=True)
        except DataError as error:
            blame(error, file=listing.file, line=line, tag=tag)
            raise
        entries.append(Utterance(tag, line, source, span, texts.get(tag), speakers.get(tag)))
    root = absolute(folder)
    return UtteranceList(root.rstrip("/"), listing.file, entries, (os.getcwd(), root))


def _segment(line: str, sources: KaldiTable, durations: KaldiTable) -> tuple[str, Span]:
    match line.split():
        case [recording, first, last]:
            channels = None
        case [recording, first, last, channel] if channel.isdecimal() and len(channel) < 5:
            channels = (int(channel),)
        case _:
            raise DataError(
                f"expected an id, a recording, a start and an end; found {line!r:.100}."
            )
    if (source := sources.get(recording)) is None:
        raise DataError(f"expected the recording {recording!r:.100} in wav.scp, which lacks it.")
    start = seconds(first, "a start")
    to_the_end = re.fullmatch(r"-1(\.0*)?", last)
    end = durations.duration(recording) if to_the_end else seconds(last, "an end")
    if end is not None and end <= start:
        raise DataError(f"expected an end after the start at {start:g} s, found {end:g} s.")
    duration = None if end is None else round(end - start, 8)
    return source, Span(start, duration, channels, overshoot=OVERSHOOT)


class _MatrixHeader(NamedTuple):
    kind: bytes
    body: int  # Where the values start.
    rows: int
    columns: int
    least: float = 0
    range: float = 0


class Matrices:
    """Stored features, with the methods of `Recordings`. `frames` is `utt2num_frames`."""

    def __init__(
        self, entries: Sequence[Utterance], folder: Folder, frames: KaldiTable, dataset: str
    ) -> None:
        numbers: dict[str, int] = {}
        # For each: file, offset, first and last row, first and last column, frames. -1 is unknown.
        self._table = np.empty((len(entries), 7), np.int64)
        for row, entry in zip(self._table, entries, strict=True):
            match = _SOURCE.fullmatch(entry.source)
            if not match or entry.source.endswith("|"):
                problem = f"expected PATH:OFFSET, found {entry.source!r:.100}. No command is run."
                raise DataError(problem, line=entry.line, tag=entry.tag)
            path, offset, *ranges = match.groups()
            row[:2] = numbers.setdefault(path, len(numbers)), int(offset or 0)
            row[2:] = [*(int(each or -1) for each in ranges), _stated_frames(frames, entry.tag)]
        self._files = pin_files([folder.location(path) for path in numbers], dataset=dataset)
        with blaming(file=self.path(0), tag=entries[0].tag):
            self.spec = Spec(np.float32, (None, self._shape(0)[1]))

    def path(self, index: int) -> str:
        return self._files[int(self._table[index, 0])].name

    def read(self, index: int, tag: str, rng: np.random.Generator | None) -> Array:
        file = self._files[self._table[index, 0]]
        with file.opened() as descriptor:
            header = self._header(index, descriptor)
            rows, columns = self._ranges(index, header)
            matrix = _read_matrix(file, descriptor, header)[rows, columns]
        if (stated := self._table[index, -1]) not in (-1, len(matrix)):
            raise DataError(
                f"expected {stated} frames, as utt2num_frames says; found {len(matrix)}."
            )
        if not len(matrix):  # Kaldi gives such a matrix no columns either.
            return np.empty((0, self.spec.shape[1] or 0), np.float32)
        return np.array(matrix, np.float32, order="C")

    def count(self, index: int) -> int:
        stated = int(self._table[index, -1])
        return stated if stated >= 0 else self._shape(index)[0]

    def _shape(self, index: int) -> tuple[int, int]:
        with self._files[self._table[index, 0]].opened() as descriptor:
            rows, columns = self._ranges(index, self._header(index, descriptor))
        return rows.stop - rows.start, columns.stop - columns.start

    def _header(self, index: int, descriptor: int) -> _MatrixHeader:
        number, offset = self._table[index, :2].tolist()
        file = self._files[number]
        start = file.read(descriptor, offset, min(_LONGEST_HEADER, max(file.size - offset, 1)))
        start = start.ljust(_LONGEST_HEADER, b"\xff")
        if not (match := _KIND.match(start)):
            raise DataError(
                f"expected a binary Kaldi matrix at offset {offset}, found {start[:8]!r}. The "
                "archive is damaged or in text form, or feats.scp is out of date."
            )
        layout = _COMPRESSED_HEADER if match[1].startswith(b"C") else _PLAIN_HEADER
        *scale, rows, columns = layout.unpack_from(start, match.end())
        header = _MatrixHeader(match[1], offset + match.end() + layout.size, rows, columns, *scale)
        is_sane = min(rows, columns) >= 0 and bool(rows) == bool(columns)
        if not is_sane or header.body + _body_size(header) > file.size:
            raise DataError(
                f"the matrix at offset {offset} promises {rows} rows of {columns} values, which "
                f"the file's {file.size} bytes cannot hold. It is truncated or damaged."
            )
        return header

    def _ranges(self, index: int, header: _MatrixHeader) -> tuple[slice, slice]:
        top, bottom, left, right = self._table[index, 2:6].tolist()
        rows = _range(top, bottom, header.rows, _ROWS_PAST_END)
        return rows, _range(left, right, header.columns, 0)


def _stated_frames(frames: KaldiTable, tag: str) -> int:
    if (text := frames.get(tag)) is None:
        return -1
    if not text.isdecimal() or len(text) > 10:
        problem = f"expected a number of frames, found {text!r:.100}."
        raise DataError(problem, file=frames.file, line=frames.rows[tag][0])
    return int(text)


def _range(first: int, last: int, size: int, leeway: int) -> slice:
    if first < 0:
        return slice(0, size)
    if not first <= last < size + leeway or first >= size:
        raise DataError(f"expected a range within 0:{size - 1} in feats.scp, found {first}:{last}.")
    return slice(first, min(last + 1, size))


def _body_size(header: _MatrixHeader) -> int:
    quartiles = 8 * header.columns * (header.kind == b"CM")
    return quartiles + header.rows * header.columns * np.dtype(_ITEMS[header.kind]).itemsize


def _read_matrix(file: PinnedFile, descriptor: int, header: _MatrixHeader) -> Array:
    body = file.read(descriptor, header.body, _body_size(header))
    if header.kind != b"CM":
        values = np.frombuffer(body, _ITEMS[header.kind]).reshape(header.rows, header.columns)
        return values if values.dtype.kind == "f" else _spread(values, header)
    # Each column has its least value, two quartiles and greatest value. A byte is a point on the
    # line through those, on which they lie at 0, 64, 192 and 255. The bytes go column by column.
    points = _spread(np.frombuffer(body, "<u2", 4 * header.columns), header).reshape(-1, 4)
    codes = np.frombuffer(body, np.uint8, offset=8 * header.columns)
    shares = np.array([np.interp(np.arange(256), [0, 64, 192, 255], one) for one in np.eye(4)])
    tables = np.einsum("cp,pb->cb", points, shares).astype(np.float32)
    return np.take_along_axis(tables, codes.reshape(header.columns, header.rows), axis=1).T


def _spread(codes: Array, header: _MatrixHeader) -> Array:
    return np.asarray(header.least + header.range / np.iinfo(codes.dtype).max * codes)
