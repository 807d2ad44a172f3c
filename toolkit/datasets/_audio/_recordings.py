"""The key "data" of a speech corpus: where each utterance's audio lies, and its features."""

import bisect
import contextlib
import functools
import io
import math
import operator
import os
import re
import struct
import subprocess
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple, cast

import numpy as np

from toolkit.datasets._audio._features import AudioFeatures
from toolkit.datasets._base._errors import DataError, MissingFileError, blaming, is_url, shown
from toolkit.datasets._base._spec import Array
from toolkit.datasets._bytes._content import decode, read_text, require_no_bomb
from toolkit.datasets._bytes._files import PinnedFile, is_file, open_file
from toolkit.datasets._bytes._media import Channels, Span, decode_audio, read_header, to_samples
from toolkit.datasets._bytes._paths import FilePath, absolute
from toolkit.datasets._core._tags import Strings

# Kaldi and Lhotse let a segment end this many seconds after its recording.
OVERSHOOT = 0.5
_MOST_SECONDS = 1e7
_FILES_TRIED_FOR_RATE = 8
_IN_ARCHIVE = re.compile(r"(.+):(\d{1,18})")
_RANGES = re.compile(r"\[[\d:,]*\]$")

# A zip member's local header ends with the sizes of the two fields between it and the data.
_LOCAL_HEADER = struct.Struct("<26xHH")
_ENTRY_FIELDS = ("header_offset", "compress_type", "compress_size", "file_size", "CRC")
_DAMAGED = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError)


class Utterance(NamedTuple):
    """One entry of a corpus, and the line that lists it. What is not listed is None or 0.

    Attributes:
        source: Its audio's name in a `Folder`, an `Archive` or `AudioSources`.
        partial_text: The text is of more audio than the span.
        more: Where its further channels lie: each source, and the channels to take from it.
    """

    tag: str
    line: int
    source: str
    span: Span
    text: str | None
    speaker: str | None = None
    rate: int = 0
    partial_text: bool = False
    more: tuple[tuple[str, Channels], ...] = ()


class UtteranceList(NamedTuple):
    """The utterances of one file.

    Attributes:
        name: The manifest or the Kaldi folder, as an absolute path.
        folders: Where relative sources start, by the format's custom and otherwise.
    """

    name: str
    file: str
    entries: list[Utterance]
    folders: tuple[str, str]


def seconds(value: object, name: str) -> float:
    """Return a time that an index gives as a number, or as the text of one."""
    try:
        number = float(value) if type(value) in (int, float, str) else math.nan  # type: ignore[arg-type]
    except (ValueError, OverflowError):
        number = math.nan
    if not 0 <= number < _MOST_SECONDS:
        raise DataError(f"expected {name} in seconds, such as 1.25; found {value!r:.100}.")
    return number


def is_command(source: str) -> bool:
    return source.endswith("|")


class Folder:
    """Loose files, by their relative names."""

    def __init__(self, root: FilePath) -> None:
        self._root = absolute(root)

    def path(self, name: str) -> str:
        return shown(self.location(name))

    def location(self, name: str) -> str:
        return name if is_url(name) else os.path.join(self._root, name)

    def read_text(self, name: str) -> str:
        return read_text(self.location(name))

    def open(self, name: str, *, whole: bool) -> contextlib.AbstractContextManager[BinaryIO]:
        """Unless `whole`, only its header is going to be read."""
        return open_file(self.location(name))


class AudioSources(Folder):
    """What a list may name: a path or URL, `PATH:OFFSET` in a Kaldi archive, or a command.

    Relative paths start where the first of them leads to a file. Commands run in the folder that
    was current when the list was read.
    """

    def __init__(self, listed: UtteranceList) -> None:
        paths = (_split(_RANGES.sub("", entry.source))[0] for entry in listed.entries)
        relative = (one for one in paths if not (is_command(one) or is_url(one) or one[:1] == "/"))
        first = next(relative, "")
        found = (folder for folder in listed.folders if is_file(os.path.join(folder, first)))
        super().__init__(next(found, listed.folders[0]) if first else listed.folders[0])
        self._working_folder = os.getcwd()

    def path(self, name: str) -> str:
        return name if is_command(name) else super().path(name)

    @contextlib.contextmanager
    def open(self, name: str, *, whole: bool) -> Iterator[BinaryIO]:
        if is_command(name):
            yield io.BytesIO(self._run(name.removesuffix("|")))
            return
        path, offset = _split(name)
        with open_file(self.location(path)) as file:
            # Also at offset 0: soundfile would take a name that ends in ".raw" for a format.
            size = os.fstat(file.fileno()).st_size - offset
            yield cast(BinaryIO, _FilePart(file.fileno(), offset, max(size, 0)))

    def _run(self, command: str) -> bytes:
        shell, folder = ["bash", "-o", "pipefail", "-c", command], self._working_folder
        done = subprocess.run(shell, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True)
        if done.returncode:
            said = done.stderr.decode(errors="replace").strip()[-1000:]
            raise DataError(f"the command ended with the status {done.returncode}: {said!r}")
        return done.stdout


def _split(source: str) -> tuple[str, int]:
    match = _IN_ARCHIVE.fullmatch(source)
    return (match[1], int(match[2])) if match else (source, 0)


class Archive:
    """A zip file, with the methods of a `Folder`.

    It keeps its table in arrays, sorted by name. A `ZipFile` could be neither pickled nor forked.
    """

    def __init__(self, path: FilePath, *, dataset: str) -> None:
        self._file = PinnedFile(path, dataset=dataset)
        local_path = self._file.path
        try:
            with zipfile.ZipFile(local_path) as archive:
                members = {member.filename: member for member in archive.infolist()}
        except _DAMAGED as error:
            problem = f"expected a zip archive, found a foreign or truncated file ({error})."
            raise self._file.error(problem) from None
        names, fields = sorted(members), operator.attrgetter(*_ENTRY_FIELDS)
        self._names = Strings(names)
        self._entries = np.array([fields(members[name]) for name in names], np.int64)

    def names(self) -> list[str]:
        return self._names.take(np.arange(len(self._names)))

    def path(self, name: str) -> str:
        return f"{self._file.name}/{name}"

    def read_text(self, name: str) -> str:
        with self.open(name, whole=True) as member:
            return decode(member.read(), file=self.path(name))

    @contextlib.contextmanager
    def open(self, name: str, *, whole: bool) -> Iterator[BinaryIO]:
        number, file = bisect.bisect_left(self._names, name), self.path(name)
        if number == len(self._names) or self._names[number] != name:
            raise MissingFileError("the archive has no such file.", file=file)
        member = zipfile.ZipInfo(name)
        for field, value in zip(_ENTRY_FIELDS, self._entries[number].tolist(), strict=True):
            setattr(member, field, value)
        require_no_bomb(member.file_size, member.compress_size, file=file)
        with self._file.opened() as descriptor:
            header = self._file.read(descriptor, member.header_offset, _LOCAL_HEADER.size)
            start = member.header_offset + len(header) + sum(_LOCAL_HEADER.unpack(header))
            if member.compress_type == zipfile.ZIP_STORED and not whole:
                yield cast(BinaryIO, _FilePart(descriptor, start, member.compress_size))
                return
            stored = io.BytesIO(self._file.read(descriptor, start, member.compress_size))
        try:
            content = zipfile.ZipExtFile(stored, "r", member).read(member.file_size + 1)
        except _DAMAGED as error:
            raise DataError(f"it is damaged or encrypted ({error}).", file=file) from None
        yield io.BytesIO(content)


class _FilePart(io.RawIOBase):
    """A part of a file, as a file."""

    def __init__(self, descriptor: int, start: int, size: int) -> None:
        self._descriptor, self._start, self._size = descriptor, start, size
        self._position = 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._size)[whence], 0)
        return self._position

    def readall(self) -> bytes:
        return self.read(max(self._size - self._position, 0)) or b""

    def readinto(self, buffer: Any) -> int:
        size = max(min(len(buffer), self._size - self._position), 0)
        content = os.pread(self._descriptor, size, self._start + self._position)
        buffer[: len(content)] = content
        self._position += len(content)
        return len(content)


class Recordings:
    """The features of whole audio files."""

    def __init__(
        self, store: Folder | Archive, entries: Sequence[Utterance], features: AudioFeatures
    ) -> None:
        self.spec = features.spec
        self._store, self._features = store, features
        self._names = Strings(entry.source for entry in entries)

    def path(self, index: int) -> str:
        return self._store.path(self._names[index])

    def read(self, index: int, tag: str, rng: np.random.Generator | None) -> Array:
        return self._features._extract(*self._decode(index), tag, rng)

    def count(self, index: int) -> int:
        """Return their length, before any function of the user's, without decoding."""
        return self._features._count_frames(*self._header(index))

    def _decode(self, index: int) -> tuple[Array, int]:
        return self._samples(self._names[index], Span())

    def _samples(self, name: str, span: Span) -> tuple[Array, int]:
        with self._store.open(name, whole=True) as file:
            return decode_audio(file, span, self._features._precision)

    def _header(self, index: int) -> tuple[int, int]:
        with self._store.open(self._names[index], whole=False) as file:
            return read_header(file)[:2]


class Segments(Recordings):
    """The features of parts of audio files. Lengths come from their durations."""

    def __init__(
        self, store: Folder, entries: Sequence[Utterance], features: AudioFeatures
    ) -> None:
        super().__init__(store, entries, features)
        self._more = {number: entry.more for number, entry in enumerate(entries) if entry.more}
        # As arrays, since Python objects would be copied into every forked worker.
        self._times = np.array([entry.span[:2] for entry in entries], np.float64)
        kinds: dict[tuple[Channels, bool, float, int], int] = {}
        numbers = [kinds.setdefault((*one.span[2:], one.rate), len(kinds)) for one in entries]
        self._kinds, self._kind_of = list(kinds), np.array(numbers, np.int32)

    def settle_duration(self, index: int) -> int:
        """Take a duration that the index lacks from the header, and return it in hundredths."""
        samples, rate = self._header(index)
        self._times[index, 1] = max(samples - to_samples(self._times[index, 0], rate), 0) / rate
        return int(self._times[index, 1] * 100)

    def count(self, index: int) -> int:
        rate = self._rate(index)
        return self._features._count_frames(to_samples(self._times[index, 1], rate), rate)

    def _decode(self, index: int) -> tuple[Array, int]:
        (start, duration), kind = self._times[index].tolist(), self._kinds[self._kind_of[index]]
        span, stated = Span(start, duration, *kind[:-1]), kind[-1]
        audio, rate = self._samples(self._names[index], span)
        for name, channels in self._more.get(index, ()):
            with blaming(file=self._store.path(name)):
                other, own_rate = self._samples(name, span._replace(channels=channels))
                if own_rate != rate:
                    raise DataError(f"expected {rate} Hz in each channel, found {own_rate} Hz.")
            audio = np.column_stack([audio, other])
        if stated not in (0, rate):
            problem = f"expected audio at {stated} Hz, as the manifest says; found {rate} Hz."
            raise DataError(problem)
        audio, rate = self._features._at_sample_rate(audio, rate)
        if rate != self._rate(index):
            raise DataError(
                f"expected audio at {self._rate(index)} Hz, as in the first file; found {rate} Hz. "
                "Set the audio options sample_rate and resample=True."
            )
        # Rounding at two rates can differ by a sample or so from the length that was promised.
        count = to_samples(self._times[index, 1], rate)
        if len(audio) < count:
            audio = np.pad(audio, [(0, count - len(audio)), (0, 0)][: audio.ndim])
        return audio[:count], rate

    def _rate(self, index: int) -> int:
        stated = self._kinds[self._kind_of[index]][-1]
        return self._features.sample_rate or stated or self._first_rate

    @functools.cached_property
    def _first_rate(self) -> int:
        """A file that cannot be read is passed over, so that it fails only its own sequences."""
        for index in range(min(len(self._times), _FILES_TRIED_FOR_RATE)):
            try:
                with blaming(file=self.path(index)):
                    return self._header(index)[1]
            except DataError as error:
                failure = error
        raise failure
