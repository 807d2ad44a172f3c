"""The lines of text files and Bliss XML corpora, indexed by offsets.

Lines and words are found in blocks of UTF-8, with a few NumPy calls for each block.
"""

import array
import bisect
import codecs
import functools
import itertools
import os
import re
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from typing import IO, Any, BinaryIO
from xml.etree import ElementTree

import numpy as np

from toolkit._errors import add_note
from toolkit.datasets._base._errors import DataError, blaming
from toolkit.datasets._base._spec import Array, Indices
from toolkit.datasets._bytes._content import (
    BLOCK_BYTES,
    decode,
    is_compressed,
    line_blocks,
    open_unzipped,
)
from toolkit.datasets._bytes._files import PinnedFile, fetch_ahead, pin_files, read_scattered
from toolkit.datasets._bytes._paths import FilePath

_BLISS_START = re.compile(rb"(\xef\xbb\xbf)?\s*(<[?!][^>]*>\s*)*<corpus[\s>/]")
_HEAD_BYTES = 4096
_SEGMENTS_PER_BLOCK = 10_000
_IN_MEMORY_BYTES = 1 << 20

_LF, _CR, _SPACE = b"\n\r "
_IS_ASCII_SPACE = np.array([byte < 128 and chr(byte).isspace() for byte in range(256)])
# What else `str.split` splits at. U+3000 is the last of them.
_WIDE_SPACES = [chr(code).encode() for code in range(128, 0x3001) if chr(code).isspace()]
_MAY_START_SPACE = _IS_ASCII_SPACE | np.isin(np.arange(256), [each[0] for each in _WIDE_SPACES])
_MAY_END_SPACE = _IS_ASCII_SPACE | np.isin(np.arange(256), [each[-1] for each in _WIDE_SPACES])


class _Spool:
    """Bytes that are written once, then read anywhere, also after a fork.

    A small amount stays in memory and costs no descriptor. More goes to a file without a name,
    which nothing has to clean up, however the process ends.
    """

    def __init__(self) -> None:
        self.size = 0
        self._memory = bytearray()
        self._file: IO[bytes] | None = None

    def append(self, block: bytes) -> None:
        self.size += len(block)
        self._memory += block
        if self.size <= _IN_MEMORY_BYTES:
            return
        try:
            if self._file is None:
                # Unbuffered, or closing it on a full disk would fail a second time.
                self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
                weakref.finalize(self, self._file.close)
            while self._memory:
                del self._memory[: self._file.write(self._memory)]
        except OSError as error:
            add_note(
                error,
                f"While unpacking a corpus into {tempfile.tempdir or 'a temporary file'}. "
                "Set TMPDIR to a folder with room for it, or unpack the corpus yourself.",
            )
            raise

    def read(self, starts: list[int], sizes: list[int]) -> list[bytes]:
        spans = zip(starts, sizes, strict=True)
        if self._file is None:
            return [bytes(self._memory[start : start + size]) for start, size in spans]
        descriptor = self._file.fileno()
        return [os.pread(descriptor, size, start) for start, size in spans]


class _TextFile:
    """Plain text is read in place, and any other from the spool, where it starts at `origin`."""

    def __init__(self, pinned: PinnedFile, xml: bool, spooled: int) -> None:
        self.pinned = pinned
        with open_unzipped(pinned) as source:
            self.is_bliss = xml and _BLISS_START.match(source.read(_HEAD_BYTES)) is not None
        self.is_plain = not self.is_bliss and not is_compressed(pinned.head(10))
        self.origin = 0 if self.is_plain else spooled

    def blocks(self) -> Iterator[bytes]:
        """Yield all of its text as blocks of whole lines, each known to be UTF-8."""
        dataset, name = self.pinned.dataset, self.pinned.name
        with open_unzipped(self.pinned) as source, blaming(dataset=dataset, file=name):
            yield from _bliss_blocks(source) if self.is_bliss else _text_blocks(source, name)
        self.pinned.check()


class TextLines:
    """The lines of several files, end to end, at 16 bytes each. Every line is read stripped.

    Attributes:
        sizes: Each line's size in bytes, without a BOM or line end.
        counts: The number of lines of each file.
    """

    def __init__(
        self, paths: Sequence[FilePath], *, dataset: str, skip_blank: bool, xml: bool = False
    ) -> None:
        self._spool = _Spool()
        self._files: list[_TextFile] = []
        self.counts: list[int] = []
        starts, sizes = [np.empty(0, np.int64)], [np.empty(0, np.int64)]
        fetch_ahead(pinned_files := pin_files(paths, dataset=dataset))
        for pinned in pinned_files:
            self._files.append(file := _TextFile(pinned, xml, self._spool.size))
            self.counts.append(0)
            offset = 0
            for block in file.blocks():
                found = _find_lines(block, offset == 0, skip_blank and not file.is_bliss)
                starts.append(found[0] + (file.origin + offset))
                sizes.append(found[1])
                self.counts[-1] += len(found[1])
                offset += len(block)
                if not file.is_plain:
                    self._spool.append(block)
        self._starts: Indices = np.concatenate(starts)
        self.sizes: Indices = np.concatenate(sizes)
        if not len(self.sizes):
            raise pinned_files[0].error("expected lines of text, found none.")
        # Where each file ends, in a form that both `bisect` and NumPy search without converting it.
        self._ends = array.array("q", itertools.accumulate(self.counts))

    def __len__(self) -> int:
        return len(self.sizes)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_spool"}

    def read(self, indices: Indices) -> list[str]:
        ranges = self._starts[indices].tolist(), self.sizes[indices].tolist()
        if len(self._files) == 1:
            lines = self._fetch(0, *ranges)
        else:
            numbers = np.searchsorted(self._ends, indices, "right")
            lines = read_scattered(self._fetch, numbers, *ranges)
        return [line.decode().strip() for line in lines]

    def read_one(self, index: int) -> str:
        ranges = [self._starts.item(index)], [self.sizes.item(index)]
        return self._fetch(bisect.bisect_right(self._ends, index), *ranges)[0].decode().strip()

    def __iter__(self) -> Iterator[str]:
        for block, starts, sizes in self._blocks():
            spans = zip(starts.tolist(), (starts + sizes).tolist(), strict=True)
            yield from [block[start:end].decode().strip() for start, end in spans]

    def word_counts(self) -> Indices:
        """Return each line's number of words, without making a string."""
        return np.concatenate([self.sizes[:0], *itertools.starmap(_count_words, self._blocks())])

    def locate(self, index: int) -> tuple[str, int | None]:
        """Return a line's file and its number there. This reads the file up to that line."""
        file = self._files[bisect.bisect_right(self._ends, index)]
        if file.is_bliss:
            return file.pinned.name, None
        number, left = 1, int(self._starts[index]) - file.origin
        for block in file.blocks():
            number += block.count(b"\n", 0, left)
            if (left := left - len(block)) <= 0:
                break
        return file.pinned.name, number

    @functools.cached_property
    def _spool(self) -> _Spool:
        """The text of the packed files. A pickle leaves it out, so a copy unpacks them again."""
        spool = _Spool()
        for file in self._files:
            for block in () if file.is_plain else file.blocks():
                spool.append(block)
        return spool

    def _fetch(self, number: int, starts: list[int], sizes: list[int]) -> list[bytes]:
        if (file := self._files[number]).is_plain:
            return file.pinned.read_ranges(starts, sizes)
        file.pinned.check()
        return self._spool.read(starts, sizes)

    def _blocks(self) -> Iterator[tuple[bytes, Indices, Indices]]:
        """Yield runs of lines as one block, with their starts in it and their sizes."""
        first = 0
        for number, end in enumerate(self._ends):
            while first < end:
                begin = int(self._starts[first])
                last = first + int(self._starts[first:end].searchsorted(begin + BLOCK_BYTES))
                starts, sizes = self._starts[first:last] - begin, self.sizes[first:last]
                yield self._fetch(number, [begin], [int(starts[-1] + sizes[-1])])[0], starts, sizes
                first = last


def _text_blocks(source: BinaryIO, name: str) -> Iterator[bytes]:
    for line, block in line_blocks(source):
        if line == 1 and b"\n" not in block:
            # Elsewhere a lone CR is whitespace: a stray one must not shift a parallel corpus.
            block = block.replace(b"\r", b"\n")
        if line == 1 or not block.isascii():
            decode(block, file=name, first_line=line)
        yield block


def _bliss_blocks(source: BinaryIO) -> Iterator[bytes]:
    """Each segment's text becomes a line."""
    lines = []
    try:
        for _, element in ElementTree.iterparse(source):
            if element.tag == "include":
                raise DataError("<include> is not followed. List the files in corpus_file.")
            if element.tag == "segment":
                if (text := element.findtext("orth")) is None:
                    raise DataError(f"expected <orth> in the segment {element.attrib}, found none.")
                lines.append(" ".join(text.split()) + "\n")
            if element.tag in ("segment", "recording"):
                element.clear()
            if len(lines) == _SEGMENTS_PER_BLOCK:
                yield "".join(lines).encode()
                lines.clear()
    except ElementTree.ParseError as error:
        problem = f"expected a Bliss corpus, found XML that is damaged or truncated ({error})."
        raise DataError(problem, line=error.position[0]) from None
    if lines:
        yield "".join(lines).encode()


def _find_lines(block: bytes, is_first: bool, skip_blank: bool) -> tuple[Indices, Indices]:
    """Return where each line starts, and its size without a BOM or line end."""
    begin = len(codecs.BOM_UTF8) if is_first and block.startswith(codecs.BOM_UTF8) else 0
    codes = np.frombuffer(block, np.uint8)
    ends = np.flatnonzero(codes == _LF)
    if len(block) > begin and block[-1] != _LF:
        ends = np.append(ends, len(block))
    starts = np.concatenate([[begin], ends + 1])[:-1]
    ends -= (ends > starts) & (codes[ends - 1] == _CR)
    if skip_blank:
        kept = ends > starts
        if (kept & _MAY_START_SPACE[codes[starts]] & _MAY_END_SPACE[codes[ends - 1]]).any():
            kept = _count_words(block[begin:], starts - begin, ends - starts) > 0
        starts, ends = starts[kept], ends[kept]
    return starts, ends - starts


def _count_words(block: bytes, starts: Indices, sizes: Indices) -> Indices:
    is_space = _spaces(block)
    is_first_letter = ~is_space
    is_first_letter[1:] &= is_space[:-1]
    words = np.flatnonzero(is_first_letter)
    return np.searchsorted(words, starts + sizes) - np.searchsorted(words, starts)


def find_words(block: bytes) -> tuple[Indices, Indices]:
    """Return where each word of a block starts and ends."""
    is_space = _spaces(b" " + block + b" ")
    edges = np.flatnonzero(is_space[1:] != is_space[:-1])
    return edges[::2], edges[1::2]


def _spaces(block: bytes) -> Array:
    codes = np.frombuffer(block, np.uint8)
    is_space = codes <= _SPACE
    controls = np.flatnonzero(codes < _SPACE)
    is_space[controls] = _IS_ASCII_SPACE[codes[controls]]
    if not block.isascii():
        leads = np.flatnonzero((codes == 0xC2) | ((codes >= 0xE1) & (codes <= 0xE3)))
        packed = codes[leads].astype(np.int32)
        for width in (2, 3):
            packed = packed << 8 | codes.take(leads + width - 1, mode="clip")
            spaces = [int.from_bytes(space) for space in _WIDE_SPACES if len(space) == width]
            is_space[leads[np.isin(packed, spaces)][:, None] + np.arange(width)] = True
    return is_space
